"""The differentiable lookup that every collection is built on."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from serrate.embedding.gradient import Contents, RowGradient, dense_gradient, differentiate_plainly
from serrate.embedding.ops import look_up_traced
from serrate.embedding.plan import Plan
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.kernels import backend_for, host_kernels, reference
from serrate.kernels.dispatch import in_forward_mode, is_eager
from serrate.kernels.faults import check_sizes, check_tables
from serrate.kernels.memory import (
    Unaddressable,
    addressable,
    copied_ids,
    has_memory,
    is_intercepted,
    plain_floats,
    refuse_freed,
)
from serrate.kernels.request import Layout, Piece, Request
from serrate.kernels.untraced import untraced
from serrate.torch_private import version_of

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
    if compiling and mapped:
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
    for table in tables:
        if isinstance(table, Table) and "weight" in table.__dict__:  # It is derived, as by pruning.
            table()
    weights = [t.weight for t in tables] if compiling else Table.tensors_named("weight", tables)
    inputs = weights if id_weights is None else [*weights, id_weights]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if not compiling:
        refuse_freed(ids, offsets, id_weights)
    watched = not is_eager() or in_forward_mode(ids)
    # Backward and the step come later, and the caller may have reused its buffers by then.
    request = Request(
        layout,
        _plain(ids, torch.int64, trains and not mapped, watched),
        None if offsets is None else _plain(offsets, torch.int64, trains, watched),
        None if id_weights is None else _plain(id_weights, torch.float32, trains, watched),
    )
    if compiling:
        return look_up_traced(tables, weights, request, skipped)
    plan = _plan_of(tables) if not watched and host_kernels(ids) else None
    if mapped:
        from serrate.embedding.remapping import RemappedLookup

        reads = RemappedLookup(tables, weights, request, skipped)
        if not trains and not watched:
            return reads.lookup(weights, reads.request, skipped)
        call = tables, plan, reads, reads.request, skipped
        return cast(Tensor, _Lookup.apply(call, reads.request.weights, *weights))
    check_sizes(request)
    if plan is None:
        check_tables(weights, request)
    if not watched:
        try:
            kernels = backend_for(ids.device) if plan is None else plan.reader(weights, request)
            if not trains:
                return kernels.lookup(weights, request, skipped)
            return _record((tables, plan, kernels, request, skipped), request.weights, *weights)
        except Unaddressable:
            pass
    # A dispatch mode or a tensor subclass can take an op. A transform needs torch's own operators.
    tensors = [tensor for tensor in (*weights, *request[1:]) if tensor is not None]
    refuse_freed(*tensors)
    if in_forward_mode(ids) or not all(has_memory(t) or is_intercepted(t) for t in tensors):
        return reference.lookup(weights, request, skipped)
    return look_up_traced(tables, weights, request, skipped)


def _plan_of(tables: Sequence[Table]) -> Plan | None:
    if not tables or not isinstance(tables[0], Table):  # A stand-in lasts for one lookup.
        return None
    plans = tables[0].plans
    plan = plans.get(len(tables)) or plans.setdefault(len(tables), Plan())
    if leaves := plan.leaves:
        leaves.retire()
    return plan


def _plain(tensor: Tensor, dtype: torch.dtype, copy: bool, watched: bool) -> Tensor:
    if tensor.dtype == dtype and not copy:
        return tensor.contiguous()
    if not watched and dtype is torch.int64:
        return copied_ids(tensor)
    return (tensor.clone() if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


class _Lookup(torch.autograd.Function):
    """One node for all the tables, whose gradients share its request and its output's gradient."""

    @staticmethod
    def forward(ctx: Any, call: Any, id_weights: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.tables, ctx.plan, ctx.kernels, ctx.request, skipped = call
        ctx.weights = weights
        if id_weights is not None and ctx.needs_input_grad[1]:
            # A map has its own way to its rows. An eviction writes them, but allows for a lookup.
            pairs = list(zip(ctx.tables, weights, strict=True))
            ctx.save_for_backward(*(None if table.maps else weight for table, weight in pairs))
            ctx.cached = [(w, version_of(w)) for t, w in pairs if t.maps and not t.id_map]
        output: Tensor = ctx.kernels.lookup(weights, ctx.request, skipped)
        return output

    @staticmethod
    @untraced
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tables, weights, request = ctx.tables, ctx.weights, ctx.request
        weighs, needs = ctx.needs_input_grad[1], ctx.needs_input_grad[2:]
        if weighs:
            if any(version_of(weight) != version for weight, version in ctx.cached):
                raise RuntimeError(
                    "a table needed for the gradient of its ids' weights has been modified by an"
                    " inplace operation. Call backward() before changing it."
                )
            held = zip(tables, weights, ctx.saved_tensors, strict=True)
            weights = [weight if table.maps else addressable(kept) for table, weight, kept in held]
        if finish := getattr(ctx.kernels, "finish", None):
            finish()
        in_memory = plain_floats(gradient) or has_memory(gradient := addressable(gradient))
        plain = in_memory and is_eager() and not in_forward_mode(gradient)
        if torch.is_grad_enabled() or not plain:
            return None, *differentiate_plainly(weights, request, gradient, [weighs, *needs])

        gradient = gradient.detach()  # Whoever holds the tensor itself may point it elsewhere.
        if request.weights is not None:
            request = request._replace(weights=request.weights.detach())
        found: list[Tensor | None] = [None, None]
        if weighs:
            found[1] = ctx.kernels.id_weight_gradient(weights, request, gradient)
        if ctx.plan is not None and ctx.plan.deposit(ctx, request, gradient):
            return *found, *(None,) * len(weights)
        versions = [version_of(gradient)]
        for index, weight in enumerate(ctx.weights):
            table, pieces = tables[index], [Piece(request, gradient, index)]
            if not needs[index]:
                found.append(None)
            elif table.owned and weight.is_leaf:
                contents = Contents(pieces, versions, table.shard_sum, True)
                found.append(RowGradient.around(weight, contents))
            else:
                found.append(dense_gradient(weight, pieces))
        return tuple(found)


# Without the pass that `apply` makes over every weight for torch.func, which is known to be idle.
_record: Callable[..., Tensor] = cast(Any, super(torch.autograd.Function, _Lookup)).apply
