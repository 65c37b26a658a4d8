"""Products with panels: matrices in scratch that are LANES wide, with a query in each column.

The other matrix is read where it lies, and whatever is summed over a query's scores is summed down
a column, so no lane ever needs another. Addresses and strides are in bytes.
"""

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.jagged.lanes import Lanes
from serrate.kernels.cpu.simd import VECTOR, VLEN, broadcast, load, offset, store, switch
from serrate.kernels.intrinsics import (
    I64,
    L2,
    Builder,
    Value,
    emit_prefetch,
    llvm_function,
    pointer,
)
from serrate.kernels.memory import addressable, has_memory

LANES = 64
ROW = 4 * LANES  # bytes
_TILE_ROWS, _TILE_VECTORS = 6, 4 if VLEN == 16 else 2  # Their sums fill three registers in four.
# Bytes prefetched at each step of a tile, such that a product of depth LANES covers its own size.
_PACE = 4 * _TILE_ROWS * _TILE_VECTORS * VLEN // LANES
_LOWEST = np.float32(-3e38)  # a finite peak, so that a column of -inf gives no NaN

Matrix = tuple[int, int]  # an address, and the bytes from one row to the next


def with_unit_step(tensor: Tensor) -> Tensor:
    """With its last dimension side by side in memory. The others may have any strides."""
    return tensor if has_memory(tensor) and tensor.stride(-1) == 1 else addressable(tensor)


@register_jitable(error_model="numpy")
def product(
    left: tuple[int, int, int],
    right: Matrix,
    out: Matrix,
    shape: tuple[int, int, int],
    add: int,
    ahead: tuple[int, int] = (0, 0),
) -> None:
    """`out = left @ right`, or `+=`, where `shape` is rows, depth and columns.

    `left` also has the bytes from one column to the next, so it may be a transpose. Meanwhile
    memory is prefetched from both addresses of `ahead`, as a burst of prefetches would stall.
    """
    rows, depth, columns = shape
    one, other, pace = (ahead[0], ahead[1], _PACE) if ahead[0] else (out[0], out[0], 0)
    for first in range(0, columns, _TILE_VECTORS * VLEN):
        top, count = 0, min(columns - first, _TILE_VECTORS * VLEN)
        while top < rows:
            rest = rows - top
            height = _TILE_ROWS if rest >= 2 * _TILE_ROWS else rest >> (rest > _TILE_ROWS)
            _tile(
                (left[0] + top * left[1], left[1], left[2]), (right[0] + 4 * first, right[1]),
                (out[0] + top * out[1] + 4 * first, out[1]), (height, depth, count), add,
                (one, other, pace),
            )  # fmt: skip
            top, one, other = top + height, one + pace * depth, other + pace * depth


@llvm_function()
def _tile(
    builder: Builder,
    left: list[Value],
    right: list[Value],
    out: list[Value],
    shape: list[Value],
    add: Value,
    ahead: list[Value],
) -> None:
    rows, depth, columns = shape

    def multiply(height: int, vectors: int) -> None:
        counts = [None] * (vectors - 1) + [offset(builder, columns, 1 - vectors, I64(VLEN))]
        cells = [(i, v) for i in range(height) for v in range(vectors)]
        places = {(i, v): offset(builder, offset(builder, out[0], i, out[1]), v) for i, v in cells}
        sums = {cell: alloca_once_value(builder, VECTOR(None)) for cell in cells}
        with builder.if_then(builder.icmp_signed("!=", add, I64(0))):
            for i, v in cells:
                builder.store(load(builder, places[i, v], counts[v]), sums[i, v])
        with for_range(builder, depth) as loop:
            for start in ahead[:2]:
                emit_prefetch(builder, builder.add(start, builder.mul(loop.index, ahead[2])), L2)
            line = builder.add(right[0], builder.mul(loop.index, right[1]))
            column = builder.add(left[0], builder.mul(loop.index, left[2]))
            parts = [load(builder, offset(builder, line, v), counts[v]) for v in range(vectors)]
            for i in range(height):
                factor = broadcast(builder, offset(builder, column, i, left[1]))
                for v, part in enumerate(parts):
                    simd.fma(builder, sums[i, v], factor, part)
        for i, v in cells:
            store(builder, builder.load(sums[i, v]), places[i, v], counts[v])

    vectors = builder.udiv(builder.add(columns, I64(VLEN - 1)), I64(VLEN))
    case = builder.add(builder.mul(rows, I64(8)), vectors)
    cases = [8 * i + v for i in range(1, _TILE_ROWS + 1) for v in range(1, _TILE_VECTORS + 1)]
    switch(builder, case, cases, lambda both: multiply(*divmod(both, 8)))


