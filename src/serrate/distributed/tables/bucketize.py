"""Each feature's buckets for its table's shards, and what to do with their answers.

A shard only ever pools bags. Its asker chooses the bags, batch by batch, to move the least:

    as they are    each bag is answered by its pooled vector
    by rows        a row shard gets its part of each bag, and none of the parts that are empty
    distinct ids   each id is asked for once, as a bag of its own, and the asker does the pooling
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.distributed.plan.placement import Placement
from serrate.distributed.tables.lookup import Bags
from serrate.kernels.transfers import HostReads, upload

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


class _RowCounts(NamedTuple):
    shards: Tensor  # each id's
    rows: Tensor  # each id's, within its shard
    sizes: Tensor  # [shards, bags]: how many of a bag's ids a shard holds
    totals: Callable[[], list[int]]  # each shard's ids, and then each one's bags that have any


class Bucketizer:
    """Counts what each shard would be sent, and once the host knows the counts, cuts the buckets.

    On a card all counting comes first, for every route that a feature may take, so that one read
    serves all features.
    """

    def __init__(
        self, features: Sequence[ShardedFeature], inputs: Sequence[Bags], reads: HostReads
    ) -> None:
        self._features, self._reads = features, reads
        pairs = list(zip(features, inputs, strict=True))
        self._worthwhile = list(starmap(_distinct_worth_sending, pairs))
        self._tried = [index for index, most in enumerate(self._worthwhile) if most > 0]
        tried = [(features[index].placement, inputs[index].ids) for index in self._tried]
        self._distinct = _distinct(tried, reads) if tried else list
        self._by_rows = {
            index: _count_by_rows(feature, bags, reads)
            for index, (feature, bags) in enumerate(pairs)
            if not bags.ids.is_cpu and _is_cut_by_rows(feature)
            if self._worthwhile[index] <= bags.ids.shape[0]
        }

    def routes(self, inputs: Sequence[Bags]) -> list[Route]:
        """`inputs` are those that were counted, less any lengths that have turned out to be 1."""
        routes = {}
        for index, (parts, places) in zip(self._tried, self._distinct(), strict=True):
            (placement, mean, *_), (_, lengths, weights, _) = self._features[index], inputs[index]
            if sum(part.shape[0] for part in parts) < self._worthwhile[index]:
                buckets = [Bags(part) for part in parts] * (len(placement.ranks) // len(parts))
                routes[index] = Route(buckets, Bags(places, lengths, weights), mean)
        return [routes.get(i) or self._as_bags(i, bags) for i, bags in enumerate(inputs)]

    def _as_bags(self, index: int, bags: Bags) -> Route:
        placement = (feature := self._features[index]).placement
        if placement.replicated:
            return Route([bags])
        if placement.table.dynamic:
            return _to_every_map(feature, bags)
        if placement.cut != "rows":
            return Route([bags] * len(placement.ranks))
        counts = self._by_rows.get(index) or _count_by_rows(feature, bags, self._reads)
        return _by_rows(feature, bags, counts)


def extremes(tensor: Tensor, sizes: list[int], reads: HostReads) -> Callable[[], list[int]]:
    """For a tensor cut into runs, each one's least and most in turn; zeros if it is empty."""
    if not tensor.is_cpu:
        zero = tensor.new_zeros(())
        runs = tensor.split_with_sizes(sizes)
        ends = [end for run in runs for end in (run.aminmax() if len(run) else (zero, zero))]
        return reads.ask(torch.stack([zero, *ends])[1:].long())
    counts, found = np.array(sizes, np.int64), np.zeros((len(sizes), 2), np.int64)
    starts = (counts.cumsum() - counts)[filled := counts > 0]
    found[filled, 0] = np.minimum.reduceat(tensor.numpy(), starts)
    found[filled, 1] = np.maximum.reduceat(tensor.numpy(), starts)
    return found.ravel().tolist


def _is_cut_by_rows(feature: ShardedFeature) -> bool:
    return feature.placement.cut == "rows" and not feature.placement.table.dynamic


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


