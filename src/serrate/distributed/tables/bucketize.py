"""Each feature's buckets for its table's shards, and what to do with their answers.

A shard only ever pools bags. Its asker chooses the bags, batch by batch, to move the least:

    as they are    each bag is answered by its pooled vector
    by rows        a row shard gets its part of each bag, and none of the parts that are empty
    distinct ids   each id is asked for once, as a bag of its own, and the asker does the pooling
"""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.distributed.plan.placement import Placement
from serrate.distributed.tables.lookup import Bags

# Sorting an id and gathering its row take about as long as sending this many bytes.
_BYTES_AN_ID_ACROSS_HOSTS, _BYTES_AN_ID_WITHIN_A_HOST = 64, 512


class ShardedFeature(NamedTuple):
    """One feature of one table."""

    placement: Placement
    mean: bool
    host_reduced: bool  # whether row shards may sum their answers before those leave their host
    several_hosts: bool


class Route(NamedTuple):
    buckets: list[Bags]  # one for each of the placement's ranks, or one for this rank's own copy
    gather: Bags | None = None  # pools the answers, taken as a table, into the feature's bags
    mean: bool = False  # whether `gather` takes a mean
    divisor: Tensor | None = None


def bucketize(features: Sequence[ShardedFeature], inputs: Sequence[Bags]) -> list[Route]:
    worthwhile = [_distinct_worth_sending(*pair) for pair in zip(features, inputs, strict=True)]
    tried = [index for index, most in enumerate(worthwhile) if most > 0]
    found = _distinct([(features[index].placement, inputs[index].ids) for index in tried])
    routes = {}
    for index, (parts, places) in zip(tried, found, strict=True):
        (placement, mean, *_), (_, lengths, weights, _) = features[index], inputs[index]
        if sum(part.shape[0] for part in parts) < worthwhile[index]:
            buckets = [Bags(part) for part in parts] * (len(placement.ranks) // len(parts))
            routes[index] = Route(buckets, Bags(places, lengths, weights), mean)
    return [
        routes.get(index) or _as_bags(*pair)
        for index, pair in enumerate(zip(features, inputs, strict=True))
    ]


def extremes(*cuts: tuple[Tensor, list[int]]) -> list[list[list[int]]]:
    """For tensors cut into runs of given sizes, each run's least and most; zeros if it is empty."""
    if not cuts[0][0].is_cpu:  # All that the host must know comes from the device in one read.
        zero = cuts[0][0].new_zeros(())
        runs = [run for tensor, sizes in cuts for run in tensor.split_with_sizes(sizes)]
        ends = [end for run in runs for end in (run.aminmax() if len(run) else (zero, zero))]
        pairs = iter(torch.stack([zero, *ends])[1:].view(-1, 2).tolist())
        return [list(islice(pairs, len(sizes))) for _, sizes in cuts]
    found = []
    for tensor, sizes in cuts:
        starts = [end - size for end, size in zip(accumulate(sizes), sizes, strict=True) if size]
        least, most = (
            f.reduceat(tensor.numpy(), starts).tolist() for f in (np.minimum, np.maximum)
        )
        pairs = map(list, zip(least, most, strict=True))
        found.append([next(pairs) if size else [0, 0] for size in sizes])
    return found


def _learns(bags: Bags) -> bool:
    """A weight that learns needs each id's row here, to work out its gradient."""
    return bags.weights is not None and bags.weights.requires_grad


def _distinct_worth_sending(feature: ShardedFeature, bags: Bags) -> float:
    """With fewer distinct ids than this, it is cheaper to ask for those than for the bags."""
    placement, ids, answers = feature.placement, bags.ids.shape[0], bags.num_bags
    if placement.replicated or placement.table.dynamic:  # An id map counts every sighting.
        return 0
    if placement.cut == "rows" and not feature.host_reduced:
        answers = min(ids, answers * len(placement.ranks))
    if _learns(bags) or (placement.cut == "rows" and ids <= answers):
        return ids + 1
    price = _BYTES_AN_ID_ACROSS_HOSTS if feature.several_hosts else _BYTES_AN_ID_WITHIN_A_HOST
    return answers - ids * price / (4 * placement.table.width)


def _distinct(features: Sequence[tuple[Placement, Tensor]]) -> list[tuple[list[Tensor], Tensor]]:
    """Each feature's distinct ids, as rows of each row shard; and each id's place among those.

    One sort serves all features, whose ids are first moved apart, with room for -1 before each.
    """
    if not features:
        return []
    bases = list(accumulate((placement.table.rows + 1 for placement, _ in features), initial=1))
    moved = [ids + base for (_, ids), base in zip(features, bases, strict=False)]
    keys = torch.cat(moved)
    distinct, places = _unique(keys, bases[-1])
    shards = [
        (base + start, base + (start or -1))
        for (placement, _), base in zip(features, bases, strict=False)
        for start in placement.first_rows
    ]
    origins, lowest = keys.new_tensor(shards).T.contiguous()
    bounds = [*torch.searchsorted(distinct, lowest).tolist(), len(distinct)]
    sizes = [end - start for start, end in pairwise(bounds)]
    local = distinct - origins.repeat_interleave(keys.new_tensor(sizes), output_size=len(distinct))
    parts, found, first = iter(local.split_with_sizes(sizes)), [], 0
    by_feature = places.split_with_sizes([ids.shape[0] for ids in moved])
    for (placement, _), own in zip(features, by_feature, strict=True):
        found.append((list(islice(parts, len(placement.first_rows))), own - bounds[first]))
        first += len(placement.first_rows)
    return found


def _unique(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """`torch.unique` with the inverse, for keys from 0 to `limit`."""
    shift = len(keys).bit_length()
    if not keys.is_cpu or limit.bit_length() + shift > 63:
        distinct, inverse = keys.unique(return_inverse=True)
        return distinct, inverse
    # NumPy sorts values far faster than indices, so each key carries its index in its low bits.
    packed = np.sort(keys.numpy() << shift | np.arange(len(keys)))
    ordered, places = packed >> shift, np.empty_like(packed)
    first = np.diff(ordered, prepend=-1) != 0
    places[packed & ((1 << shift) - 1)] = first.cumsum() - 1
    return torch.from_numpy(ordered[first.nonzero()]), torch.from_numpy(places)


def _as_bags(feature: ShardedFeature, bags: Bags) -> Route:
    placement = feature.placement
    if placement.replicated:
        return Route([bags])
    if placement.table.dynamic:
        return _to_every_map(feature, bags)
    if placement.cut == "rows":
        return _by_rows(feature, bags)
    return Route([bags] * len(placement.ranks))


def _to_every_map(feature: ShardedFeature, bags: Bags) -> Route:
    """Only the maps know which shard has an id's row, so each answers with what it has."""
    holders, shards = len(feature.placement.ranks), len(feature.placement.first_rows)
    asked = Bags(bags.ids) if _learns(bags) else bags
    if asked is bags and shards == 1:
        return Route([bags] * holders)
    count = asked.num_bags
    answers = torch.arange(shards * count, device=bags.ids.device).view(shards, count).T
    if asked is bags:
        gather = Bags(answers.flatten(), answers.new_full([bags.num_bags], shards))
        return Route([bags] * holders, gather)
    assert bags.weights is not None
    weights = bags.weights.repeat_interleave(shards)
    gather = Bags(answers.flatten(), bags.all_lengths().long() * shards, weights)
    return Route([asked] * holders, gather, False, _divisor(feature, bags))


def _by_rows(feature: ShardedFeature, bags: Bags) -> Route:
    ids, count, starts = bags.ids, bags.num_bags, bags.ids.new_tensor(feature.placement.first_rows)
    shards = torch.bucketize(ids, starts[1:], right=True)
    order = shards.short().argsort(stable=True)
    bag_of_id = torch.repeat_interleave(bags.all_lengths().long(), output_size=len(ids))
    sizes = torch.bincount(shards * count + bag_of_id, minlength=len(starts) * count)
    sizes = sizes.view(len(starts), count)
    ends = [0, *sizes.sum(1).cumsum(0).tolist()]
    local = (ids - starts.index_select(0, shards)).index_select(0, order)
    weights = None if bags.weights is None else bags.weights.index_select(0, order)

    gather, kept = None, list(sizes)
    if not feature.host_reduced:
        asked = sizes > 0
        kept = list(sizes[asked].split_with_sizes(asked.sum(1).tolist()))
        answer_numbers = asked.flatten().cumsum(0).view_as(asked) - 1
        gather = Bags(answer_numbers.T[asked.T], asked.sum(0))
    buckets = [
        Bags(local[run], lengths, None if weights is None else weights[run], feature.host_reduced)
        for run, lengths in zip(starmap(slice, pairwise(ends)), kept, strict=True)
    ]
    return Route(buckets, gather, False, _divisor(feature, bags))


def _divisor(feature: ShardedFeature, bags: Bags) -> Tensor | None:
    # Divide after the exchange: a shard sees only part of each bag.
    return bags.all_lengths().clamp(min=1).unsqueeze(1).float() if feature.mean else None
