"""Each query's best items. A score is looked at alone only if it beats its query's k-th so far.

A part takes a group of queries and a share of the items, and keeps a heap for each query.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.tiles import product
from serrate.kernels.cpu.jagged.lanes import Lanes
from serrate.kernels.cpu.jagged.panels import LANES, ROW, bits_of, fill, transpose, whole_vectors
from serrate.kernels.cpu.launcher import job, job_type, run, thread_count
from serrate.kernels.cpu.simd import VECTOR, VECTOR_BYTES, VLEN, fma, load, shuffle
from serrate.kernels.intrinsics import (
    I32,
    I64,
    Builder,
    Value,
    llvm_function,
    pointer,
    prefetch,
    prefetch_distance,
    record,
)
from serrate.kernels.memory import addressable, addresses
from serrate.kernels.reference.top_k import Search, merge

BLOCK = 24  # items scored at a time
CACHED = 1 << 16  # values of the queries, and of the items, that stay in the second-level cache
JOB = job_type(
    "queries items excluded bounds scores ids allowed count item_count width k group shares"
)

Run = tuple[int, int]  # the first, and how many


def search(call: Search) -> tuple[Tensor, Tensor]:
    queries, items, allowed = map(addressable, call[:3])
    (count, width), k = queries.shape, min(call.k, max(len(items), 1))
    threads, panels = thread_count(count * items.numel() // 16), math.ceil(count / LANES)
    # Whole panels go to the threads if they divide well, and otherwise the items are shared out.
    shares = threads if len(items) > count else 1
    rounds = math.ceil(panels * LANES * width / CACHED / (threads // shares)) or 1
    group = LANES * (math.ceil(panels / rounds / (threads // shares)) or 1)
    scores = queries.new_full((count, shares * k), -torch.inf)
    ids, excluded = torch.full_like(scores, -1, dtype=torch.int64), _sorted_exclusions(call)
    fields = (
        *addresses(queries, items, *excluded, scores, ids),
        *addresses(allowed, of=[torch.bool]),
    )
    sizes = count, len(items), width, k, group, shares
    scratch = BLOCK * ROW + 4 * group * (width + 1)
    run(
        [
            job(
                _search_one if count == 1 else _search,
                math.ceil(count / group) * shares,
                *fields,
                *sizes,
            )
        ],
        scratch,
    )
    return merge(scores, ids, call.k)


def _sorted_exclusions(call: Search) -> tuple[Tensor, Tensor]:
    """`query * M + item` for each pair, in order, and where each query's pairs start."""
    count, items = len(call.items), call.excluded.numpy()
    pairs = np.sort((call.excluded_for.numpy() * count + items)[(items >= 0) & (items < count)])
    bounds = pairs.searchsorted(np.arange(len(call.queries) + 1) * count)
    return torch.from_numpy(pairs), torch.from_numpy(bounds)


