"""Adding up a host's row shards within the host, so that one vector a bag crosses the network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import RowAllToAll


class Answer(NamedTuple):
    """A shard's answer to one bucket."""

    asker: int
    size: int
    partners: tuple[int, ...]  # the ranks that hold the other parts of its sum, if it has any


def reducing_rank(holders: Sequence[int], asker: int) -> int:
    return holders[asker % len(holders)]


def reduce_within_host(
    flat: Tensor, answers: Sequence[Answer], dtype: torch.dtype
) -> tuple[Tensor, list[Answer]]:
    """Replace the partial answers in `flat` by the sums that this rank is to pass on.

    Every rank calls this. Partners list the answers that they share in the same order.
    """
    me, everyone = ranks.rank(), range(ranks.world_size())
    parts = flat.split_with_sizes([answer.size for answer in answers])
    via = [reducing_rank(a.partners, a.asker) if a.partners else None for a in answers]
    leaving = [[part for part, to in zip(parts, via, strict=True) if to == r] for r in everyone]
    mine = [index for index, to in enumerate(via) if to == me]
    coming = [[index for index in mine if rank in answers[index].partners] for rank in everyone]
    received = RowAllToAll(
        # The empty runs keep every rank in the backward pass, whatever it has to send.
        torch.cat([flat[:0], *(part for parts in leaving for part in parts)]),
        [sum(map(len, parts)) for parts in leaving],
        [sum(answers[index].size for index in indices) for indices in coming],
        dtype,
    ).wait()
    indices = [index for of_rank in coming for index in of_rank]
    sums: dict[int, Tensor] = {}
    pieces = received.split_with_sizes([answers[index].size for index in indices])
    for index, piece in zip(indices, pieces, strict=True):
        sums[index] = sums[index] + piece if index in sums else piece
    kept = [index for index, to in enumerate(via) if to in (None, me)]
    joined = torch.cat([received[:0], *(sums.get(index, parts[index]) for index in kept)])
    return joined, [answers[index] for index in kept]
