"""The log-sum-exp of queries' products with items. Scores never leave the first-level cache.

Forward holds a panel of queries while the items stream past, and backward a panel of items.
"""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core.cgutils import for_range
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from serrate.kernels.caching import cached_jit
from serrate.kernels.cpu.dense.tiles import product
from serrate.kernels.cpu.jagged.lanes import Lanes
from serrate.kernels.cpu.jagged.panels import (
    LANES,
    ROW,
    fill,
    finish_softmax,
    softmax_step,
    start_softmax,
    transpose,
    whole_vectors,
)
from serrate.kernels.cpu.launcher import Kernel, job, job_type, run
from serrate.kernels.cpu.simd import VLEN, load, offset, splat
from serrate.kernels.intrinsics import F32, I64, Builder, Value, llvm_function, pointer, record
from serrate.kernels.memory import addressable, addresses, new_floats
from serrate.kernels.reference.softmax import Softmax

BLOCK = 48  # rows that stream past at a time
PARTS = 32  # With fewer panels of items, backward also cuts the queries, whatever the threads.
# Scratch: a block's scores, two rows about each lane, the lanes' ids, and two panels.
STATE, IDS, PANELS = BLOCK * ROW, (BLOCK + 2) * ROW, (BLOCK + 4) * ROW
JOB = job_type(
    "queries items bias query_ids item_ids barred totals gradient out count item_count width cuts"
)
_IDS = ir.VectorType(I64, VLEN)
_BITS = _IDS([1 << lane for lane in range(VLEN)])


def forward(call: Softmax) -> tuple[Tensor, Tensor]:
    totals, means = new_floats(len(call.queries)), new_floats(*call.queries.shape)
    _run(_forward, math.ceil(len(totals) / LANES), 1, *_with_bits(call), totals, None, means)
    return totals, means


