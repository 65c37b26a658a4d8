"""Causal attention within rows, a tile of scores at a time. SPLITS programs share a row's head.

The biases' gradients are added atomically, in float64, where the order is all but invisible.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.jagged.tiles import (
    BLOCK,
    LOWEST,
    WIDEST,
    dot,
    read,
    ready,
    side,
    softmax_step,
    write,
)
from serrate.kernels.reference import attention as reference
from serrate.kernels.reference.attention import Attention

SPLITS, COPIES = tl.constexpr(4), tl.constexpr(64)  # the latter of the biases' gradients
BUCKET_WIDTH = tl.constexpr(reference.BUCKET_WIDTH)


def forward(call: Attention) -> tuple[Tensor, Tensor]:
    if max(call.query.shape[2], call.value.shape[2]) > WIDEST:
        return reference.forward(call)
    results = call.value.new_empty(call.value.shape), call.value.new_zeros(call.value.shape[:2])
    _launch(_attend, call, *results)
    return results


def backward(call: Attention, out: Tensor, totals: Tensor, gradient: Tensor) -> list[Tensor]:
    if max(call.query.shape[2], call.value.shape[2]) > WIDEST:
        return reference.backward(call, out, totals, gradient)
    means = totals if call.divisor else (out * gradient).sum(2)
    results = [each.new_empty(each.shape) for each in call[:3]]
    biases = [each.new_zeros(COPIES.value, *each.shape, dtype=torch.float64) for each in call[3:5]]
    _launch(_pull_queries, call, totals, means, gradient, results[0], *biases)
    _launch(_pull_keys, call, totals, means, gradient, *results[1:])
    return [*results, *(each.sum(0).float() for each in biases)]


def _launch(kernel: Any, call: Attention, *rest: Tensor) -> None:
    (count, heads, width), value_width = call.query.shape, call.value.shape[2]
    query, key, value, positions, gaps, offsets, times, asked, *others = ready(*call[:8], *rest)
    bias = positions, len(positions), gaps, gaps.shape[1], times, asked, call.scale
    grid = len(offsets) - 1, heads, SPLITS.value
    if count:
        with torch.cuda.device_of(query):
            kernel[grid](
                query, key, value, offsets, bias, *others, call.divisor, width, value_width,
                side(width), side(value_width), gaps.shape[1] > 0, call.divisor == 0,
            )  # fmt: skip


@triton.jit
def _span(offsets: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's row's start and end, its head, and the number of heads."""
    row = offsets + tl.program_id(0)
    return tl.load(row), tl.load(row + 1), tl.program_id(1), tl.num_programs(1)