def _search(address: int, part: int, scores: int) -> int:
    job = record(address, JOB)
    top, share = part // job.shares * job.group, part % job.shares
    width, row = job.width, 4 * job.width
    count, step = min(job.group, job.count - top), max(CACHED // width // BLOCK, 1) * BLOCK
    bars, panels = scores + BLOCK * ROW, scores + BLOCK * ROW + 4 * job.group
    fill(bars, job.group, np.inf)
    fill(bars, count, -np.inf)
    for i in range(0, count, LANES):
        queries = job.queries + (top + i) * row, row
        transpose(queries, min(LANES, count - i), width, (panels + i * row, ROW), LANES)
    end = (share + 1) * job.item_count // job.shares
    for start in range(share * job.item_count // job.shares, end, step):
        for i in range(0, count, LANES):
            lanes = whole_vectors(min(LANES, count - i))
            for first in range(start, min(start + step, end), BLOCK):
                items, rows = (job.items + first * row, row, 4), min(BLOCK, end - first)
                product(items, (panels + i * row, ROW), (scores, ROW), (rows, width, lanes), 0)
                _sift(job, share, (top + i, lanes), (first, rows), scores, bars + 4 * i)
    return 0


def _search_one(address: int, share: int, cell: int) -> int:
    """A lone query would fill one lane of a panel, so its values go along the lanes instead."""
    job, bar = record(address, JOB), cell + 4
    allowed, width, count = pointer(job.allowed, np.uint8), job.width, job.item_count
    ahead = prefetch_distance(4 * width)
    fill(bar, 1, -np.inf)
    for item in range(share * count // job.shares, (share + 1) * count // job.shares):
        if allowed[min(item + ahead, count - 1)]:
            for line in range(0, width, 16):
                prefetch(job.items + 4 * (width * (item + ahead) + line), 64)
        if allowed[item]:
            score = _dot(job.queries, job.items + 4 * width * item, width)
            if not score <= pointer(bar, np.float32)[0]:
                fill(cell, 1, score)
                _offer(job, share, 0, item, 1, cell, bar)
    return 0


@llvm_function(types.float32)
def _dot(builder: Builder, left: Value, right: Value, width: Value) -> Value:
    total, whole = alloca_once_value(builder, VECTOR(None)), builder.udiv(width, I64(VLEN))

    def add(vector: Value, count: Value = None) -> None:
        start = builder.mul(vector, I64(VECTOR_BYTES))
        fma(builder, total, *(load(builder, builder.add(s, start), count) for s in (left, right)))

    with for_range(builder, whole) as loop:
        add(loop.index)
    rest = builder.urem(width, I64(VLEN))
    with builder.if_then(builder.icmp_signed("!=", rest, I64(0))):
        add(whole, rest)
    sums = builder.load(total)
    while half := sums.type.count // 2:
        sums = builder.fadd(*(shuffle(builder, sums, range(at, at + half)) for at in (0, half)))
    return builder.extract_element(sums, I32(0))


@register_jitable
def _sift(job: Any, share: int, queries: Run, items: Run, scores: int, bars: int) -> None:
    for j in range(items[1]):
        if pointer(job.allowed, np.uint8)[items[0] + j]:
            for lane in range(0, queries[1], VLEN):
                cells = scores + j * ROW + 4 * lane
                passed = _beaten(cells, bars + 4 * lane)
                if passed:
                    _offer(
                        job, share, queries[0] + lane, items[0] + j, passed, cells, bars + 4 * lane
                    )


@llvm_function(types.int64)
def _beaten(builder: Builder, cells: Value, bars: Value) -> Value:
    """A bit for each score that is above its bar, or NaN. Items come in order, so ties lose."""
    sides = (Lanes.at(builder, each).value for each in (cells, bars))
    return bits_of(builder, builder.fcmp_unordered(">", *sides))


@register_jitable
def _offer(job: Any, share: int, top: int, item: int, passed: int, cells: int, bars: int) -> None:
    for lane in range(min(VLEN, job.count - top)):
        if passed >> lane & 1 and not _is_excluded(job, top + lane, item):
            heap, score = (
                ((top + lane) * job.shares + share) * job.k,
                pointer(cells, np.float32)[lane],
            )
            scores, ids = (
                pointer(job.scores + 4 * heap, np.float32),
                pointer(job.ids + 8 * heap, np.int64),
            )
            if np.isnan(score):  # It is to be reported, and so stays.
                scores[0], pointer(bars, np.float32)[lane] = score, np.inf
            else:
                _replace_worst(scores, ids, job.k, score, item)
                pointer(bars, np.float32)[lane] = scores[0]


@register_jitable
def _is_excluded(job: Any, query: int, item: int) -> bool:
    pairs, bounds = pointer(job.excluded, np.int64), pointer(job.bounds, np.int64)
    low, high, pair = bounds[query], bounds[query + 1], query * job.item_count + item
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if pairs[middle] <= pair else (low, middle)
    return bool(low < high and pairs[low] == pair)


@register_jitable
def _replace_worst(scores: Any, ids: Any, size: int, score: float, item: int) -> None:
    """The root of the heap is the lowest score, and of equal ones the highest id."""
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and (scores[child + 1], ids[child]) < (scores[child], ids[child + 1]):
            child += 1
        if scores[child] >= score:
            break
        scores[place], ids[place], place = scores[child], ids[child], child
    scores[place], ids[place] = score, item
