"""Packing: copying a block of a matrix into the scratch that a GEMM works from.

Scratch holds words: a float32, or two bf16 values that are neighbours in the summed dimension.
"""

from llvmlite import ir
from numba.extending import register_jitable

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.simd import VLEN, load, offset, store, switch
from serrate.kernels.intrinsics import I16, I64, Builder, Value, call_llvm, llvm_function, prefetch

# A block is (corner, line stride, depth stride, lines, depth), and one of its strides is 4. Its
# lines are rows of the left matrix or columns of the right one. A run is contiguous in memory.
Block = tuple[int, int, int, int, int]
# What makes a word: one value, two neighbours in a run, or one value from each of two runs.
SINGLE, ALONG, ACROSS = range(3)
PIECE = 256  # bytes prefetched at once


@register_jitable
def pack(block: Block, bf16: int, as_rows: bool, target: int, row: int) -> None:
    """Write the block's lines as rows or columns, padded with zeros to squares of VLEN words."""
    source, stride, runs, length = _runs(block)
    lengthwise = block[2] == 4
    word = (ALONG if lengthwise else ACROSS) if bf16 else SINGLE
    deep, long, flip = int(word == ACROSS), int(word == ALONG), as_rows != lengthwise
    down, across = (4, row) if flip else (row, 4)
    for i in range(0, runs, VLEN << deep):
        for j in range(0, length, VLEN << long):
            corner = source + i * stride + 4 * j
            place = target + (i >> deep) * down + (j >> long) * across
            _square((corner, stride, runs - i, length - j), word, flip, (place, row))


@register_jitable
def copy(source: int, target: int, count: int) -> None:
    for k in range(0, count, VLEN):
        _copy_vector(source + 4 * k, target + 4 * k, count - k)


@register_jitable
def prefetch_piece(block: Block, number: int) -> None:
    """A run has one, two or four pieces, as a division would cost more than the prefetch."""
    source, stride, runs, length = _runs(block)
    shift = int(4 * length > PIECE) + int(4 * length > 2 * PIECE)
    line = number >> shift
    if line < runs:
        prefetch(source + line * stride + (number - (line << shift)) * PIECE, PIECE)


@register_jitable
def _runs(block: Block) -> tuple[int, int, int, int]:
    corner, across, along, lines, depth = block
    return (corner, across, lines, depth) if along == 4 else (corner, along, depth, lines)


@llvm_function()
def _copy_vector(builder: Builder, source: Value, target: Value, count: Value) -> None:
    store(builder, load(builder, source, count), target, count)


@llvm_function()
def _square(builder: Builder, block: Value, word: Value, flip: Value, to: Value) -> None:
    (source, stride, runs, length), (target, row) = block, to
    lengths = length, builder.sub(length, I64(VLEN))

    def read(run: int, vector: int = 0) -> Value:
        count = builder.select(builder.icmp_signed(">", runs, I64(run)), lengths[vector], I64(0))
        return load(builder, offset(builder, offset(builder, source, run, stride), vector), count)

    def words(kind: int, i: int) -> Value:
        if kind == SINGLE:
            return read(i)
        if kind == ALONG:
            return _to_bf16(builder, read(i), read(i, 1), list(range(2 * VLEN)))
        interleaved = [j // 2 + j % 2 * VLEN for j in range(2 * VLEN)]
        return _to_bf16(builder, read(2 * i), read(2 * i + 1), interleaved)

    def write(lines: list[Value], transposed: int) -> None:
        for i, line in enumerate(simd.transpose(builder, lines) if transposed else lines):
            store(builder, line, offset(builder, target, i, row))

    def convert(kind: int) -> None:
        lines = [words(kind, i) for i in range(VLEN)]
        switch(builder, flip, (0, 1), lambda transposed: write(lines, transposed))

    switch(builder, word, (SINGLE, ALONG, ACROSS) if simd.HAS_BF16_DOT else (SINGLE,), convert)


def _to_bf16(builder: Builder, first: Value, second: Value, order: list[int]) -> Value:
    halves = ir.VectorType(I16, 2 * VLEN)
    rounded = call_llvm(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, second, first)
    return builder.bitcast(simd.shuffle(builder, rounded, order), simd.VECTOR)
