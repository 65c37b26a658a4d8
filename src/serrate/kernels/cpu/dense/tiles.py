"""The plain matrix product, a tile of sums in registers at a time. Nothing is copied.

Addresses and strides are in bytes. It takes seconds to compile, so kernels share one copy of it,
which they call by name.
"""

import numpy as np
from llvmlite.binding import add_symbol
from numba import types
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable

from serrate.kernels.caching import cached_cfunc
from serrate.kernels.cpu import simd
from serrate.kernels.cpu.simd import VECTOR, VLEN, broadcast, load, offset, store, switch
from serrate.kernels.intrinsics import I64, L2, Builder, Value, emit_prefetch, llvm_function

_TILE_ROWS, _TILE_VECTORS = 6, 4 if VLEN == 16 else 2  # Their sums fill three registers in four.
# Bytes prefetched at each step of a tile, such that a product of depth 64 covers its own size.
_PACE = 4 * _TILE_ROWS * _TILE_VECTORS * VLEN // 64

Matrix = tuple[int, int]  # an address, and the bytes from one row to the next

_SIGNATURE = types.void(*[types.int64] * 15, types.float32)
_shared = types.ExternalFunction("serrate_product", _SIGNATURE)


@register_jitable
def product(
    left: tuple[int, int, int],
    right: Matrix,
    out: Matrix,
    shape: tuple[int, int, int],
    add: int,
    ahead: tuple[int, int] = (0, 0),
    bias: int = 0,
    floor: float = -np.inf,
    bf16: int = 0,
) -> None:
    """`out = max(left @ right + start, floor)`, where `shape` is rows, depth and columns.

    The start is `out` if `add`, or else any row of `bias`. `left` also has the bytes from one
    column to the next, so it may be a transpose. Meanwhile memory is prefetched from both addresses
    of `ahead`, as a burst of prefetches would stall. With `bf16`, words are pairs of those.
    """
    _shared(*(left + right + out + shape + ahead + (add, bias, bf16, floor)))


def _product(
    left: int, left_row: int, left_step: int, right: int, right_row: int, out: int, out_row: int,
    rows: int, depth: int, columns: int, one: int, other: int, add: int, bias: int, bf16: int,
    floor: float,
) -> None:  # fmt: skip
    one, other, pace = (one, other, _PACE) if one else (out, out, 0)
    for first in range(0, columns, _TILE_VECTORS * VLEN):
        top, count = 0, min(columns - first, _TILE_VECTORS * VLEN)
        while top < rows:
            rest = rows - top
            height = _TILE_ROWS if rest >= 2 * _TILE_ROWS else rest >> (rest > _TILE_ROWS)
            corner = out + top * out_row + 4 * first, out_row
            _tile(
                (left + top * left_row, left_row, left_step), (right + 4 * first, right_row),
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

    def place(matrix: list[Value], i: int, v: int) -> Value:
        return offset(builder, offset(builder, matrix[0], i, matrix[1]), v)

    def multiply(height: int, vectors: int, pairs: int) -> None:
        fma = simd.fma_bf16 if pairs else simd.fma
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

    def any_size(pairs: int) -> None:
        switch(builder, case, cases, lambda both: multiply(*divmod(both, 8), pairs))

    switch(builder, bf16, range(1 + simd.HAS_BF16_DOT), any_size)


_compiled = cached_cfunc(_SIGNATURE, _product)
add_symbol(_shared.symbol, _compiled.address)
