"""Bags of ids on their way to a table, and one launch that looks up many such lanes."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.embedding.configs import EmbeddingConfig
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
    table: int
    mean: bool
    lane: Lane


def request_for(
    tables: Sequence[Table],
    reads: Sequence[Read],
    device: torch.device,
    order: Sequence[int] | None = None,
) -> Request:
    """The output is flat: a `[bags, width]` block for each read, in their order or in `order`."""
    lanes = [read.lane for read in reads]
    layout = _layout(
        tuple([(table.config.name, table.config.embedding_dim) for table in tables]),
        tuple([(read.table, read.mean, read.lane.bags) for read in reads]),
        tuple(range(len(reads)) if order is None else order),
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


def blocks_of(flat: Tensor, layout: Layout) -> list[Tensor]:
    """The output of a request that was given no `order`, as a block for each read."""
    parts = flat.split_with_sizes([slot.bags * slot.stride for slot in layout.slots])
    return [part.view(s.bags, s.stride) for part, s in zip(parts, layout.slots, strict=True)]


def as_table(rows: Tensor) -> Table:
    """Rows that came from other ranks, to be looked up with their gradient intact."""
    table = Table(EmbeddingConfig(len(rows), rows.shape[1], "received"), rows.detach())
    table._parameters["weight"] = rows.contiguous()  # type: ignore[assignment]
    return table


@lru_cache(maxsize=64)
def _layout(
    tables: tuple[tuple[str, int], ...],
    reads: tuple[tuple[int, bool, int], ...],
    order: tuple[int, ...],
) -> Layout:
    names, widths = tuple(name for name, _ in tables), tuple(width for _, width in tables)
    ends = [0, *accumulate(reads[index][2] * widths[reads[index][0]] for index in order)]
    starts = dict(zip(order, ends, strict=False))
    firsts = [0, *accumulate(bags for *_, bags in reads)]
    slots = tuple(
        Slot(table, firsts[index], bags, mean, starts[index], widths[table])
        for index, (table, mean, bags) in enumerate(reads)
    )
    features = tuple(names[slot.table] for slot in slots)
    return Layout(slots, (ends[-1],), widths, (0,) * len(tables), names, features)
