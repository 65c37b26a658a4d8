"""The log-sum-exp of queries' products with items. A program holds a tile of one, and meets all
of the other.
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
from serrate.kernels.reference import softmax as reference
from serrate.kernels.reference.softmax import Softmax


def forward(call: Softmax) -> tuple[Tensor, Tensor]:
    if call.items.shape[1] > WIDEST or len(call.spans):
        return reference.forward(call)
    results = call.queries.new_empty(len(call.queries)), call.queries.new_empty(call.queries.shape)
    _launch(_sum_exponentials, call, *results)
    return results


def backward(call: Softmax, totals: Tensor, gradient: Tensor) -> Tensor:
    if call.items.shape[1] > WIDEST or len(call.spans):
        return reference.backward(call, totals, gradient)
    out = call.items.new_empty(call.items.shape)
    _launch(_pull_items, call, totals.masked_fill(totals == -torch.inf, 0), gradient, out)
    return out


def _launch(kernel: Any, call: Softmax, *rest: Tensor) -> None:
    tensors, (count, width) = ready(*call[:5], *rest), call.queries.shape
    if tiles := triton.cdiv(len(rest[-1]), BLOCK.value):
        with torch.cuda.device_of(call.queries):
            kernel[tiles,](*tensors, count, len(call.items), width, side(width))


@triton.jit
def _score(
    q: tl.tensor, k: tl.tensor, i: tl.tensor, j: tl.tensor, bias: tl.tensor, query_ids: tl.tensor,
    item_ids: tl.tensor, count: tl.tensor, item_count: tl.tensor,
) -> tl.tensor:  # fmt: skip
    own, theirs = tl.load(query_ids + i, i < count, 0), tl.load(item_ids + j, j < item_count, 0)
    counted = (own[:, None] != theirs[None, :]) & (i < count)[:, None] & (j < item_count)[None, :]
    scores = dot(q, tl.trans(k)) + tl.load(bias + j, j < item_count, 0.0)[None, :]
    return tl.where(counted, scores, float("-inf"))


@triton.jit(do_not_specialize=["count", "item_count"])
def _sum_exponentials(
    queries: tl.tensor, items: tl.tensor, bias: tl.tensor, query_ids: tl.tensor,
    item_ids: tl.tensor, totals: tl.tensor, means: tl.tensor, count: tl.tensor,
    item_count: tl.tensor, width: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    i, d, first = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D), item_count * 0
    q, sums = read(queries, i, count, width, d, width), tl.zeros((BLOCK, D), tl.float32)
    peak, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    while first < item_count:
        j = first + tl.arange(0, BLOCK)
        k = read(items, j, item_count, width, d, width)
        scores = _score(q, k, i, j, bias, query_ids, item_ids, count, item_count)
        peak, total, sums = softmax_step(scores, k, peak, total, sums)
        first += BLOCK
    safe = tl.where(total == 0, 1.0, total)
    tl.store(totals + i, tl.where(total == 0, float("-inf"), peak + tl.log(safe)), i < count)
    write(means, i, count, width, d, width, sums / safe[:, None])


@triton.jit(do_not_specialize=["count", "item_count"])
def _pull_items(
    queries: tl.tensor, items: tl.tensor, bias: tl.tensor, query_ids: tl.tensor,
    item_ids: tl.tensor, totals: tl.tensor, gradient: tl.tensor, out: tl.tensor, count: tl.tensor,
    item_count: tl.tensor, width: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    j, d, top = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D), count * 0
    k, sums = read(items, j, item_count, width, d, width), tl.zeros((BLOCK, D), tl.float32)
    while top < count:
        i = top + tl.arange(0, BLOCK)
        q = read(queries, i, count, width, d, width)
        scores = _score(q, k, i, j, bias, query_ids, item_ids, count, item_count)
        shares = tl.exp(scores - tl.load(totals + i, i < count, 0.0)[:, None])
        sums += dot(tl.trans(shares * tl.load(gradient + i, i < count, 0.0)[:, None]), q)
        top += BLOCK
    write(out, j, item_count, width, d, width, sums)
