"""Kernels for the plainest text, which is nearly all of a large log.

Each does only what it is sure of, and leaves the rest to Arrow's CSV reader or to `cells`. They
point into the text instead of copying it, and are several times as fast as Arrow.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from serrate.data.keys import AHEAD, Bytes, Cells, Offsets, inlined, kernel, prefetch, word_at
from serrate.data.textfiles import Block, as_bytes

_POWERS = 10.0 ** np.arange(23)  # Those that a float64 holds exactly.
_LANES = 64


def split_plain(block: Block, width: int, delimiter: str) -> list[Cells] | None:
    """The columns of a block that holds no quotes.

    None if a line is blank, ends in a bare CR, or has another number of cells.
    """
    if block.lines * width > len(block.data):
        return None
    data, starts = as_bytes(block.data), np.empty((width + 1, block.lines), np.int32)
    if not _find_cells(data, ord(delimiter), starts):
        return None
    return [Cells(data, starts[at], starts[at + 1], gap=1) for at in range(width)]


def read_plain_numbers(cells: Cells, mark: str | None) -> NDArray[np.float64]:
    """Texts such as `-12.5e+3`, with this decimal mark, as numbers. Empty ones give NaN, and all
    others infinity."""
    numbers = np.empty(len(cells.starts))
    _read_numbers(*cells, ord(mark) if mark else -1, numbers)
    return numbers


@intrinsic
def _compare_lanes(_: Any, data: Any, first: Any, byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.VectorType(ir.IntType(8), _LANES)
        start = builder.gep(context.make_array(data)(context, builder, args[0]).data, [args[1]])
        found = builder.load(builder.bitcast(start, lanes.as_pointer()), align=1)
        wanted = builder.insert_element(lanes(0), args[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(wanted, wanted, ir.VectorType(ir.IntType(32), _LANES)(0))
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), ir.IntType(_LANES))

    return types.uint64(data, types.int64, types.uint8), emit


@inlined
def _matches(data: Bytes, first: int, byte: int) -> Any:
    """A word in which bit i says whether `data[first + i]` is `byte`."""
    if first + _LANES <= len(data):
        return _compare_lanes(data, first, byte)
    bits = np.uint64(0)
    for at in range(first, len(data)):
        bits |= np.uint64(data[at] == byte) << np.uint64(at - first)
    return bits


@kernel
def _find_cells(data: Bytes, delimiter: int, starts: NDArray[np.int32]) -> bool:
    """Fill in where each cell starts, and last where one more cell would."""
    width, lines = starts.shape[0] - 1, starts.shape[1]
    line, column, begun = 0, 0, np.int64(0)
    for first in range(0, len(data), _LANES):
        feeds = _matches(data, first, 0x0A)
        ends = feeds | _matches(data, first, delimiter)
        while ends:
            lane = trailing_zeros(ends)
            ends &= ends - np.uint64(1)
            at, column = first + np.int64(lane), column + 1
            if column > width or line == lines:
                return False
            starts[np.uint64(column), np.uint64(line)] = at + 1
            if feeds >> lane & np.uint64(1):
                filled = begun
                while filled < at and (data[filled] <= 0x20 or data[filled] == delimiter):
                    filled += 1
                if column < width or filled == at:
                    return False
                starts[0, line] = begun
                starts[width, line] -= data[at - 1] == 0x0D
                line, column, begun = line + 1, 0, at + 1
    return bool(line == lines)


@kernel
def _short_count(data: Bytes, start: int, end: int) -> Any:
    """Up to eight digits as a number, or else -1, with no branch on how many there are.

    They are the high bytes of the word that stops at `end`. Each product joins neighbours.
    """
    word = np.int64(word_at(data, end - 8))
    others = 4 * (8 - (end - start))  # In two shifts, since one of 64 bits is undefined.
    word = (word ^ 0x3030303030303030) & (-1 << others << others)
    stray = (word | (word + 0x0606060606060606)) & ~0x0F0F0F0F0F0F0F0F
    word = (word * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF
    word = (word * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF
    return -1 if stray else word * (10000 << 32 | 1) >> 32


@kernel
def _read_numbers(
    data: Bytes, starts: Offsets, ends: Offsets, gap: int, mark: int, out: NDArray[np.float64]
) -> None:
    for i in range(len(out)):
        prefetch(data, starts[np.uint64(min(i + AHEAD, len(out) - 1))])
        at, end = np.int64(starts[i]), ends[i] - gap
        if end - at <= 8 <= end:
            count = _short_count(data, at, end)
            out[i] = count if at < end else np.nan
            if count >= 0:
                continue
        while at < end and data[np.uint64(at)] == 0x20:
            at += 1
        while at < end and data[np.uint64(end - 1)] == 0x20:
            end -= 1
        out[i] = np.nan if at == end else np.inf
        negative = at < end and data[np.uint64(at)] == 0x2D
        at += negative
        first, point, digits = at, -1, np.int64(0)
        while at < end:
            digit = np.int64(data[np.uint64(at)]) - 0x30
            if np.uint64(digit) <= np.uint64(9) and digits < 9 * 10**17:
                digits = digits * 10 + digit
            elif digit == mark - 0x30 and point < 0:
                point = at
            else:
                break
            at += 1
        if at - first == (point >= 0):
            continue
        power = 0 if point < 0 else point + 1 - at
        if 3 <= end - at <= 4 and data[at] | 0x20 == 0x65 and data[at + 1] in (0x2B, 0x2D):
            tens = np.int64(data[at + 2]) - 0x30 if end - at == 4 else np.int64(0)
            units = np.int64(data[end - 1]) - 0x30
            if 0 <= tens <= 9 and 0 <= units <= 9:
                power += (tens * 10 + units) * (1 if data[at + 1] == 0x2B else -1)
                at = end
        if at == end and abs(power) < len(_POWERS):
            value = digits * _POWERS[power] if power >= 0 else digits / _POWERS[-power]
            out[i] = -value if negative else value
