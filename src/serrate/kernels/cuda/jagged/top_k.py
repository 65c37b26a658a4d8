"""Each query's best items. A program keeps a tile of queries' best, over a share of the items.

A score and its item are one int64 key, which is higher the better the pair.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.jagged.tiles import (
    BLOCK,
    WIDEST,
    dot,
    first_above,
    read,
    ready,
    side,
    write,
)
from serrate.kernels.reference import top_k as reference
from serrate.kernels.reference.top_k import Search

PROGRAMS, LEAST_SHARE = 512, 4096  # enough to fill a card; items
NONE, LAST = tl.constexpr(-(2**63) + 1), tl.constexpr(2**31 - 1)


def search(call: Search) -> tuple[Tensor, Tensor]:
    (count, width), items, k = call.queries.shape, len(call.items), call.k
    if max(width, k) > WIDEST or not count or not 0 < items < LAST.value:
        return reference.search(call)
    inside = (call.excluded >= 0) & (call.excluded < items)
    pairs = (call.excluded_for * items + call.excluded).where(inside, -1).sort().values
    tiles = triton.cdiv(count, BLOCK.value)
    grid = tiles, min(triton.cdiv(PROGRAMS, tiles), triton.cdiv(items, LEAST_SHARE))
    scores = call.queries.new_empty(count, grid[1] * k)
    ids = torch.empty_like(scores, dtype=torch.int64)
    with torch.cuda.device_of(scores):
        tensors = ready(*call[:3], pairs, scores, ids)
        _search[grid](*tensors, len(pairs), count, items, width, k, side(width), side(k))
    return reference.merge(scores, ids, k)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & LAST)


@triton.jit(do_not_specialize=["pair_count", "count", "item_count"])
def _search(
    queries: tl.tensor, items: tl.tensor, allowed: tl.tensor, pairs: tl.tensor, scores: tl.tensor,
    ids: tl.tensor, pair_count: tl.tensor, count: tl.tensor, item_count: tl.tensor,
    width: tl.tensor, k: tl.tensor, D: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    i, d, slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D), tl.arange(0, K)
    share, shares = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    first, end = share * item_count // shares, (share + 1) * item_count // shares
    q = read(queries, i, count, width, d, width)
    # Empty slots differ from each other, and spare ones are never the worst.
    best = tl.where(slots < k, slots.to(tl.int64) + NONE, -NONE)[None, :] + tl.zeros(
        (BLOCK, K), tl.int64
    )
    while first < end:
        j = first + tl.arange(0, BLOCK)
        found = dot(q, tl.trans(read(items, j, end, width, d, width)))
        bits = tl.where(found == 0, 0, _ordered(found.to(tl.int32, bitcast=True)))
        keys = (tl.where(found != found, LAST, bits).to(tl.int64) << 32) + (j ^ LAST)[None, :]
        keys = tl.where(
            (tl.load(allowed + j, j < end, 0) != 0)[None, :] & (i < count)[:, None], keys, NONE
        )
        top, worst = tl.max(keys, 1), tl.min(best, 1)
        while tl.max((top > worst).to(tl.int32)) > 0:
            pair = i.to(tl.int64) * item_count + (~top & LAST)
            after = first_above(pairs, pair_count, pair)
            taken = (top > worst) & (tl.load(pairs + after - 1, after > 0, -1) != pair)
            best = tl.where(taken[:, None] & (best == worst[:, None]), top[:, None], best)
            keys = tl.where(keys == top[:, None], NONE, keys)
            top, worst = tl.max(keys, 1), tl.min(best, 1)
        first += BLOCK
    kept = _ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    write(
        scores + share * k,
        i,
        count,
        shares * k,
        slots,
        k,
        tl.where(best < NONE + K, float("-inf"), kept),
    )
    write(ids + share * k, i, count, shares * k, slots, k, ~best & LAST)
