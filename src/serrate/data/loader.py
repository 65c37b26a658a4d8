"""Batches of a dataset, in an order that follows from the seed and the epoch alone."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from serrate.data.values.keys import Longs, mixed
from serrate.errors import SerrateError

if TYPE_CHECKING:
    from serrate.sparse import Batch

_ROUNDS = 6
_SHUFFLED_AT_ONCE = 1 << 14


class Loader:
    """Each iteration is the next epoch. Every rank takes the same number of steps, and together
    they see exactly the batches that one process would; a rank's share may be empty."""

    fresh = True  # No buffer is refilled, so the pipeline need not copy the batches.

    def __init__(
        self,
        take: Callable[[Longs, int], "Batch"],  # of some rows, in an epoch
        rows: int,
        batch_size: int,
        seed: int | None,
        rank: int,
        world_size: int,
    ) -> None:
        if batch_size < 1 or not 0 <= rank < world_size:
            raise SerrateError(
                f"A loader needs a batch size of 1 or more, and a rank below the world size; it was"
                f" given {batch_size}, and rank {rank} of {world_size}."
            )
        self._take, self._rows, self._batch_size, self._seed = take, rows, batch_size, seed
        self._rank, self._world_size = rank, world_size
        self._epoch = self._batch = 0

    def __len__(self) -> int:
        return -(-self._rows // self._batch_size)

    def seek(self, epoch: int, batch: int) -> None:
        """Start the next iteration at this batch of this epoch, both counted from 0."""
        self._epoch, self._batch = epoch, batch

    def __iter__(self) -> Iterator["Batch"]:
        batches = self._batches(self._epoch, self._batch)
        self.seek(self._epoch + 1, 0)
        return batches

    def _batches(self, epoch: int, first: int) -> Iterator["Batch"]:
        size, rank, ranks = self._batch_size, self._rank, self._world_size
        stretch = size * max(_SHUFFLED_AT_ONCE // size, 1)
        for start in range(first * size, self._rows, stretch):
            rows = np.arange(start, min(start + stretch, self._rows))
            if self._seed is not None:
                rows = permute(rows, self._rows, self._seed, epoch)
            for at in range(0, len(rows), size):
                batch = rows[at : at + size]
                low, high = (-(-len(batch) * share // ranks) for share in (rank, rank + 1))
                yield self._take(batch[low:high], epoch)


def permute(positions: Longs, size: int, seed: int, epoch: int) -> Longs:
    """Where a seeded shuffle of `range(size)` sends these positions.

    A Feistel network shuffles the cells of a square, so a shuffle of any size needs no memory and
    can start anywhere. The few that land past `size` go round again.
    """
    side = math.isqrt(size - 1) + 1
    keys = np.random.SeedSequence([seed % 2**64, epoch]).generate_state(_ROUNDS, np.uint64)
    moved, outside = positions.copy(), np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(moved[outside], side)
        for key in keys:
            step = ((mixed(right.view(np.uint64) + key) >> 32) * side >> 32).view(np.int64) + left
            left, right = right, step - side * (step >= side)
        moved[outside] = left * side + right
        outside = outside[moved[outside] >= size]
    return moved
