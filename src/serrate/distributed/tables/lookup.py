"""The local lookup: one launch for all the bags of ids that this rank's tables were sent."""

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


class Bags(NamedTuple):
    """Ids for one table to pool. Without `lengths`, each id is a bag.

    Those that go to one shard for one feature are called a bucket.
    """

    ids: Tensor
    lengths: Tensor | None = None
    weights: Tensor | None = None
    host_reduced: bool = False  # whether the shards add up their answers within their host

    @property
    def num_bags(self) -> int:
        return (self.ids if self.lengths is None else self.lengths).shape[0]

    def all_lengths(self) -> Tensor:
        return torch.ones_like(self.ids) if self.lengths is None else self.lengths

    def all_weights(self) -> Tensor:
        return torch.ones_like(self.ids).float() if self.weights is None else self.weights


class Read(NamedTuple):
    """A bucket's pooled bags go to elements `start`, `start + stride`, ... of the output."""

    table: int
    mean: bool
    bucket: Bags
    start: int
    stride: int


def request_for(
    tables: Sequence[Table], reads: Sequence[Read], shape: tuple[int, ...], device: torch.device
) -> Request:
    buckets = [read.bucket for read in reads]
    layout = _layout(
        tuple([(table.config.name, table.config.embedding_dim) for table in tables]),
        tuple([(table, bucket.num_bags, mean, *place) for table, mean, bucket, *place in reads]),
        shape,
    )
    ids = torch.cat([bucket.ids for bucket in buckets] or [torch.zeros(0, device=device)]).long()
    offsets = weights = None
    if any(bucket.lengths is not None for bucket in buckets):
        offsets = offsets_of(torch.cat([bucket.all_lengths() for bucket in buckets]).long())
    if any(bucket.weights is not None for bucket in buckets):
        weights = torch.cat([bucket.all_weights() for bucket in buckets])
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
