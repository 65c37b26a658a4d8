"""Bags of ids on their way to a table, and one launch that looks up many such lanes."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.embedding.lookup import look_up
from serrate.embedding.table import Table
from serrate.kernels.request import Layout, Request, Slot
from serrate.sparse.bags import offsets_of


class Lane(NamedTuple):
    """Bags that one table is to pool. Without `lengths`, each id is a bag."""

    ids: Tensor
    lengths: Tensor | None = None
    weights: Tensor | None = None
    relayed: bool = False  # whether the shards add up their answers within their host

    @property
    def bags(self) -> int:
        return (self.ids if self.lengths is None else self.lengths).shape[0]


class Read(NamedTuple):
    """A lane's pooled bags go to elements `start`, `start + stride`, ... of the output."""

    table: int
    mean: bool
    lane: Lane
    start: int
    stride: int


def request_for(
    tables: Sequence[Table], reads: Sequence[Read], shape: tuple[int, ...], device: torch.device
) -> Request:
    lanes = [read.lane for read in reads]
    layout = _layout(
        tuple([(table.config.name, table.config.embedding_dim) for table in tables]),
        tuple([(table, lane.bags, mean, *place) for table, mean, lane, *place in reads]),
        shape,
    )
    ids = torch.cat([lane.ids for lane in lanes] or [torch.zeros(0, device=device)]).long()
    offsets = weights = None
    if any(lane.lengths is not None for lane in lanes):
        ones = [ids.new_ones(lane.bags) if lane.lengths is None else lane.lengths for lane in lanes]
        offsets = offsets_of(torch.cat(ones).long())
    if any(lane.weights is not None for lane in lanes):
        weights = torch.cat([
            torch.ones_like(lane.ids, dtype=torch.float32) if lane.weights is None else lane.weights
            for lane in lanes
        ])  # fmt: skip
    return Request(layout, ids, offsets, weights)


def answer(tables: Sequence[Table], request: Request) -> Tensor:
    """The ids were checked by their sender, which has put -1 for any that are to read as zeros."""
    return look_up(tables, *request, request.ids.new_zeros(()))


@lru_cache(maxsize=64)
def _layout(
    tables: tuple[tuple[str, int], ...],
    reads: tuple[tuple[int, int, bool, int, int], ...],
    shape: tuple[int, ...],
) -> Layout:
    names, widths = tuple(name for name, _ in tables), tuple(width for _, width in tables)
    firsts = accumulate((read[1] for read in reads), initial=0)
    slots = tuple(
        Slot(table, first, bags, mean, start, stride)
        for (table, bags, mean, start, stride), first in zip(reads, firsts, strict=False)
    )
    features = tuple(names[slot.table] for slot in slots)
    return Layout(slots, shape, widths, (0,) * len(tables), names, features)
