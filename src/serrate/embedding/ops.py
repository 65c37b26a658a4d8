"""The lookup as `torch.library` ops, which is how `torch.compile` sees it.

Eager code calls the kernels directly: an op's dispatch can cost more than a small lookup.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding.gradient import RowGradient, dense_gradient, differentiate_plainly
from serrate.embedding.table import Table
from serrate.kernels import backend_for
from serrate.kernels.faults import check_request
from serrate.kernels.memory import addressable, is_intercepted
from serrate.kernels.request import Layout, Piece, Request, Slot

_BETWEEN_NAMES = "\x1f"
_TAGS = (torch.Tag.cudagraph_unsafe,)  # A replayed graph would skip the ops' work in Python.
_DTYPES = torch.float32, torch.float16, torch.bfloat16


def look_up_traced(
    tables: Sequence[Table], weights: list[Tensor], request: Request, skipped: Tensor | None
) -> Tensor:
    layout = request.layout
    numbers = [*layout.widths, *layout.bits]
    for slot in layout.slots:
        numbers += [slot.table, slot.first, slot.bags, int(slot.mean), slot.start, slot.stride]
    output, count = _lookup(
        weights,
        request.ids,
        request.offsets,
        request.weights,
        numbers,
        list(layout.shape),
        _BETWEEN_NAMES.join(layout.table_names + layout.feature_names),
        skipped is not None,
        [t.owned and type(w) is nn.Parameter for t, w in zip(tables, weights, strict=True)],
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
    as_rows: list[bool],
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


@torch.library.custom_op("serrate::id_weight_gradient", mutates_args=(), tags=_TAGS)
def _id_weight_gradient(
    tables: list[Tensor], ids: Tensor, offsets: Tensor | None, numbers: list[int], gradient: Tensor
) -> Tensor:
    layout = _layout(len(tables), tuple(numbers), tuple(gradient.shape), "")
    request = Request(layout, ids, offsets, None)
    return backend_for(ids.device).id_weight_gradient(tables, request, addressable(gradient))


@_id_weight_gradient.register_fake
def _(tables: Any, ids: Tensor, *_: Any) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.float32)


@torch.library.custom_op("serrate::record", mutates_args=(), tags=_TAGS)
def _record(
    gradient: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    id_weights: Tensor | None,
    numbers: list[int],
    table_count: int,
) -> Tensor:
    """A token that carries what one lookup owes its tables, as only tensors pass between ops."""
    layout = _layout(table_count, tuple(numbers), tuple(gradient.shape), "")
    # Compiled code reuses its buffers, so whatever outlives this call is copied.
    offsets, id_weights = (None if t is None else t.clone() for t in (offsets, id_weights))
    request, token = Request(layout, ids.clone(), offsets, id_weights), gradient.new_empty(1)
    vars(token)["owed"] = request, gradient.clone(memory_format=torch.contiguous_format)
    return token


@_record.register_fake
def _(gradient: Tensor, *_: Any) -> Tensor:
    return gradient.new_empty(1)


@torch.library.custom_op("serrate::table_gradients", mutates_args=(), tags=_TAGS)
def _table_gradients(
    records: list[Tensor], places: list[int], forms: list[int], as_rows: list[bool]
) -> list[Tensor]:
    """For each table in turn, `places` has its index in each record, and `forms` its `_form`."""
    owed, place = [vars(token)["owed"] for token in records], iter(places)
    gradients = []
    for like, lazy in zip(_shaped(tuple(forms), records[0].device), as_rows, strict=True):
        pieces = [Piece(request, gradient, next(place)) for request, gradient in owed]
        gradients.append((RowGradient.of_pieces if lazy else dense_gradient)(like, pieces))
    return gradients


@_table_gradients.register_fake
def _(records: list[Tensor], places: Any, forms: list[int], as_rows: Any) -> list[Tensor]:
    starts = range(0, len(forms), 3)
    return [records[0].new_empty(forms[i : i + 2], dtype=_DTYPES[forms[i + 2]]) for i in starts]


def _form(table: Tensor) -> list[int]:
    """Handed the table itself, the graph would keep it, and object to a step before backward."""
    return [*table.shape, _DTYPES.index(table.dtype)]


@lru_cache(maxsize=256)
def _shaped(forms: tuple[int, ...], device: torch.device) -> list[Tensor]:
    return [
        torch.empty((), dtype=_DTYPES[forms[i + 2]], device=device).expand(forms[i : i + 2])
        for i in range(0, len(forms), 3)
    ]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.tables, *ctx.features, ctx.numbers, _, _, _, ctx.as_rows = inputs
    # As much as eager code saves, since a checkpoint may run one way and recompute the other.
    if (id_weights := ctx.features[2]) is not None and id_weights.requires_grad:
        ctx.save_for_backward(*ctx.tables)


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Any, ...]:
    (ids, offsets, id_weights), saved = ctx.features, list(ctx.saved_tensors)
    tables, numbers, needs = saved or ctx.tables, ctx.numbers, ctx.needs_input_grad
    if torch.is_grad_enabled():
        layout = _layout(len(tables), tuple(numbers), tuple(gradient.shape), "")
        request, wanted = Request(layout, ids, offsets, id_weights), [needs[3], *needs[0]]
        of_weights, *found = differentiate_plainly(tables, request, gradient, wanted)
    else:
        of_weights = _id_weight_gradient(tables, ids, offsets, numbers, gradient) if saved else None
        found = [None] * len(tables)
        places = [place for place, needed in enumerate(needs[0]) if needed]
        if places:
            record = _record(gradient, ids, offsets, id_weights, numbers, len(tables))
            forms = [number for place in places for number in _form(tables[place])]
            as_rows = [ctx.as_rows[place] for place in places]
            gradients = _table_gradients([record], places, forms, as_rows)
            for place, lazy, own in zip(places, as_rows, gradients, strict=True):
                tracing = lazy and is_intercepted(table := ctx.tables[place])
                found[place] = _withheld(table, own, record, place) if tracing else own
    return found, None, None, of_weights, *(None,) * 5


def _withheld(table: Tensor, alone: Tensor, record: Tensor, place: int) -> Tensor | None:
    """While the compiler traces a backward pass, keep a `RowGradient` out of the engine's sums.

    Generated code takes it for a dense tensor, and so may only return it. The engine gets zeros,
    and a hook on the traced table sees to the sum. None of this happens when the graph runs.
    """
    owed = vars(table).setdefault("owed", [])
    owed.append((record, place))
    if len(owed) > 1:
        return None
    zeros = record.new_zeros((), dtype=table.dtype).expand(table.shape)

    def total(others: Tensor) -> Tensor:
        handle.remove()
        records, places = map(list, zip(*vars(table).pop("owed"), strict=True))
        if others is zeros and len(records) == 1:
            return alone
        summed: Tensor = _table_gradients(records, places, _form(table), [others is zeros])[0]
        return summed if others is zeros else others + summed

    handle = table.register_hook(total)
    return zeros


_lookup.register_autograd(_differentiate, setup_context=_remember)