def _distinct(
    features: Sequence[tuple[Placement, Tensor]], reads: HostReads
) -> Callable[[], list[tuple[list[Tensor], Tensor]]]:
    """Each feature's distinct ids, as rows of each row shard; and each id's place among those.

    One sort serves all features, whose ids are first moved apart, with room for -1 before each.
    """
    bases = list(accumulate((placement.table.rows + 1 for placement, _ in features), initial=1))
    moved = [ids + base for (_, ids), base in zip(features, bases, strict=False)]
    distinct, places = _unique(torch.cat(moved), bases[-1])
    shards = [
        (base + start, base + (start or -1))
        for (placement, _), base in zip(features, bases, strict=False)
        for start in placement.first_rows
    ]
    origins, lowest = upload([*shards, (0, bases[-1] - 1)], places.device).T.contiguous()
    starts = torch.searchsorted(distinct, lowest)
    read_bounds = reads.ask(starts)

    def cut() -> list[tuple[list[Tensor], Tensor]]:
        *_, count = bounds = read_bounds()
        local = distinct[:count] - origins[:-1].repeat_interleave(starts.diff(), output_size=count)
        parts = iter(local.split_with_sizes([end - start for start, end in pairwise(bounds)]))
        by_feature, found, first = places.split_with_sizes(list(map(len, moved))), [], 0
        for (placement, _), own in zip(features, by_feature, strict=True):
            found.append((list(islice(parts, len(placement.first_rows))), own - bounds[first]))
            first += len(placement.first_rows)
        return found

    return cut


def _unique(keys: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """`torch.unique` with the inverse, for keys below `limit`, with which it may pad the result."""
    shift = len(keys).bit_length()
    if not keys.is_cpu or limit.bit_length() + shift > 63:
        rising, order = keys.sort()
        numbers = (rising.diff(prepend=rising[:1]) != 0).cumsum(0)
        distinct = torch.full_like(keys, limit).scatter_(0, numbers, rising)
        return distinct, torch.empty_like(keys).scatter_(0, order, numbers)
    # NumPy sorts values far faster than indices, so each key carries its index in its low bits.
    packed = np.sort(keys.numpy() << shift | np.arange(len(keys)))
    ordered, places = packed >> shift, np.empty_like(packed)
    first = np.diff(ordered, prepend=-1) != 0
    places[packed & ((1 << shift) - 1)] = first.cumsum() - 1
    return torch.from_numpy(ordered[first.nonzero()]), torch.from_numpy(places)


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


def _count_by_rows(feature: ShardedFeature, bags: Bags, reads: HostReads) -> _RowCounts:
    ids, count = bags.ids, bags.num_bags
    starts = upload(feature.placement.first_rows, ids.device)
    shards = torch.bucketize(ids, starts[1:], right=True)
    bag_of_id = torch.repeat_interleave(bags.all_lengths().long(), output_size=len(ids))
    cells = shards * count + bag_of_id
    sizes = ids.new_zeros(len(starts) * count).scatter_add_(0, cells, torch.ones_like(cells))
    sizes = sizes.view(len(starts), count)
    totals = reads.ask(torch.cat([sizes.sum(1), (sizes > 0).sum(1)]))
    return _RowCounts(shards, ids - starts.index_select(0, shards), sizes, totals)


def _by_rows(feature: ShardedFeature, bags: Bags, counts: _RowCounts) -> Route:
    sizes, totals = counts.sizes, counts.totals()
    ends, asked_of_each = [0, *accumulate(totals[: len(sizes)])], totals[len(sizes) :]
    order = counts.shards.short().argsort(stable=True)
    local = counts.rows.index_select(0, order)
    weights = None if bags.weights is None else bags.weights.index_select(0, order)

    gather, kept = None, list(sizes)
    if not feature.host_reduced:
        asked, total = sizes > 0, sum(asked_of_each)
        kept = list(_masked(sizes, asked, total).split_with_sizes(asked_of_each))
        answer_numbers = asked.flatten().cumsum(0).view_as(asked) - 1
        gather = Bags(_masked(answer_numbers.T, asked.T, total), asked.sum(0))
    buckets = [
        Bags(local[run], lengths, None if weights is None else weights[run], feature.host_reduced)
        for run, lengths in zip(starmap(slice, pairwise(ends)), kept, strict=True)
    ]
    return Route(buckets, gather, False, _divisor(feature, bags))


def _masked(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """`values[mask]`, which would wait to learn the `count`."""
    return values.flatten().index_select(0, mask.flatten().nonzero_static(size=count)[:, 0])


def _divisor(feature: ShardedFeature, bags: Bags) -> Tensor | None:
    # Divide after the exchange: a shard sees only part of each bag.
    return bags.all_lengths().clamp(min=1).unsqueeze(1).float() if feature.mean else None
