"""Panels: matrices in scratch that are LANES wide, with a query in each column.

The other matrix is read where it lies, and whatever is summed over a query's scores is summed down
a column, so no lane ever needs another. Addresses and strides are in bytes.
"""

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.dense.tiles import Matrix
from serrate.kernels.cpu.jagged.lanes import Lanes
from serrate.kernels.cpu.simd import VECTOR, VLEN, load, offset, store
from serrate.kernels.intrinsics import (
    I64,
    Builder,
    Value,
    llvm_function,
    pointer,
)
from serrate.kernels.memory import addressable, has_memory

LANES = 64
ROW = 4 * LANES  # bytes
_LOWEST = np.float32(-3e38)  # a finite peak, so that a column of -inf gives no NaN


def with_unit_step(tensor: Tensor) -> Tensor:
    """With its last dimension side by side in memory. The others may have any strides."""
    return tensor if has_memory(tensor) and tensor.stride(-1) == 1 else addressable(tensor)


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
