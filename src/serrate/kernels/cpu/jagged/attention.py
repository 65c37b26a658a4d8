"""Causal attention within rows. A panel of queries meets its keys a block at a time, in the cache.

Backward works each block's scores out again. A part takes whole rows, one head at a time.
Each product prefetches some of the next panel's rows.
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.tiles import Matrix, product
from serrate.kernels.cpu.jagged.gaps import add_gaps, edges, pull_gaps
from serrate.kernels.cpu.jagged.lanes import LEAST, STEPS, Lanes, spread
from serrate.kernels.cpu.jagged.panels import (
    LANES,
    ROW,
    fill,
    finish_softmax,
    softmax_step,
    start_softmax,
    transpose,
    whole_vectors,
    with_unit_step,
)
from serrate.kernels.cpu.launcher import Kernel, compiled, job_type, launch
from serrate.kernels.cpu.simd import VLEN
from serrate.kernels.intrinsics import (
    Builder,
    Value,
    llvm_function,
    pointer,
    record,
)
from serrate.kernels.memory import addressable, addresses, new_floats
from serrate.kernels.reference.attention import Attention

KEYS = 48  # in a block
PARTS = 32  # at most. Each sums the biases' gradients apart, so this cannot follow the threads.
# Scratch: a block's scores, their gradients and their time buckets; two rows about each query, its
# time, and its row of the time bias; and then panels.
SCORES, PULLS, BUCKETS, STATE = (block * KEYS * ROW for block in range(4))
ASKED, TABLES, PANELS = STATE + 2 * ROW, STATE + 4 * ROW, STATE + 5 * ROW
JOB = job_type(
    "query key value positions gaps offsets order times query_times edges out totals"
    " gradient for_query for_key for_value for_positions for_gaps"
    " query_row query_head key_row key_head value_row value_head"
    " tasks heads width value_width distances buckets",
    "scale divisor",
)


def forward(call: Attention) -> tuple[Tensor, Tensor]:
    out, totals = new_floats(*call.value.shape), new_floats(*call.value.shape[:2])
    _run(_forward, call, out, totals, *[None] * 6)
    return out, totals


def backward(call: Attention, out: Tensor, totals: Tensor, gradient: Tensor) -> list[Tensor]:
    results, parts = [new_floats(*each.shape) for each in call[:3]], _parts(call)
    count = len(call.position_bias)
    for_positions = gradient.new_zeros(parts, count + 2 * VLEN)
    # A column for each lane, as lanes that share a bucket could not add to it at once.
    for_gaps = new_floats(parts, *call.time_bias.shape, VLEN)
    _run(
        _backward,
        call,
        *map(addressable, (out, totals, gradient)),
        *results,
        for_positions,
        for_gaps,
    )
    for_positions = for_positions.sum(0)[VLEN:]
    for_positions[count - 1] += for_positions[count:].sum()
    return [*results, for_positions[:count].clone(), for_gaps.sum(0).sum(2)]


def _parts(call: Attention) -> int:
    return min((len(call.offsets) - 1) * call.query.shape[1], PARTS)


def _run(kernel: Kernel, call: Attention, *results: Tensor | None) -> None:
    vectors, (count, heads, width) = [with_unit_step(each) for each in call[:3]], call.query.shape
    # With room at both ends, a vector of distances is one load.
    bias, value_width = call.position_bias, call.value.shape[2]
    positions = torch.cat([bias.new_zeros(VLEN), bias, bias[-1:].expand(VLEN)])
    order = call.offsets.diff().argsort(descending=True, stable=True)
    tables = positions, addressable(call.time_bias), call.offsets, order
    times = addressable(call.times), addressable(call.query_times), edges()
    fields = (
        compiled(kernel), _parts(call), *addresses(*vectors, strided=True), *addresses(*tables),
        *addresses(*times, of=[torch.float64]), *addresses(*results),
        *(4 * stride for each in vectors for stride in each.stride()[:2]), len(order) * heads,
        heads, width, value_width, len(bias), call.time_bias.shape[1], call.scale, call.divisor,
    )  # fmt: skip
    scratch = PANELS + (2 * width + value_width) * ROW
    launch(np.array([fields], JOB), 8 * count * heads * width * (_parts(call) > 1), scratch)


def _forward(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    heads, width, share = job.heads, job.value_width, np.float32(1 / job.divisor)
    sums, out_row = scratch + PANELS + job.width * ROW, 4 * heads * width
    for task in range(part, job.tasks, job.parts):
        start, end, head = _task(job, task)
        for top in range(start, end, LANES):
            count, first = min(LANES, end - top), start
            _load_queries(job, head, top, count, scratch)
            start_softmax(scratch + STATE, sums, width)
            while first < top + count:
                soon = _next_top(job, task, top, end) + max(first - top, 0)
                keys, skip, lanes = _score(job, head, (top, count), first, soon, scratch)
                for at in range(skip, skip + 4 * lanes, 4 * VLEN):
                    if job.divisor:
                        for j in range(keys):
                            _silu(scratch + at + j * ROW, share)
                    else:
                        softmax_step(scratch + at, keys, scratch + STATE + at, sums + at, width)
                values = job.value + first * job.value_row + head * job.value_head, 4, job.value_row
                ahead = job.value + soon * job.value_row, job.out + soon * out_row
                weights, shape = (scratch + skip, ROW), (width, keys, lanes)
                product(values, weights, (sums + skip, ROW), shape, 1, ahead)
                first += keys
            place = top * heads + head
            if not job.divisor:
                logs = job.totals + 4 * place, 4 * heads
                finish_softmax(scratch + STATE, sums, width, count, logs)
            transpose((sums, ROW), width, count, (job.out + 4 * place * width, out_row), width)
    return 0


def _backward(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    heads, width, value_width = job.heads, job.width, job.value_width
    row, value_row = 4 * heads * width, 4 * heads * value_width
    sums, gradients = scratch + PANELS + width * ROW, scratch + PANELS + 2 * width * ROW
    for_positions = job.for_positions + 4 * (part * (job.distances + 2 * VLEN))
    for_gaps = job.for_gaps + 4 * part * 2 * job.buckets * VLEN
    fill(for_gaps, 2 * job.buckets * VLEN, 0.0)
    for task in range(part, job.tasks, job.parts):
        start, end, head = _task(job, task)
        for_key, for_value = job.for_key + 4 * head * width, job.for_value + 4 * head * value_width
        for top in range(start, end, LANES):
            count, first, place = min(LANES, end - top), start, top * heads + head
            query = _load_queries(job, head, top, count, scratch)
            gradient = job.gradient + 4 * place * value_width, value_row
            transpose(gradient, count, value_width, (gradients, ROW), LANES)
            fill(sums, width * LANES, 0.0)
            if not job.divisor:
                _load_softmax(job, place, count, scratch)
            while first < top + count:
                soon = _next_top(job, task, top, end) + max(first - top, 0)
                keys, skip, lanes = _score(job, head, (top, count), first, soon, scratch)
                values = job.value + first * job.value_row + head * job.value_head, job.value_row, 4
                pulls, done = (scratch + PULLS + skip, ROW), skip // 4
                ahead = job.value + soon * job.value_row, job.gradient + soon * value_row
                product(
                    values, (gradients + skip, ROW), pulls, (keys, value_width, lanes), 0, ahead
                )
                _pull(job, scratch, (keys, skip, lanes), top - first, for_positions, for_gaps)
                key = job.key + first * job.key_row + head * job.key_head, 4, job.key_row
                ahead = job.for_query + soon * row, job.for_key + soon * row
                product(key, pulls, (sums + skip, ROW), (width, keys, lanes), 1, ahead)
                ahead = job.for_value + soon * value_row, job.out + soon * value_row
                # On the diagonal, keys meet their first queries, and so start their sums.
                add, depth = np.int64(first < top), count - done
                product(
                    (pulls[0], ROW, 4), (query[0] + done * query[1], query[1]),
                    (for_key + first * row, row), (keys, depth, width), add, ahead,
                )  # fmt: skip
                product(
                    (scratch + skip, ROW, 4), (gradient[0] + done * value_row, value_row),
                    (for_value + first * value_row, value_row), (keys, depth, value_width), add,
                    ahead,
                )  # fmt: skip
                first += keys
            transpose((sums, ROW), width, count, (job.for_query + 4 * place * width, row), width)
    return 0


@register_jitable(error_model="numpy")
def _task(job: Any, task: int) -> tuple[int, int, int]:
    """The start and end of a row, longest first, and a head."""
    row, offsets = pointer(job.order, np.int64)[task // job.heads], pointer(job.offsets, np.int64)
    return offsets[row], offsets[row + 1], task % job.heads


@register_jitable
def _next_top(job: Any, task: int, top: int, end: int) -> int:
    """Where this part's next panel of queries starts."""
    if top + LANES < end or task + job.parts >= job.tasks:
        return top + LANES
    start: int = _task(job, task + job.parts)[0]
    return start


