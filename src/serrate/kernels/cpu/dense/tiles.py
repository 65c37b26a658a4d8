"""The plain matrix product, a tile of sums in registers at a time. Nothing is copied.

Addresses and strides are in bytes.
"""

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.simd import VECTOR, VLEN, broadcast, load, offset, store, switch
from serrate.kernels.intrinsics import I64, L2, Builder, Value, emit_prefetch, llvm_function

_TILE_ROWS, _TILE_VECTORS = 6, 4 if VLEN == 16 else 2  # Their sums fill three registers in four.
# Bytes prefetched at each step of a tile, such that a product of depth 64 covers its own size.
_PACE = 4 * _TILE_ROWS * _TILE_VECTORS * VLEN // 64

Matrix = tuple[int, int]  # an address, and the bytes from one row to the next


@register_jitable(error_model="numpy")
def product(
    left: tuple[int, int, int],
    right: Matrix,
    out: Matrix,
    shape: tuple[int, int, int],
    add: int,
    ahead: tuple[int, int] = (0, 0),
    bias: int = 0,
    floor: float = -np.inf,
    bf16: bool | None = None,
) -> None:
    """`out = max(left @ right + start, floor)`, where `shape` is rows, depth and columns.

    The start is `out` if `add`, or else any row of `bias`. `left` also has the bytes from one
    column to the next, so it may be a transpose. Meanwhile memory is prefetched from both addresses
    of `ahead`, as a burst of prefetches would stall. With any `bf16`, words are pairs of those.
    """
    rows, depth, columns = shape
    one, other, pace = (ahead[0], ahead[1], _PACE) if ahead[0] else (out[0], out[0], 0)
    for first in range(0, columns, _TILE_VECTORS * VLEN):
        top, count = 0, min(columns - first, _TILE_VECTORS * VLEN)
        while top < rows:
            rest = rows - top
            height = _TILE_ROWS if rest >= 2 * _TILE_ROWS else rest >> (rest > _TILE_ROWS)
            corner = out[0] + top * out[1] + 4 * first, out[1]
            _tile(
                (left[0] + top * left[1], left[1], left[2]), (right[0] + 4 * first, right[1]),
                corner if add else (bias and bias + 4 * first, 0), corner, (height, depth, count),
                (one, other, pace), floor, bf16,
            )  # fmt: skip
            top, one, other = top + height, one + pace * depth, other + pace * depth


@llvm_function()
def _tile(
    builder: Builder,
    left: list[Value],
    right: list[Value],
    start: list[Value],
    out: list[Value],
    shape: list[Value],
    ahead: list[Value],
    floor: Value,
    bf16: Value,
) -> None:
    rows, depth, columns = shape
    fma = simd.fma_bf16 if bf16.type == I64 else simd.fma  # None has a type of its own.

    def place(matrix: list[Value], i: int, v: int) -> Value:
        return offset(builder, offset(builder, matrix[0], i, matrix[1]), v)

    def multiply(height: int, vectors: int) -> None:
        counts = [None] * (vectors - 1) + [offset(builder, columns, 1 - vectors, I64(VLEN))]
        cells = [(i, v) for i in range(height) for v in range(vectors)]
        sums = {cell: alloca_once_value(builder, VECTOR(None)) for cell in cells}
        with builder.if_then(builder.icmp_signed("!=", start[0], I64(0))):
            for i, v in cells:
                builder.store(load(builder, place(start, i, v), counts[v]), sums[i, v])
        with for_range(builder, depth) as loop:
            for first in ahead[:2]:
                emit_prefetch(builder, builder.add(first, builder.mul(loop.index, ahead[2])), L2)
            line = builder.add(right[0], builder.mul(loop.index, right[1]))
            column = builder.add(left[0], builder.mul(loop.index, left[2]))
            parts = [load(builder, offset(builder, line, v), counts[v]) for v in range(vectors)]
            for i in range(height):
                factor = broadcast(builder, offset(builder, column, i, left[1]))
                for v, part in enumerate(parts):
                    fma(builder, sums[i, v], factor, part)
        for i, v in cells:
            value = simd.at_least(builder, builder.load(sums[i, v]), floor)
            store(builder, value, place(out, i, v), counts[v])

    vectors = builder.udiv(builder.add(columns, I64(VLEN - 1)), I64(VLEN))
    case = builder.add(builder.mul(rows, I64(8)), vectors)
    cases = [8 * i + v for i in range(1, _TILE_ROWS + 1) for v in range(1, _TILE_VECTORS + 1)]
    switch(builder, case, cases, lambda both: multiply(*divmod(both, 8)))