@triton.jit
def _score(
    q: tl.tensor,
    k: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    end: tl.tensor,
    bias: tl.tensor,
    TIMED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The scores, which of them count, and their places in the two biases."""
    positions, distances, gaps, buckets, times, query_times, scale = bias
    distance = i[:, None] - j[None, :]
    seen = (distance >= 0) & (i < end)[:, None]
    distance = tl.minimum(distance, distances - 1)
    scores, place = dot(q, tl.trans(k)) * scale + tl.load(positions + distance, seen, 0.0), distance
    if TIMED:
        asked = tl.load(query_times + i, i < end, 0.0)
        unknown = asked != asked
        asked = tl.where(unknown, tl.load(times + i, i < end, 0.0), asked)
        gap = tl.abs(asked[:, None] - tl.load(times + j, j < end, 0.0)[None, :])
        exact = tl.log(tl.where(gap < 1, 1.0, gap)) / tl.full((), BUCKET_WIDTH, tl.float64)
        place = tl.where(exact < buckets - 1, exact, buckets - 1).to(tl.int64)
        place += tl.where(unknown, buckets, 0)[:, None]
        scores += tl.load(gaps + place, seen, 0.0)
    return scores, seen, distance, place


@triton.jit
def _pull(
    scores: tl.tensor,
    seen: tl.tensor,
    pulls: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    divisor: tl.tensor,
    SOFTMAX: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and from their gradients those of the scores."""
    if SOFTMAX:
        weights = tl.exp(tl.where(seen, scores - total[:, None], LOWEST))
        pulls = weights * (pulls - mean[:, None])
    else:
        gate = tl.sigmoid(scores)
        weights = scores * gate / divisor
        pulls *= gate / divisor + weights * (1 - gate)
    return tl.where(seen, weights, 0.0), tl.where(seen, pulls, 0.0)


@triton.jit
def _attend(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, offsets: tl.tensor, bias: tl.tensor,
    out: tl.tensor, totals: tl.tensor, divisor: tl.tensor, width: tl.tensor, value_width: tl.tensor,
    D: tl.constexpr, E: tl.constexpr, TIMED: tl.constexpr, SOFTMAX: tl.constexpr,
) -> None:  # fmt: skip
    start, end, head, heads = _span(offsets)
    d, e, top = tl.arange(0, D), tl.arange(0, E), start + tl.program_id(2) * BLOCK
    while top < end:
        i, first = top + tl.arange(0, BLOCK), start
        q = read(query + head * width, i, end, heads * width, d, width)
        peak, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
        sums = tl.zeros((BLOCK, E), tl.float32)
        while first <= top:
            j = first + tl.arange(0, BLOCK)
            k = read(key + head * width, j, end, heads * width, d, width)
            v = read(value + head * value_width, j, end, heads * value_width, e, value_width)
            scores, seen, _distance, _place = _score(q, k, i, j, end, bias, TIMED)
            if SOFTMAX:
                scores = tl.where(seen, scores, float("-inf"))
                peak, total, sums = softmax_step(scores, v, peak, total, sums)
            else:
                sums += dot(tl.where(seen, scores * tl.sigmoid(scores) / divisor, 0.0), v)
            first += BLOCK
        if SOFTMAX:
            total = tl.where(i < end, total, 1.0)
            sums /= total[:, None]
            tl.store(totals + i * heads + head, peak + tl.log(total), i < end)
        write(out + head * value_width, i, end, heads * value_width, e, value_width, sums)
        top += SPLITS * BLOCK


@triton.jit
def _pull_queries(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, offsets: tl.tensor, bias: tl.tensor,
    totals: tl.tensor, means: tl.tensor, gradient: tl.tensor, for_query: tl.tensor,
    for_positions: tl.tensor, for_gaps: tl.tensor, divisor: tl.tensor, width: tl.tensor,
    value_width: tl.tensor, D: tl.constexpr, E: tl.constexpr, TIMED: tl.constexpr,
    SOFTMAX: tl.constexpr,
) -> None:  # fmt: skip
    start, end, head, heads = _span(offsets)
    d, e, top = tl.arange(0, D), tl.arange(0, E), start + tl.program_id(2) * BLOCK
    copy = tl.program_id(0) % COPIES
    while top < end:
        i, first, sums = top + tl.arange(0, BLOCK), start, tl.zeros((BLOCK, D), tl.float32)
        q = read(query + head * width, i, end, heads * width, d, width)
        g = read(gradient + head * value_width, i, end, heads * value_width, e, value_width)
        total = tl.load(totals + i * heads + head, i < end, 0.0)
        mean = tl.load(means + i * heads + head, i < end, 0.0)
        while first <= top:
            j = first + tl.arange(0, BLOCK)
            k = read(key + head * width, j, end, heads * width, d, width)
            v = read(value + head * value_width, j, end, heads * value_width, e, value_width)
            scores, seen, distance, place = _score(q, k, i, j, end, bias, TIMED)
            pulls = _pull(scores, seen, dot(g, tl.trans(v)), total, mean, divisor, SOFTMAX)[1]
            sums += dot(pulls, k)
            tl.atomic_add(
                for_positions + copy * bias[1] + distance, pulls.to(tl.float64), seen, "relaxed"
            )
            if TIMED:
                tl.atomic_add(
                    for_gaps + copy * 2 * bias[3] + place, pulls.to(tl.float64), seen, "relaxed"
                )
            first += BLOCK
        write(for_query + head * width, i, end, heads * width, d, width, sums * bias[6])
        top += SPLITS * BLOCK


@triton.jit
def _pull_keys(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, offsets: tl.tensor, bias: tl.tensor,
    totals: tl.tensor, means: tl.tensor, gradient: tl.tensor, for_key: tl.tensor,
    for_value: tl.tensor, divisor: tl.tensor, width: tl.tensor, value_width: tl.tensor,
    D: tl.constexpr, E: tl.constexpr, TIMED: tl.constexpr, SOFTMAX: tl.constexpr,
) -> None:  # fmt: skip
    start, end, head, heads = _span(offsets)
    d, e, first = tl.arange(0, D), tl.arange(0, E), start + tl.program_id(2) * BLOCK
    while first < end:
        j, top = first + tl.arange(0, BLOCK), first
        k = read(key + head * width, j, end, heads * width, d, width)
        v = read(value + head * value_width, j, end, heads * value_width, e, value_width)
        keys, values = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, E), tl.float32)
        while top < end:
            i = top + tl.arange(0, BLOCK)
            q = read(query + head * width, i, end, heads * width, d, width)
            g = read(gradient + head * value_width, i, end, heads * value_width, e, value_width)
            total = tl.load(totals + i * heads + head, i < end, 0.0)
            mean = tl.load(means + i * heads + head, i < end, 0.0)
            scores, seen, _distance, _place = _score(q, k, i, j, end, bias, TIMED)
            weights, pulls = _pull(scores, seen, dot(g, tl.trans(v)), total, mean, divisor, SOFTMAX)
            keys += dot(tl.trans(pulls), q)
            values += dot(tl.trans(weights), g)
            top += BLOCK
        write(for_key + head * width, j, end, heads * width, d, width, keys * bias[6])
        write(for_value + head * value_width, j, end, heads * value_width, e, value_width, values)
        first += SPLITS * BLOCK