@register_jitable
def _load_queries(job: Any, head: int, top: int, count: int, scratch: int) -> Matrix:
    query = job.query + top * job.query_row + head * job.query_head, job.query_row
    transpose(query, count, job.width, (scratch + PANELS, ROW), LANES)
    for i in range(whole_vectors(count) if job.buckets else 0):
        event = top + min(i, count - 1)
        asked = pointer(job.query_times, np.float64)[event]
        unknown = np.isnan(asked)
        asked = pointer(job.times, np.float64)[event] if unknown else asked
        pointer(scratch + ASKED, np.float64)[i] = asked
        pointer(scratch + TABLES, np.int32)[i] = unknown * job.buckets
    return query


@register_jitable(fastmath={"reassoc", "contract"})
def _load_softmax(job: Any, place: int, count: int, scratch: int) -> None:
    """Each query's log-sum-exp, and the product of its result with that result's gradient."""
    fill(scratch + STATE, 2 * LANES, 0.0)
    state, width = pointer(scratch + STATE, np.float32), job.value_width
    for i in range(count):
        at, total = place + i * job.heads, np.float32(0)
        for k in range(at * width, (at + 1) * width):
            total += pointer(job.out, np.float32)[k] * pointer(job.gradient, np.float32)[k]
        state[i], state[LANES + i] = pointer(job.totals, np.float32)[at], total


