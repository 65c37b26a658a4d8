"""The lookup as `torch.library` ops, which is how `torch.compile` sees it.

Eager code calls the kernels directly: an op's dispatch can cost more than a small lookup.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from serrate.embedding.gradient import defer, dense_gradient
from serrate.embedding.table import Table, live_tables
from serrate.kernels import backend_for
from serrate.kernels.faults import check_request
from serrate.kernels.request import Layout, Piece, Request, Slot

_BETWEEN_NAMES = "\x1f"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # A replayed graph would skip the ops' work in Python.

# The compiler drops an op whose result nobody uses, and deferring a gradient has no result.
# So it yields the gradient of this leaf, which every traced lookup takes as an input.
with torch.inference_mode(False):
    _ANCHOR = torch.zeros(1, device="cpu", requires_grad=True)


def look_up_traced(tables: Sequence[Table], request: Request, skipped: Tensor | None) -> Tensor:
    layout = request.layout
    numbers = [*layout.widths, *layout.bits]
    for slot in layout.slots:
        numbers += [slot.table, slot.first, slot.bags, int(slot.mean), slot.start, slot.stride]
    output, count = _lookup(
        [table.weight for table in tables],
        request.ids,
        request.offsets,
        request.weights,
        numbers,
        list(layout.shape),
        _BETWEEN_NAMES.join(layout.table_names + layout.feature_names),
        skipped is not None,
        [int(table.owned) for table in tables],
        _ANCHOR if any(table.owned and table.weight.requires_grad for table in tables) else None,
    )
    if skipped is not None:
        skipped += count
    result: Tensor = output
    return result


@lru_cache(maxsize=256)
def _layout(count: int, numbers: tuple[int, ...], shape: tuple[int, ...], names: str) -> Layout:
    fields = [numbers[start : start + 6] for start in range(2 * count, len(numbers), 6)]
    slots = tuple(Slot(t, first, bags, bool(mean), *rest) for t, first, bags, mean, *rest in fields)
    labels = tuple(names.split(_BETWEEN_NAMES)) if names else ("",) * (count + len(slots))
    widths, bits = numbers[:count], numbers[count : 2 * count]
    return Layout(slots, shape, widths, bits, labels[:count], labels[count:])


@torch.library.custom_op("serrate::lookup", mutates_args=(), tags=_TAGS)
def _lookup(
    tables: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    id_weights: Tensor | None,
    numbers: list[int],
    shape: list[int],
    names: str,
    skip: bool,
    owned: list[int],
    anchor: Tensor | None,
) -> tuple[Tensor, Tensor]:
    layout = _layout(len(tables), tuple(numbers), tuple(shape), names)
    request, count = Request(layout, ids, offsets, id_weights), ids.new_zeros(())
    check_request(tables, request)
    return backend_for(ids.device).lookup(tables, request, count if skip else None), count


@_lookup.register_fake
def _(
    tables: Any, ids: Tensor, offsets: Any, weights: Any, numbers: Any, shape: Any, *_: Any
) -> Any:
    return ids.new_empty(shape, dtype=torch.float32), ids.new_empty(())


@torch.library.custom_op("serrate::lookup_backward", mutates_args=(), tags=_TAGS)
def _lookup_backward(
    tables: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    id_weights: Tensor | None,
    numbers: list[int],
    gradient: Tensor,
    deferred: list[int],
    dense: list[int],
    weighs: bool,
) -> list[Tensor]:
    """Gives the gradients of the anchor, the id weights, and the tables listed in `dense`."""
    layout = _layout(len(tables), tuple(numbers), tuple(gradient.shape), "")
    # Compiled code reuses its buffers, so whatever outlives this call is copied.
    offsets, id_weights = (None if t is None else t.clone() for t in (offsets, id_weights))
    request = Request(layout, ids.clone(), offsets, id_weights)
    gradient = gradient.clone(memory_format=torch.contiguous_format)
    # The tensors that reach an op may be aliases of the parameters.
    owned = {t.weight.data_ptr(): t for t in live_tables() if t.owned and not t.maps}
    for index in deferred:
        if table := owned.get(tables[index].data_ptr()):
            defer(table.weight, Piece(request, gradient, index), table.shard_sum)
    backend = backend_for(ids.device)
    return [
        torch.zeros(1, device="cpu"),
        backend.id_weight_gradient(tables, request, gradient) if weighs else gradient.new_empty(0),
        *(dense_gradient(tables[index], [Piece(request, gradient, index)]) for index in dense),
    ]


@_lookup_backward.register_fake
def _(tables: list[Tensor], ids: Tensor, *rest: Any) -> list[Tensor]:
    *_, gradient, _, dense, weighs = rest
    return [
        torch.empty(1, device="cpu"),
        gradient.new_empty(ids.shape if weighs else 0),
        *(torch.empty_like(tables[index]) for index in dense),
    ]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tables, ids, offsets, id_weights, ctx.numbers, ctx.shape, _, _, owned, anchor = inputs
    training = [index for index, table in enumerate(tables) if table.requires_grad]
    ctx.deferred = [index for index in training if owned[index]]
    ctx.dense = [index for index in training if not owned[index]]
    ctx.weighs = id_weights is not None and id_weights.requires_grad
    ctx.anchored = anchor is not None
    ctx.save_for_backward(ids, offsets, id_weights, *tables)


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    ids, offsets, id_weights, *tables = ctx.saved_tensors
    of_anchor, of_weights, *of_dense = _lookup_backward(
        tables, ids, offsets, id_weights, ctx.numbers, gradient, ctx.deferred, ctx.dense, ctx.weighs
    )
    of_tables = dict(zip(ctx.dense, of_dense, strict=True))
    return (
        [of_tables.get(index) for index in range(len(tables))],
        *(None, None, of_weights if ctx.weighs else None),
        *(None,) * 5,
        of_anchor if ctx.anchored else None,
    )


_lookup.register_autograd(_differentiate, setup_context=_remember)
