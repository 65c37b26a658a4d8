"""The differentiable lookup that every collection is built on."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.utils.parametrize import is_parametrized

from serrate.embedding.gradient import defer, dense_gradient
from serrate.embedding.ops import look_up_traced
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.kernels import backend_for
from serrate.kernels.faults import check_request
from serrate.kernels.memory import addressable
from serrate.kernels.request import Layout, Piece, Request
from serrate.kernels.untraced import untraced
from serrate.torch_private import backward_hooks_of, will_run

_INTEGERS = {getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)}


def look_up(
    tables: Sequence[Table],
    layout: Layout,
    ids: Tensor,
    offsets: Tensor | None,
    id_weights: Tensor | None = None,
    skipped: Tensor | None = None,
) -> Tensor:
    """Look up all of `layout`'s slots in one launch, giving a float32 tensor of its shape.

    Ids outside their table are an error, unless `skipped`, an int64 scalar, is there to count them.
    """
    for name, tensor in (("ids", ids), ("offsets", offsets)):
        # torch.tensor([]) is float, and means no harm.
        if tensor is not None and tensor.dtype not in _INTEGERS and tensor.numel():
            raise SerrateError(
                f"{name} must be integers, not {tensor.dtype}. Convert with .long()."
            )
    mapped = any([table.maps for table in tables])  # noqa: C419 (faster)
    compiling = torch.compiler.is_compiling()
    if compiling and (mapped or any(is_parametrized(table) for table in tables)):
        if torch.compiler.is_exporting():
            raise SerrateError(
                "tables with dynamic ids or a row cache cannot be traced as they are. Export the"
                " model with serrate.export.export_module."
            )
        # The maps' work depends on the data, and runs between two graphs.
        eager: Tensor = torch.compiler.disable(look_up)(
            tables, layout, ids, offsets, id_weights, skipped
        )
        return eager
    weights = [table.weight for table in tables]
    inputs = weights if id_weights is None else [*weights, id_weights]
    trains = torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in inputs]
    # Backward and the step come later, and the caller may have reused its buffers by then.
    request = Request(
        layout,
        _plain(ids, torch.int64, trains and not mapped),
        None if offsets is None else _plain(offsets, torch.int64, trains),
        None if id_weights is None else _plain(id_weights, torch.float32, trains),
    )
    if compiling:
        return look_up_traced(tables, request, skipped)
    kernels: Reads = backend_for(ids.device)
    if mapped:
        from serrate.embedding.remapping import RemappedLookup

        kernels = reads = RemappedLookup(tables, weights, request, skipped)
        request = reads.request
    else:
        check_request(weights, request)
    if not trains:
        return kernels.lookup(weights, request, skipped)
    output: Tensor = _Lookup.apply((tables, kernels, request, skipped), request.weights, *weights)
    return output


def _plain(tensor: Tensor, dtype: torch.dtype, copy: bool) -> Tensor:
    if tensor.dtype != dtype:
        return tensor.to(dtype).contiguous()
    return (tensor.clone() if copy else tensor).contiguous()


class Reads(Protocol):
    """The part of a back end that reads rows."""

    def lookup(
        self, tables: Sequence[Tensor], request: Request, skipped: Tensor | None
    ) -> Tensor: ...

    def id_weight_gradient(
        self, tables: Sequence[Tensor], request: Request, gradient: Tensor
    ) -> Tensor: ...


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, id_weights: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.tables, ctx.kernels, request, skipped = call
        if id_weights is not None:
            request = request._replace(weights=id_weights.detach())
        if ctx.needs_input_grad[1]:
            # Saved only so that autograd objects to a change. Evictions allow for this lookup.
            fixed = [t for t in ctx.tables if not (t.maps and t.maps[0].resets_rows)]
            ctx.save_for_backward(*(table.weight for table in fixed))
        ctx.request, ctx.weights = request, weights
        output: Tensor = ctx.kernels.lookup(weights, request, skipped)
        return output

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        request, gradient = ctx.request, addressable(gradient)
        needs = ctx.needs_input_grad
        results: list[Tensor | None] = [None] * len(needs)
        if needs[1]:
            _ = ctx.saved_tensors
            results[1] = ctx.kernels.id_weight_gradient(ctx.weights, request, gradient)
        if finish := getattr(ctx.kernels, "finish", None):
            finish()
        edges = ctx.next_functions[-len(ctx.weights) :]
        for index, (table, weight) in enumerate(zip(ctx.tables, ctx.weights, strict=True)):
            if not needs[2 + index]:
                continue
            try:
                if not will_run(edges[index][0]):
                    continue  # backward(inputs=...) left this table out
                wanted_now = not table.owned or not weight.is_leaf or backward_hooks_of(weight)
            except RuntimeError:  # torch.autograd.grad() wants it returned, and `.grad` untouched
                wanted_now = True
            if wanted_now:
                results[2 + index] = dense_gradient(weight, [Piece(request, gradient, index)])
            else:
                defer(weight, Piece(request, gradient, index), table.shard_sum)
        return tuple(results)