@register_jitable
def whole_vectors(count: int) -> int:
    return (count + VLEN - 1) & -VLEN


@register_jitable
def transpose(source: Matrix, rows: int, columns: int, target: Matrix, padded: int) -> None:
    """The target's rows are filled up with zeros to `padded` values, within their last vector."""
    for i in range(0, rows, VLEN):
        for j in range(0, columns, VLEN):
            _transpose_square(
                (source[0] + i * source[1] + 4 * j, source[1]),
                (target[0] + j * target[1] + 4 * i, target[1]), rows - i, columns - j, padded - i,
            )  # fmt: skip


@llvm_function()
def _transpose_square(
    builder: Builder,
    source: list[Value],
    target: list[Value],
    rows: Value,
    columns: Value,
    kept: Value,
) -> None:
    def below(i: int, limit: Value) -> Value:
        return builder.icmp_signed("<", I64(i), limit)

    counts = [builder.select(below(i, rows), columns, I64(0)) for i in range(VLEN)]
    lines = [
        load(builder, offset(builder, source[0], i, source[1]), n) for i, n in enumerate(counts)
    ]
    for j, line in enumerate(simd.transpose(builder, lines)):
        with builder.if_then(below(j, columns), likely=True):
            store(builder, line, offset(builder, target[0], j, target[1]), kept)


@register_jitable
def fill(address: int, count: int, value: float) -> None:
    for i in range(count):
        pointer(address, np.float32)[i] = value


@register_jitable
def start_softmax(state: int, sums: int, width: int) -> None:
    """`state` is two rows, the peaks and the totals. `sums` has `width` rows of weighted values."""
    fill(state, LANES, _LOWEST)
    fill(state + ROW, LANES, 0.0)
    fill(sums, width * LANES, 0.0)


@llvm_function()
def softmax_step(
    builder: Builder, scores: Value, rows: Value, state: Value, sums: Value, width: Value
) -> None:
    """In one vector's columns, turn scores into weights, and rescale what came before to match."""
    before, totals = Lanes.at(builder, state), builder.add(state, I64(ROW))
    kept = alloca_once_value(builder, before.value)
    with for_range(builder, rows) as loop:
        peak = Lanes(builder, builder.load(kept))
        score = Lanes.at(builder, offset(builder, scores, ROW, loop.index))
        builder.store(peak.unless(peak < score, score).value, kept)
    peak = Lanes(builder, builder.load(kept))
    peak.store(state)
    builder.store(VECTOR(None), kept)
    with for_range(builder, rows) as loop:
        cell = offset(builder, scores, ROW, loop.index)
        weight = (Lanes.at(builder, cell) - peak).exp()
        weight.store(cell)
        builder.store((weight + Lanes(builder, builder.load(kept))).value, kept)
    shrink = (before - peak).exp()
    (Lanes.at(builder, totals) * shrink + Lanes(builder, builder.load(kept))).store(totals)
    with builder.if_then(any_of(builder, before < peak)), for_range(builder, width) as loop:
        cell = offset(builder, sums, ROW, loop.index)
        (Lanes.at(builder, cell) * shrink).store(cell)


@register_jitable(error_model="numpy")
def finish_softmax(state: int, sums: int, width: int, count: int, logs: Matrix) -> None:
    """Divide the sums by their totals, and write each of `count` columns' log-sum-exp."""
    peaks, totals = pointer(state, np.float32), pointer(state + ROW, np.float32)
    for i in range(count):
        pointer(logs[0] + i * logs[1], np.float32)[0] = peaks[i] + np.log(totals[i])
        totals[i] = 1 / totals[i] if totals[i] else 0
    for row in range(width):
        for i in range(count):
            pointer(sums + row * ROW, np.float32)[i] *= totals[i]


def any_of(builder: Builder, mask: Value) -> Value:
    return builder.icmp_unsigned("!=", bits_of(builder, mask), I64(0))


def bits_of(builder: Builder, mask: Value) -> Value:
    return builder.zext(builder.bitcast(mask, type(I64)(VLEN)), I64)
