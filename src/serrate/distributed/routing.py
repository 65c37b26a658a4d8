"""What to ask of a table's shards for one feature, and what to do with their answers.

A shard only ever pools bags. Its asker chooses the bags, batch by batch, to move the least:

    as they are    each bag is answered by its pooled vector
    cut up         a row shard gets its part of each bag, and none of the parts that are empty
    distinct ids   each id is asked for once, as a bag of its own, and the asker does the pooling
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.distributed.lanes import Lane
from serrate.distributed.placement import Placement

# Sorting an id and gathering its row take about as long as sending this many bytes.
_BYTES_AN_ID = 64


class Route(NamedTuple):
    lanes: list[Lane]  # one for each of the placement's ranks
    gather: Lane | None = None  # pools the answers, taken as a table, into the feature's bags
    mean: bool = False  # whether `gather` takes a mean
    divisor: Tensor | None = None


def route(placement: Placement, bags: Lane, mean: bool, relay: bool) -> Route:
    """With `relay`, row shards may sum their answers before those leave their host."""
    ids, holders = bags.ids, len(placement.ranks)
    by_rows = placement.cut == "rows" and not placement.table.dynamic
    # A weight that learns needs each id's row here, to work out its gradient.
    learns = bags.weights is not None and bags.weights.requires_grad
    if placement.table.dynamic:  # Every holder's map counts every sighting, so none is dropped.
        if not learns:
            return Route([bags] * holders)
        each = torch.arange(len(ids), device=ids.device)
        return Route([Lane(ids)] * holders, bags._replace(ids=each), mean)

    answers = min(len(ids), bags.bags * holders) if by_rows and not relay else bags.bags
    if learns or (by_rows and len(ids) <= answers) or _few_are_distinct(placement, ids, answers):
        distinct, places = ids.unique(return_inverse=True)
        parts = _by_shard(placement, distinct) if by_rows else [distinct] * holders
        return Route([Lane(part) for part in parts], bags._replace(ids=places), mean)
    return _cut_up(placement, bags, mean, relay) if by_rows else Route([bags] * holders)


def _few_are_distinct(placement: Placement, ids: Tensor, answers: int) -> bool:
    most = answers - len(ids) * _BYTES_AN_ID / (4 * placement.table.width)
    if most <= 0 or min(placement.table.rows, len(ids)) < most:
        return most > 0
    if not ids.is_cpu:
        return len(ids.unique()) < most
    ordered = np.sort(ids.numpy())  # Ten times as fast as torch's sort.
    return bool(np.count_nonzero(ordered[1:] != ordered[:-1]) + 1 < most)


def _starts(placement: Placement, ids: Tensor) -> Tensor:
    return ids.new_tensor([placement.region(rank).start[0] for rank in placement.ranks])


def _by_shard(placement: Placement, ordered: Tensor) -> list[Tensor]:
    """Sorted ids, as each shard's own rows. The first shard takes any -1."""
    starts = _starts(placement, ordered)
    cuts = torch.searchsorted(ordered, starts[1:])
    local = ordered - starts[torch.bucketize(ordered, starts[1:], right=True)]
    return list(local.tensor_split(cuts.tolist()))


def _cut_up(placement: Placement, bags: Lane, mean: bool, relay: bool) -> Route:
    ids, count, holders = bags.ids, bags.bags, len(placement.ranks)
    lengths = ids.new_ones(count) if bags.lengths is None else bags.lengths.long()
    starts = _starts(placement, ids)
    shards, order = torch.bucketize(ids, starts[1:], right=True).sort(stable=True)
    bag_of_id = torch.repeat_interleave(lengths, output_size=len(ids))[order]
    sizes = torch.bincount(shards * count + bag_of_id, minlength=holders * count)
    sizes = sizes.view(holders, count)
    ends = [0, *sizes.sum(1).cumsum(0).tolist()]
    local, weights = ids[order] - starts[shards], bags.weights
    weights = None if weights is None else weights[order]
    # Divide after the exchange: a shard sees only part of each bag.
    divisor = lengths.clamp(min=1).unsqueeze(1) if mean else None

    gather, kept = None, list(sizes)
    if not relay:
        asked = sizes > 0
        kept = list(sizes[asked].split_with_sizes(asked.sum(1).tolist()))
        answer_numbers = asked.flatten().cumsum(0).view_as(asked) - 1
        gather = Lane(answer_numbers.T[asked.T], asked.sum(0))
    lanes = [
        Lane(local[start:end], part, None if weights is None else weights[start:end], relay)
        for (start, end), part in zip(pairwise(ends), kept, strict=True)
    ]
    return Route(lanes, gather, False, divisor)
