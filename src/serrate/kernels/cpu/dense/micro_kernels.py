"""The innermost loops of matrix products, whose sums stay in registers.

`multiply_rows` passes over the zeros of its left matrix. `small_gemm` is for matrices that lie in
the first-level cache, and have no zeros to pass over.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.dense.tiles import Matrix
from serrate.kernels.cpu.simd import VECTOR, VLEN, WORDS, broadcast, load, offset, store, switch
from serrate.kernels.intrinsics import (
    I64,
    L1,
    Builder,
    Value,
    emit_prefetch,
    llvm_function,
)

# A panel stays in the first-level cache, and the sums of two rows in AVX2's sixteen registers.
DEPTH, VECTORS = 64, 6
ROW, PANEL_ROW = 4 * DEPTH, VECTORS * simd.VECTOR_BYTES
TILE_ROWS = 9  # at most, in a small product; a tile is one vector wide
PACE = simd.VECTOR_BYTES // 2  # bytes prefetched at each step; a burst would stall the core


@llvm_function(types.int64)
def nonzero_words(builder: Builder, row: Value) -> Value:
    """A bit for each of the row's DEPTH words."""
    bits = I64(0)
    for vector in range(DEPTH // VLEN):
        words = load(builder, offset(builder, row, vector), kind=WORDS)
        found = builder.icmp_unsigned("!=", words, WORDS(None))
        found = builder.zext(builder.bitcast(found, ir.IntType(VLEN)), I64)
        bits = builder.or_(bits, builder.shl(found, I64(vector * VLEN)))
    return bits


@llvm_function(types.int64)
def has_nonfinite(builder: Builder, panel: Value, lines: Value, columns: Value) -> Value:
    """Whether a packed panel holds an infinity or a NaN: an exponent that carries if 1 is added."""

    def each(word: int) -> Value:
        return WORDS([word] * VLEN)

    def squares(size: Value) -> Value:
        return builder.udiv(builder.add(size, I64(VLEN - 1)), I64(VLEN))

    carries = alloca_once_value(builder, WORDS(None))
    with for_range(builder, squares(lines)) as down, for_range(builder, squares(columns)) as across:
        corner = offset(builder, panel, VLEN * PANEL_ROW, down.index)
        corner = offset(builder, corner, simd.VECTOR_BYTES, across.index)
        for line in range(VLEN):
            words = load(builder, offset(builder, corner, line * VECTORS), kind=WORDS)
            raised = builder.add(builder.and_(words, each(0x7F800000)), each(0x00800000))
            builder.store(builder.or_(builder.load(carries), raised), carries)
    signs = builder.and_(builder.load(carries), each(0x80000000))
    found = builder.icmp_unsigned("!=", signs, WORDS(None))
    return builder.zext(builder.bitcast(found, ir.IntType(VLEN)), I64)


@llvm_function()
def multiply_rows(
    builder: Builder,
    bits: list[Value],
    row: Value,
    panel: Value,
    starts: list[Value],
    outs: list[Value],
    columns: Value,
    floor: Value,
) -> None:
    """For two rows, `out = max(start + the sum over set bits k of row[k] * panel[k], floor)`.

    `bits`, `starts` and `outs` are pairs. A start is read in whole vectors, and may be its out.
    """
    rows, both = (row, builder.add(row, I64(ROW))), builder.and_(*bits)

    def accumulate(sums: list[list[Value]]) -> None:
        # Where both rows need a line of the panel, it is loaded once.
        alone = [(builder.xor(bits[i], both), [i]) for i in (0, 1)]
        for chosen, which in [(both, [0, 1]), *alone]:
            with _set_bits(builder, chosen) as k:
                factors = {i: broadcast(builder, offset(builder, rows[i], 4, k)) for i in which}
                line = offset(builder, panel, PANEL_ROW, k)
                for vector in range(len(sums[0])):
                    part = load(builder, offset(builder, line, vector))
                    for i in which:
                        simd.fma(builder, sums[i][vector], factors[i], part)

    def multiply(vectors: int) -> None:
        firsts = ((load(builder, offset(builder, at, v)) for v in range(vectors)) for at in starts)
        sums = [[alloca_once_value(builder, first) for first in own] for own in firsts]
        accumulate(sums)
        rest = offset(builder, columns, 1 - vectors, I64(VLEN))
        for out, totals in zip(outs, sums, strict=True):
            for vector, total in enumerate(totals):
                count = rest if vector == vectors - 1 else None
                value = simd.at_least(builder, builder.load(total), floor)
                store(builder, value, offset(builder, out, vector), count)

    vectors = builder.udiv(builder.add(columns, I64(VLEN - 1)), I64(VLEN))
    switch(builder, vectors, range(1, VECTORS + 1), multiply)


@register_jitable(error_model="numpy")
def small_gemm(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], ahead: tuple[int, int]
) -> tuple[int, int]:
    """`out = left @ right`, where `shape` is rows, depth and columns, of which one vector is done.

    Meanwhile memory is prefetched from both addresses of `ahead`; the result says how far.
    """
    (rows, depth, columns), top = shape, 0
    for tiles in range(-(-rows // TILE_ROWS), 0, -1):
        height = (rows - top) // tiles
        lefts, outs = (left[0] + top * left[1], left[1]), (out[0] + top * out[1], out[1])
        _tile(lefts + right + outs, (height, depth, columns), ahead)
        top, ahead = top + height, (ahead[0] + PACE * depth, ahead[1] + PACE * depth)
    return ahead


@llvm_function()
def _tile(builder: Builder, matrices: list[Value], shape: list[Value], ahead: list[Value]) -> None:
    (left, left_row, right, right_row, out, out_row), (rows, depth, columns) = matrices, shape

    def multiply(height: int) -> None:
        sums = [alloca_once_value(builder, VECTOR(None)) for _ in range(height)]
        with for_range(builder, depth) as loop:
            for address in ahead:
                emit_prefetch(builder, offset(builder, address, PACE, loop.index), L1)
            line = load(builder, builder.add(right, builder.mul(loop.index, right_row)))
            column = offset(builder, left, 4, loop.index)
            for i, total in enumerate(sums):
                factor = broadcast(builder, offset(builder, column, i, left_row))
                simd.fma(builder, total, factor, line)
        for i, total in enumerate(sums):
            store(builder, builder.load(total), offset(builder, out, i, out_row), columns)

    switch(builder, rows, range(1, TILE_ROWS + 1), multiply)


@contextmanager
def _set_bits(builder: Builder, bits: Value) -> Iterator[Value]:
    """A loop over the positions of the set bits, lowest first."""
    rest = alloca_once_value(builder, bits)
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    bits = builder.load(rest)
    builder.cbranch(builder.icmp_unsigned("!=", bits, I64(0)), body, end)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, I64(1))), rest)
    yield builder.cttz(bits, ir.IntType(1)(1))
    builder.branch(test)
    builder.position_at_end(end)