@register_jitable
def _score(
    job: Any, head: int, panel: tuple[int, int], first: int, soon: int, scratch: int
) -> tuple[int, int, int]:
    """Score the block of keys from `first`. Give their number, and the bytes to and the number of
    the lanes that see any: on the diagonal a block is one vector of keys, and the lanes fewer.
    """
    top, count = panel
    keys = min(KEYS, top - first) if first < top else min(VLEN, top + count - first)
    done = max(first - top, 0)
    skip, lanes = 4 * done, whole_vectors(count) - done
    key = job.key + first * job.key_row + head * job.key_head, job.key_row, 4
    ahead = job.query + soon * job.query_row, job.key + soon * job.key_row
    queries = scratch + PANELS + skip, ROW
    product(key, queries, (scratch + skip, ROW), (keys, job.width, lanes), 0, ahead)
    for j in range(keys):
        for i in range(done, done + lanes, VLEN):
            cell, distance = scratch + j * ROW + 4 * i, top + i - first - j
            _add_position(
                cell, job.scale, job.positions + _position(job, distance), distance, count - i
            )
    for i in range(done, done + lanes * (job.buckets > 0), VLEN):
        panels, times = (scratch + 4 * i, scratch + BUCKETS + 4 * i), (job.times + 8 * first, keys)
        asked = scratch + ASKED + 8 * i, scratch + TABLES + 4 * i
        add_gaps(panels, times, asked, (job.gaps, job.buckets - 1, job.edges))
    return keys, skip, lanes


@register_jitable
def _position(job: Any, distance: int) -> int:
    """The bytes into the padded position bias, for a vector whose first lane is this far."""
    place: int = 4 * (VLEN + min(distance, job.distances))
    return place


@llvm_function()
def _add_position(
    builder: Builder, cell: Value, scale: Value, bias: Value, distance: Value, count: Value
) -> None:
    """The future, and the lanes past `count`, get -inf."""
    future = builder.icmp_signed("<", STEPS, spread(builder, builder.neg(distance)))
    hidden = builder.or_(future, builder.icmp_signed(">=", STEPS, spread(builder, count)))
    (Lanes.at(builder, cell) * scale + Lanes.at(builder, bias)).unless(hidden, -math.inf).store(
        cell
    )


@llvm_function()
def _silu(builder: Builder, cell: Value, share: Value) -> None:
    score = Lanes.at(builder, cell)
    (score.unless(score < LEAST, 0) * score.sigmoid() * share).store(cell)


@register_jitable(error_model="numpy")
def _pull(
    job: Any,
    scratch: int,
    block: tuple[int, int, int],
    ahead: int,
    for_positions: int,
    for_gaps: int,
) -> None:
    """Turn scores into weights, and the weights' gradients into those of `query . key`."""
    (keys, skip, lanes), share, scale = block, np.float32(1 / job.divisor), np.float32(job.scale)
    for at in range(scratch + skip, scratch + skip + 4 * lanes, 4 * VLEN):
        for cell in range(at, at + keys * ROW, ROW):
            if job.divisor:
                _pull_silu(cell, cell + PULLS, share)
            else:
                _pull_softmax(cell, cell + PULLS, at + STATE, at + STATE + ROW)
        if job.buckets:
            pull_gaps((at + PULLS, at + BUCKETS), keys, for_gaps)
    for j in range(keys):
        for i in range(skip // 4, skip // 4 + lanes, VLEN):
            sums = for_positions + _position(job, ahead + i - j)
            _pull_positions(scratch + PULLS + j * ROW + 4 * i, sums, scale)


@llvm_function()
def _pull_silu(builder: Builder, cell: Value, pull: Value, share: Value) -> None:
    score = Lanes.at(builder, cell)
    gate, dead = score.sigmoid(), score < LEAST
    weight = score.unless(dead, 0) * gate * share
    weight.store(cell)
    (Lanes.at(builder, pull) * (gate * share + weight * (1 - gate))).unless(dead, 0).store(pull)


@llvm_function()
def _pull_softmax(builder: Builder, cell: Value, pull: Value, total: Value, mean: Value) -> None:
    weight = (Lanes.at(builder, cell) - Lanes.at(builder, total)).exp()
    weight.store(cell)
    (weight * (Lanes.at(builder, pull) - Lanes.at(builder, mean))).store(pull)


@llvm_function()
def _pull_positions(builder: Builder, pull: Value, sums: Value, scale: Value) -> None:
    (Lanes.at(builder, sums) + Lanes.at(builder, pull)).store(sums)
    (Lanes.at(builder, pull) * scale).store(pull)