def backward(call: Softmax, totals: Tensor, gradient: Tensor) -> Tensor:
    panels = math.ceil(len(call.items) / LANES)
    cuts = max(min(PARTS // max(panels, 1), len(totals) // (8 * BLOCK)), 1)
    out = new_floats(cuts, *call.items.shape)
    totals = totals.masked_fill(totals == -torch.inf, 0)
    _run(_backward, panels, cuts, *_with_bits(call), totals, gradient, out)
    return out.sum(0) if cuts > 1 else out[0]


def _with_bits(call: Softmax) -> tuple[Tensor | None, ...]:
    """The spans as a word for each panel of queries and each item, with a bit for each lane."""
    if not len(call.spans):
        return *call[:5], None
    words = np.zeros(math.ceil(len(call.queries) / LANES) * len(call.items) + LANES, np.int64)
    _set_bits(call.spans.numpy(), len(call.queries), len(call.items), words)
    return *call[:5], torch.from_numpy(words)


@cached_jit(nogil=True)
def _set_bits(spans: NDArray[np.int64], queries: int, items: int, words: NDArray[np.int64]) -> None:
    for item, start, end in spans:
        at, last = max(start, 0), min(end, queries) - 1
        while 0 <= item < items and at <= last:
            panel = at // LANES
            above = -2 << last % LANES if last // LANES == panel else 0
            words[panel * items + item] |= (-1 << at % LANES) & ~above
            at = (panel + 1) * LANES


def _run(kernel: Kernel, panels: int, cuts: int, *given: Any) -> None:
    tensors = [None if each is None else addressable(each) for each in given]
    (count, width), items = given[0].shape, len(given[1])
    fields = *addresses(*tensors), count, items, width, cuts
    run([job(kernel, panels * cuts, *fields)], PANELS + 2 * width * ROW)


def _forward(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    top, width, row = part * LANES, job.width, 4 * job.width
    count, sums = min(LANES, job.count - top), scratch + PANELS + width * ROW
    lanes = _load(job.queries + top * row, job.query_ids + 8 * top, count, width, scratch)
    start_softmax(scratch + STATE, sums, width)
    for first in range(0, job.item_count, BLOCK):
        rows, items = min(BLOCK, job.item_count - first), job.items + first * row
        product((items, row, 4), (scratch + PANELS, ROW), (scratch, ROW), (rows, width, lanes), 0)
        for at in range(0, 4 * lanes, 4 * VLEN):
            about = job.item_ids + 8 * first, job.bias + 4 * first
            if job.barred:
                words = job.barred + 8 * (part * job.item_count + first)
                _bar_queries(scratch + at, rows, words, at // 4)
            _add_bias(scratch + at, rows, scratch + IDS + 2 * at, about)
            softmax_step(scratch + at, rows, scratch + STATE + at, sums + at, width)
        product((items, 4, row), (scratch, ROW), (sums, ROW), (width, rows, lanes), 1)
    finish_softmax(scratch + STATE, sums, width, count, (job.totals + 4 * top, 4))
    transpose((sums, ROW), width, count, (job.out + top * row, row), width)
    return 0


def _backward(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    top, cut, width, row = part // job.cuts * LANES, part % job.cuts, job.width, 4 * job.width
    count, sums = min(LANES, job.item_count - top), scratch + PANELS + width * ROW
    lanes = _load(job.items + top * row, job.item_ids + 8 * top, count, width, scratch)
    fill(sums, width * LANES, 0.0)
    end = (cut + 1) * job.count // job.cuts
    for first in range(cut * job.count // job.cuts, end, BLOCK):
        rows, queries = min(BLOCK, end - first), job.queries + first * row
        product((queries, row, 4), (scratch + PANELS, ROW), (scratch, ROW), (rows, width, lanes), 0)
        about = job.query_ids + 8 * first, job.totals + 4 * first, job.gradient + 4 * first
        for i in range(0, lanes, VLEN):
            bias = job.bias + 4 * (top + i), count - i
            if job.barred:
                _bar_items(scratch + 4 * i, rows, job.barred + 8 * (top + i), job.item_count, first)
            _weigh(scratch + 4 * i, rows, scratch + IDS + 8 * i, bias, about)
        product((queries, 4, row), (scratch, ROW), (sums, ROW), (width, rows, lanes), 1)
    transpose((sums, ROW), width, count, (job.out + (cut * job.item_count + top) * row, row), width)
    return 0


@register_jitable
def _load(vectors: int, ids: int, count: int, width: int, scratch: int) -> int:
    transpose((vectors, 4 * width), count, width, (scratch + PANELS, ROW), LANES)
    for i in range(count):
        pointer(scratch + IDS, np.int64)[i] = pointer(ids, np.int64)[i]
    lanes: int = whole_vectors(count)
    return lanes


@llvm_function()
def _bar_queries(builder: Builder, scores: Value, rows: Value, words: Value, lane: Value) -> None:
    with for_range(builder, rows) as loop:
        word = load(builder, offset(builder, words, 8, loop.index), kind=I64)
        bits = builder.and_(splat(builder, builder.lshr(word, lane)), _BITS)
        _bar(builder, offset(builder, scores, ROW, loop.index), bits)


@llvm_function()
def _bar_items(
    builder: Builder, scores: Value, rows: Value, words: Value, items: Value, first: Value
) -> None:
    with for_range(builder, rows) as loop:
        query = builder.add(first, loop.index)
        panel, lane = builder.udiv(query, I64(LANES)), builder.urem(query, I64(LANES))
        own = load(builder, offset(builder, words, 8, builder.mul(panel, items)), kind=_IDS)
        bits = builder.and_(own, splat(builder, builder.shl(I64(1), lane)))
        _bar(builder, offset(builder, scores, ROW, loop.index), bits)


def _bar(builder: Builder, cell: Value, bits: Value) -> None:
    barred = builder.icmp_signed("!=", bits, _IDS(None))
    Lanes.at(builder, cell).unless(barred, -math.inf).store(cell)


@llvm_function()
def _add_bias(builder: Builder, scores: Value, rows: Value, ids: Value, about: list[Value]) -> None:
    own = load(builder, ids, kind=_IDS)
    with for_range(builder, rows) as loop:
        cell, hit, (bias,) = _row(builder, scores, own, about, loop.index)
        (Lanes.at(builder, cell) + bias).unless(hit, -math.inf).store(cell)


@llvm_function()
def _weigh(
    builder: Builder, scores: Value, rows: Value, ids: Value, bias: list[Value], about: list[Value]
) -> None:
    own, biases = load(builder, ids, kind=_IDS), Lanes.at(builder, *bias)
    with for_range(builder, rows) as loop:
        cell, hit, (total, gradient) = _row(builder, scores, own, about, loop.index)
        ((Lanes.at(builder, cell) + biases - total).exp() * gradient).unless(hit, 0).store(cell)


def _row(
    builder: Builder, scores: Value, ids: Value, about: list[Value], row: Value
) -> tuple[Value, Value, list[Value]]:
    """A row's scores, the lanes that have its id, and its other numbers."""
    its_id = splat(builder, load(builder, offset(builder, about[0], 8, row), kind=I64))
    numbers = [load(builder, offset(builder, start, 4, row), kind=F32) for start in about[1:]]
    return offset(builder, scores, ROW, row), builder.icmp_signed("==", ids, its_id), numbers
