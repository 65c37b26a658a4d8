"""Read and write rows, given their addresses.

A tile is [rows, columns], and whatever belongs to a whole row is [rows, 1]. `VECTOR` is 4 where
every row starts on a multiple of four elements and is as wide as one, and is otherwise 1.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

DTYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.uint8: tl.uint8,
}
_A_WARP = 32 * 16  # values


def vector_for(addresses: Iterable[int], sizes: Iterable[int]) -> int:
    """`VECTOR`, for tensors at these addresses whose widths and strides are these sizes."""
    return 1 if any(at % 16 for at in addresses) or any(size % 4 for size in sizes) else 4


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def tile_for(width: int) -> Tile:
    """A tile that covers `width`, with 16 values a thread.

    A program is one warp unless a row needs more. Its threads then hand ids and addresses to each
    other by shuffles, where several warps would stop at a barrier before every load.
    """
    columns = max(16, 1 << (width - 1).bit_length())
    return Tile(max(1, _A_WARP // columns), columns, min(16, max(1, columns // _A_WARP)))


@triton.jit
def multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Show the compiler that `value` is a multiple, so that it moves 16 bytes at a time.

    Unlike `tl.multiple_of`, this changes a value that is not one, so the interpreter tests it.
    """
    return value // OF * OF


@triton.jit
def pointers(
    at: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Pointers to the columns of rows whose addresses, `at`, are [rows, 1]."""
    SIZE: tl.constexpr = VECTOR * DTYPE.primitive_bitwidth // 8
    # The hint does nothing in the interpreter, where the mask makes a false one fail a test.
    return tl.multiple_of((at & -SIZE).to(tl.pointer_type(DTYPE)), (SIZE, SIZE)) + columns


@triton.jit
def read_rows(
    table: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """`COLUMNS` columns from `column` on, as float32. Rows that are not `live` read as zeros."""
    columns = column + tl.arange(0, COLUMNS)[None, :]
    mask = live & (columns < multiple(width, VECTOR))
    if BITS == 0:
        at = table + row * width * (DTYPE.primitive_bitwidth // 8)
        values = tl.load(pointers(at, columns, DTYPE, VECTOR), mask, 0.0).to(tl.float32)
    else:
        SCALE: tl.constexpr = tl.float32 if BITS == 8 else tl.float16
        SIZE: tl.constexpr = SCALE.primitive_bitwidth // 8
        code_bytes = (width * BITS + 7) // 8
        at = table + row * (code_bytes + 2 * SIZE)
        if VECTOR == 4:
            FOUR_CODES: tl.constexpr = tl.int32 if BITS == 8 else tl.int16 if BITS == 4 else tl.int8
            fours = column // 4 + tl.arange(0, COLUMNS // 4)[None, :]
            word = tl.load(pointers(at, fours, FOUR_CODES, 1), live & (fours * 4 < width), 0)
            word = word.to(tl.int32)
            even = tl.interleave(word, word >> 2 * BITS)
            codes = tl.interleave(even, even >> BITS)
        else:
            byte = tl.load(pointers(at, columns * BITS // 8, tl.uint8, 1), mask, 0)
            codes = byte.to(tl.int32) >> (columns * BITS % 8).to(tl.int32)
        scale = _read_float(at + code_bytes, live, SCALE, VECTOR == 4 and BITS > 2)
        bias = _read_float(at + code_bytes + SIZE, live, SCALE, VECTOR == 4 and BITS > 2)
        values = tl.where(mask, (codes & (2**BITS - 1)).to(tl.float32) * scale + bias, 0.0)
    return values


@triton.jit
def _read_float(
    at: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Quantized rows have no padding, and a card traps on a load that is not aligned."""
    if ALIGNED:
        number = tl.load(pointers(at, 0, DTYPE, 1), live, 0.0)
    else:
        bits = tl.zeros(at.shape, tl.int32)
        for byte in tl.static_range(DTYPE.primitive_bitwidth // 8):
            bits |= tl.load(pointers(at, byte, tl.uint8, 1), live, 0).to(tl.int32) << 8 * byte
        number = bits.to(tl.int32 if DTYPE.is_fp32() else tl.int16).to(DTYPE, bitcast=True)
    return number.to(tl.float32)


@triton.jit
def round_stochastically(
    values: tl.tensor, row: tl.tensor, columns: tl.tensor, seed: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Pick one of each value's two neighbours in `DTYPE`, so that the mean error is zero."""
    near = values.to(DTYPE)
    outwards = tl.abs(values) > tl.abs(near.to(tl.float32))
    step = tl.where(outwards, 1, -1).to(tl.int16)
    other = (near.to(tl.int16, bitcast=True) + step).to(DTYPE, bitcast=True)
    error, gap = values - near.to(tl.float32), other.to(tl.float32) - near.to(tl.float32)
    noise = _mix(_mix(_mix(_mix(seed >> 32) + seed) + (row >> 32)) + row)
    noise = (_mix(noise + columns * 0x61C88647) >> 8).to(tl.float32) / 2**24
    # Multiplied, not divided: a gap between small bfloat16 numbers is subnormal in float32.
    return tl.where(noise * tl.abs(gap) < tl.abs(error), other, near)


@triton.jit
def _mix(value: tl.tensor) -> tl.tensor:
    """Scatter the low 32 bits, with the constants of MurmurHash3's last stage."""
    bits = value.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
