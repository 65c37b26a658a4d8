"""Scoring against a sharded table: queries go to every rank, and partial results come back."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import AllToAll, RowAllToAll
from serrate.distributed.plan.placement import Placement
from serrate.embedding.scoring import Holders
from serrate.errors import SerrateError


class ShardHolders(Holders):
    """Answers' gradients reach a shard as the mean over ranks, and a rank's queries whole."""

    def __init__(self, placement: Placement) -> None:
        table = placement.table
        if placement.cut == "columns" and len(placement.ranks) > 1:
            raise SerrateError(
                f"table {table.name!r} is cut into columns, so no rank can score a row. Pass"
                f" sharding={{{table.name!r}: 'row_wise'}} to shard."
            )
        self.first, self.shape = placement.region(ranks.rank()).start[0], (table.rows, table.width)
        self._world = ranks.world_size()

    def together(self) -> AbstractContextManager[None]:
        return ranks.together()

    def ask(self, *tensors: Tensor) -> list[Sequence[Tensor]]:
        shapes = ranks.gather([list(tensor.shape) for tensor in tensors])
        if len(set(map(len, shapes))) > 1:
            raise SerrateError("only some ranks gave negatives. Give them on all or on none.")
        gathered = []
        for tensor, theirs in zip(tensors, zip(*shapes, strict=True), strict=True):
            sizes, flat = list(map(math.prod, theirs)), tensor.flatten().repeat(self._world)
            parts = _exchange(flat, [tensor.numel()] * self._world, sizes, self._world).split(sizes)
            gathered.append([part.view(shape) for part, shape in zip(parts, theirs, strict=True)])
        return list(zip(*gathered, strict=True))

    def answer(self, parts: Sequence[Tensor]) -> Tensor:
        own, flat = parts[ranks.rank()], torch.cat([part.flatten() for part in parts])
        sending, receiving = [part.numel() for part in parts], [own.numel()] * self._world
        return _exchange(flat, sending, receiving, 1 / self._world).view(self._world, *own.shape)


def _exchange(flat: Tensor, sending: list[int], receiving: list[int], scale: float) -> Tensor:
    if flat.is_floating_point():
        return RowAllToAll(flat, sending, receiving, torch.float32, scale).wait()
    return AllToAll(flat, sending, receiving, "rows").wait()
