"""Causal attention over jagged rows, a block of one row's queries at a time."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BUCKET_WIDTH = 0.301  # of a time bucket, in the natural logarithm of seconds
_QUERIES = 128  # in a block


class Attention(NamedTuple):
    """T events in rows. With a `divisor` the weights are `silu(score) / divisor`; with 0, softmax.

    A score is `scale * query . key`, plus the biases that `bias_places` finds.
    """

    query: Tensor  # [T, H, D]
    key: Tensor  # [T, H, D]
    value: Tensor  # [T, H, E]
    position_bias: Tensor  # [P]
    time_bias: Tensor  # [2, K], with K = 0 for none
    offsets: Tensor
    times: Tensor  # [T], float64
    query_times: Tensor
    scale: float
    divisor: float


def forward(call: Attention) -> tuple[Tensor, Tensor]:
    """The result [T, H, E], and for a softmax each query's log-sum-exp [T, H]."""
    out, totals = call.value.new_empty(call.value.shape), call.value.new_zeros(call.value.shape[:2])
    for own, seen, block in _blocks(call):
        found, _ = scores(block)
        out[own] = (weights(found, call.divisor) @ call.value[seen].transpose(0, 1)).transpose(0, 1)
        totals[own] = 0 if call.divisor else found.logsumexp(-1).T
    return out, totals


def backward(call: Attention, out: Tensor, totals: Tensor, gradient: Tensor) -> list[Tensor]:
    """The gradients of the call's first five tensors."""
    results = [tensor.new_zeros(tensor.shape) for tensor in call[:5]]
    for own, seen, block in _blocks(call):
        found, places = scores(block)
        pulls = torch.einsum("ihe,jhe->hij", gradient[own], call.value[seen])
        if call.divisor:
            weighed, gate = weights(found, call.divisor), found.sigmoid()
            pulls *= gate / call.divisor + weighed * (1 - gate)
        else:
            weighed = (found - totals[own].T[..., None]).exp()
            pulls = weighed * (pulls - (gradient[own] * out[own]).sum(-1).T[..., None])
        results[0][own] = torch.einsum("hij,jhd->ihd", pulls, block.key) * call.scale
        results[1][seen] += torch.einsum("hij,ihd->jhd", pulls, block.query) * call.scale
        results[2][seen] += torch.einsum("hij,ihe->jhe", weighed, gradient[own])
        for bias, place in zip(results[3:], places, strict=False):
            bias.view(-1).index_add_(0, place.flatten(), pulls.sum(0).flatten())
    return results


def scores(block: Attention) -> tuple[Tensor, list[Tensor]]:
    """`[..., H, I, J]` for the last I of J events, with -inf for the future; and `bias_places`."""
    query, key = block.query.transpose(-2, -3), block.key.transpose(-2, -3)
    steps = torch.arange(key.shape[-2], device=key.device)
    asking = torch.arange(query.shape[-2], device=key.device) + (key.shape[-2] - query.shape[-2])
    distances = asking[:, None] - steps
    found, places = query @ key.mT * block.scale, bias_places(block, distances, asking)
    for bias, place in zip(block[3:5], places, strict=False):
        found = found + bias.flatten()[place].unsqueeze(-3)
    return found.masked_fill(distances < 0, -torch.inf), places


def bias_places(block: Attention, distances: Tensor, asking: Tensor) -> list[Tensor]:
    """Each pair's place in `position_bias` and, if there is one, in the flattened `time_bias`."""
    places = [distances.clamp(0, block.position_bias.shape[0] - 1)]
    if buckets := block.time_bias.shape[1]:
        unknown = block.query_times.isnan()
        asked = block.times.index_select(-1, asking).where(unknown, block.query_times)
        gaps = (asked[..., None] - block.times[..., None, :]).abs()
        exact = gaps.clamp(min=1).log() / gaps.new_tensor(BUCKET_WIDTH)
        bucket = exact.clamp(max=buckets - 1).masked_fill(gaps.isnan(), buckets - 1).long()
        places.append(bucket + unknown[..., None] * buckets)
    return places


def weights(found: Tensor, divisor: float) -> Tensor:
    if divisor:
        return F.silu(found.masked_fill(found == -torch.inf, 0)) / divisor
    return found.softmax(-1)


def _blocks(call: Attention) -> Iterator[tuple[slice, slice, Attention]]:
    """Some queries, the events that they see, and the call cut down to those."""
    for start, end in pairwise(call.offsets.tolist()):
        for top in range(start, end, _QUERIES):
            bottom = min(top + _QUERIES, end)
            own, seen = slice(top, bottom), slice(start, bottom)
            queries = call._replace(query=call.query[own], query_times=call.query_times[own])
            yield own, seen, queries._replace(key=call.key[seen], times=call.times[seen])
