"""Uneven inputs: a rank that runs out goes on with empty batches, for others need its shards."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from serrate.distributed.comm.collectives import group
from serrate.distributed.comm.control import SharedError
from serrate.errors import SerrateError
from serrate.sparse.pytrees import clone, count_rows, to_device, without_rows

_ENDED, _FAILED = -1, -2


def status_of(rows: int, error: BaseException | None) -> int:
    """What a rank tells the others of its next batch, or of the error that came in its place."""
    return rows if error is None else _ENDED if isinstance(error, StopIteration) else _FAILED


class UnevenInputs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._statuses: Sequence[int] = ()
        self._empty: Any = None

    def count(self, statuses: Sequence[int], batch: Any) -> tuple[bool, int]:
        """Whether the ranks take this step, and its rows. Every rank calls this, with its batch."""
        self._statuses, goes_on = statuses, max(statuses) >= 0 and _FAILED not in statuses
        if goes_on and _ENDED in statuses and self._empty is None:
            self._empty = self._share_empty(batch)
        return goes_on, sum(max(rows, 0) for rows in statuses)

    def empty_batch(self) -> Any:
        """An empty batch, once `count` has found that some rank needs them."""
        return None if self._empty is None else clone(self._empty)

    def raise_failure(self, own: BaseException | None) -> None:
        """Call this after the last step, with the error that this rank's loader gave, if any."""
        if not isinstance(own, StopIteration | None):
            raise own
        if _FAILED in self._statuses:
            raise SerrateError(f"rank {self._statuses.index(_FAILED)} could not load a batch.")

    def _share_empty(self, batch: Any) -> Any:
        """It comes from a rank that has a batch, since another may never have had one."""
        giver = next(rank for rank, rows in enumerate(self._statuses) if rows >= 0)
        given: list[bytes | str | None] = [None]
        if dist.get_rank() == giver:
            try:
                if count_rows(empty := to_device(without_rows(batch), "cpu")):
                    raise TypeError(f"a {type(batch).__name__} has no select_rows method")
                given = [pickle.dumps(empty)]
            except Exception as error:
                given = [str(error)]
        dist.broadcast_object_list(given, giver, group("control"), torch.device("cpu"))
        if not isinstance(given[0], bytes):
            raise SharedError(
                f"rank {self._statuses.index(_ENDED)} ran out of batches before the others, and no"
                f" empty one can be made for it ({given[0]}). Give every rank as many batches."
            )
        return to_device(pickle.loads(given[0]), self._device)
