"""Copying a block of a matrix into the scratch that a product works from.

Scratch holds words: a float32, or two bf16 values that are neighbours in the summed dimension.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from serrate.kernels.cpu.simd import (
    HAS_PAIRS,
    I64,
    LANES,
    VECTOR,
    Value,
    call,
    load,
    moved,
    store,
    unroll,
)
from serrate.kernels.cpu.vectors import shuffle
from serrate.kernels.intrinsics import prefetch

# A block is (corner, line stride, depth stride, lines, depth), and one of its strides is 4. Its
# lines are rows of the left matrix or columns of the right one. A run is contiguous in memory.
Block = tuple[int, int, int, int, int]
# What makes a word: one value, two neighbours in a run, or one value from each of two runs.
SINGLE, ALONG, ACROSS = range(3)
PIECE = 256  # bytes prefetched at once


@register_jitable
def pack(block: Block, narrow: int, as_rows: bool, target: int, row: int) -> None:
    """Write the block's lines as rows or columns, padded with zeros to squares of LANES words."""
    source, stride, runs, length = _runs(block)
    lengthwise = block[2] == 4
    word = (ALONG if lengthwise else ACROSS) if narrow else SINGLE
    deep, long, turn = int(word == ACROSS), int(word == ALONG), as_rows != lengthwise
    down, across = (4, row) if turn else (row, 4)
    for i in range(0, runs, LANES << deep):
        for j in range(0, length, LANES << long):
            corner = source + i * stride + 4 * j
            place = target + (i >> deep) * down + (j >> long) * across
            _square(corner, stride, runs - i, length - j, word, turn, place, row)


@register_jitable
def copy(source: int, target: int, count: int) -> None:
    for k in range(0, count, LANES):
        _copy_vector(source + 4 * k, target + 4 * k, count - k)


@register_jitable(error_model="numpy")
def prefetch_piece(block: Block, number: int) -> None:
    source, stride, runs, length = _runs(block)
    pieces = (4 * length + PIECE - 1) // PIECE
    if number < runs * pieces:
        run, piece = divmod(np.uint32(number), np.uint32(pieces))
        prefetch(source + run * stride + piece * PIECE, PIECE)


@register_jitable
def _runs(block: Block) -> tuple[int, int, int, int]:
    corner, across, along, lines, depth = block
    return (corner, across, lines, depth) if along == 4 else (corner, along, depth, lines)


@intrinsic
def _copy_vector(_: Any, source: Value, target: Value, count: Value) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        source, target, count = arguments
        store(builder, load(builder, source, count), target, count)

    return types.void(*[types.int64] * 3), emit


@intrinsic
def _square(
    _: Any,
    source: Value,
    stride: Value,
    runs: Value,
    length: Value,
    word: Value,
    turn: Value,
    target: Value,
    row: Value,
) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        source, stride, runs, length, word, turn, target, row = arguments
        lengths = length, builder.sub(length, I64(LANES))

        def read(run: int, vector: int = 0) -> Value:
            count = builder.select(
                builder.icmp_signed(">", runs, I64(run)), lengths[vector], I64(0)
            )
            return load(builder, moved(builder, moved(builder, source, run, stride), vector), count)

        def words(kind: int, i: int) -> Value:
            if kind == SINGLE:
                return read(i)
            if kind == ALONG:
                return _narrow(builder, read(i), read(i, 1), list(range(2 * LANES)))
            woven = [j // 2 + j % 2 * LANES for j in range(2 * LANES)]
            return _narrow(builder, read(2 * i), read(2 * i + 1), woven)

        def write(lines: list[Value]) -> None:
            for i, line in enumerate(lines):
                store(builder, line, moved(builder, target, i, row))

        def convert(kind: int) -> None:
            lines = [words(kind, i) for i in range(LANES)]
            unroll(
                builder, turn, (0, 1), lambda on: write(_turned(builder, lines) if on else lines)
            )

        unroll(builder, word, (SINGLE, ALONG, ACROSS) if HAS_PAIRS else (SINGLE,), convert)

    return types.void(*[types.int64] * 8), emit


def _narrow(builder: Any, first: Value, second: Value, order: list[int]) -> Value:
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    rounded = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, second, first)
    return builder.bitcast(shuffle(builder, rounded, order), VECTOR)


def _turned(builder: Any, lines: list[Value]) -> list[Value]:
    # Each round swaps the off-diagonal corners of all squares of side 2 * bit.
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        upper = [LANES + j - bit if j & bit else j for j in range(LANES)]
        lower = [LANES + j if j & bit else j + bit for j in range(LANES)]
        lines = [
            shuffle(builder, lines[i & ~bit], lower if i & bit else upper, lines[i | bit])
            for i in range(LANES)
        ]
    return lines
