"""Lookups and their gradients, a slot at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.kernels.faults import check_ids, check_offsets
from serrate.kernels.reference.rows import decode_rows
from serrate.kernels.request import Request, Slot, Target, id_range


class Reads(NamedTuple):
    """A slot's ids that lie inside its table; each field but the last has one entry an id."""

    places: Tensor  # in `request.ids`
    rows: Tensor
    bags: Tensor
    shares: Tensor  # 1, or one over the bag's length for a mean
    factors: Tensor  # the share times the id's weight
    outside: int


def lookup(tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
    """Unlike the other back ends', it can be differentiated, any number of times."""
    layout = request.layout
    check_offsets(request)
    if skipped is None:
        check_ids([len(table) for table in tables], request)
    # Under `vmap`, this zero is batched if any input is.
    inputs = [tensor for tensor in (*tables, request.weights) if tensor is not None]
    zero = sum((t.new_zeros((), dtype=torch.float32) for t in inputs), request.ids.new_zeros(()))
    output = zero.new_zeros(layout.shape, dtype=torch.float32)
    for slot in layout.slots:
        table, width = tables[slot.table], layout.widths[slot.table]
        reads = _reads(request, slot, len(table))
        rows = decode_rows(table[reads.rows], width, layout.bits[slot.table])
        _window(output, slot, width).index_add_(0, reads.bags, rows * reads.factors[:, None])
        if skipped is not None:
            skipped += reads.outside
    return output


def id_weight_gradient(tables: Sequence[Tensor], request: Request, gradient: Tensor) -> Tensor:
    layout = request.layout
    result = gradient.new_zeros(len(request.ids))
    for slot in layout.slots:
        table, width = tables[slot.table].detach(), layout.widths[slot.table]
        reads = _reads(request, slot, len(table))
        rows = decode_rows(table[reads.rows], width, layout.bits[slot.table])
        products = (rows * _window(gradient, slot, width)[reads.bags]).sum(1)
        result.index_add_(0, reads.places, products * reads.shares)
    return result


def touched_rows(targets: Sequence[Target]) -> list[Tensor]:
    return [rows for rows, _ in sum_rows(targets)]


def sum_rows(targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
    return [_sum_rows(target) for target in targets]


def _sum_rows(target: Target) -> tuple[Tensor, Tensor]:
    size, width = target.weight.shape
    rows = [target.weight.new_empty(0, dtype=torch.int64)]
    values = [target.weight.new_empty((0, width), dtype=torch.float32)]
    for request, gradient, table in target.pieces:
        for index in request.layout.slots_of[table]:
            slot = request.layout.slots[index]
            reads = _reads(request, slot, size)
            rows.append(reads.rows)
            values.append(_window(gradient, slot, width)[reads.bags] * reads.factors[:, None])
    distinct, places = torch.cat(rows).unique(return_inverse=True)
    sums = values[0].new_zeros((len(distinct), width))
    return distinct, sums.index_add_(0, places, torch.cat(values))


def _reads(request: Request, slot: Slot, size: int) -> Reads:
    _, ids, offsets, weights = request
    span = id_range(offsets, slot.first, slot.bags)
    places = torch.arange(span.start, span.stop, device=ids.device)
    if offsets is None:
        lengths = torch.ones_like(places)
    else:
        lengths = offsets[slot.first : slot.first + slot.bags + 1].diff()
    inside = (ids[span] >= 0) & (ids[span] < size)
    places, bags = places[inside], torch.repeat_interleave(lengths)[inside]
    shares = 1 / lengths[bags].float() if slot.mean else torch.ones_like(bags, dtype=torch.float32)
    factors = shares if weights is None else shares * weights[places]
    return Reads(places, ids[places], bags, shares, factors, len(inside) - len(places))


def _window(output: Tensor, slot: Slot, width: int) -> Tensor:
    """A slot's part of the output, as a [bags, width] view."""
    start = int(output.storage_offset()) + slot.start
    return output.as_strided((slot.bags, width), (slot.stride, 1), start)
