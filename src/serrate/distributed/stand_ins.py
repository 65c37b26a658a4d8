"""A rank that runs out of batches goes on with empty ones, for the others still need its shards."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from serrate.distributed.exchange import SharedError, group
from serrate.distributed.messages import ENDED
from serrate.sparse.pytrees import count_rows, to_device, without_rows


def share_stand_in(batch: Any, rows_by_rank: Sequence[int], device: torch.device) -> Any:
    """The first batch that any rank has, without its rows. Every rank calls this."""
    giver = next(rank for rank, rows in enumerate(rows_by_rank) if rows >= 0)
    given: list[bytes | str | None] = [None]
    if dist.get_rank() == giver:
        try:
            if count_rows(empty := to_device(without_rows(batch), "cpu")):
                raise TypeError(f"a {type(batch).__name__} has no select_rows method")
            given = [pickle.dumps(empty)]
        except Exception as error:
            given = [str(error)]
    dist.broadcast_object_list(given, giver, group("notes"), torch.device("cpu"))
    if not isinstance(given[0], bytes):
        raise SharedError(
            f"rank {rows_by_rank.index(ENDED)} ran out of batches before the others, and no empty"
            f" one can be made for it ({given[0]}). Give every rank the same number of batches."
        )
    return to_device(pickle.loads(given[0]), device)
