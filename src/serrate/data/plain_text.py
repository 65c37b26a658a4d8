"""Kernels for the plainest text, which is nearly all of a large log.

Each does only what it is sure of, and leaves the rest to Arrow's CSV reader or to `cells`. They are
three to five times as fast as Arrow, which makes up most of the time to prepare a log.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.keys import Bytes, Keys, Longs, Texts, kernel

_POWERS = 10.0 ** np.arange(23)  # Those that a float64 holds exactly.
_TILE_CELLS = 4096


def split_plain(data: bytes, lines: int, width: int, delimiter: str) -> list[pa.Array] | None:
    """The columns of lines that hold no quotes, and end in LF or CRLF; empty cells are null.

    None, if a line has another number of cells.
    """
    if not data.endswith(b"\n") or not lines * width <= len(data) < 2**30:
        return None
    source = np.frombuffer(data + bytes(8), np.uint8)
    ends, sizes = np.empty(lines * width + 2, np.int32), np.zeros(width, np.int64)
    if not _find_cells(source, ord(delimiter), ends, sizes):
        return None
    starts = np.cumsum(sizes + 8) - sizes - 8  # Cells are copied in words, which overshoot.
    text = np.empty(starts[-1] + sizes[-1] + 16, np.uint8)
    offsets = np.empty((width, lines + 1), np.int32)
    offsets[:, 0] = starts
    _copy_cells(source, _words(source), ends, offsets, _words(text))
    filled = np.packbits(offsets[:, 1:] > offsets[:, :-1], axis=1, bitorder="little")
    shared = pa.py_buffer(text)
    return [
        pa.Array.from_buffers(
            pa.string(), lines, [pa.py_buffer(valid), pa.py_buffer(bounds), shared]
        )
        for valid, bounds in zip(filled, offsets, strict=True)
    ]


def read_plain_numbers(texts: Texts, mark: str | None) -> NDArray[np.float64]:
    """Texts such as `-12.5e3`, with this decimal mark, as numbers. Empty ones give NaN, and all
    others infinity."""
    numbers = np.empty(len(texts.offsets) - 1)
    _read_numbers(*texts, ord(mark) if mark else -1, numbers)
    return numbers


def _words(data: Bytes) -> Keys:
    """A view in which element i is the eight bytes from i on."""
    return np.ndarray(len(data) - 7, np.uint64, data.data, strides=(1,))


@kernel
def _find_cells(data: Bytes, delimiter: int, ends: NDArray[np.int32], sizes: Longs) -> bool:
    """Cell k lies between `ends[k]` and `ends[k + 1]`; `sizes` bounds each column's bytes."""
    ends[0], cell, last, width = -1, np.uint64(1), np.uint64(len(ends) - 1), len(sizes)
    for at in range(len(data) - 8):
        byte = data[np.uint64(at)]
        ends[cell] = at  # Overwritten until a separator is met, which spares a branch.
        cell += np.uint64((byte == delimiter) | (byte == 0x0A))
        if cell > last:
            return False
    if cell != last:
        return False
    for first in range(0, len(ends) - 2, width):
        if data[ends[first + width]] != 0x0A:
            return False
        for column in range(width):
            before = np.uint64(first + column)
            sizes[np.uint64(column)] += ends[before + np.uint64(1)] - ends[before] - 1
    return True


@kernel
def _copy_cells(
    data: Bytes, words: Keys, ends: NDArray[np.int32], offsets: NDArray[np.int32], out: Keys
) -> None:
    width, lines = offsets.shape[0], offsets.shape[1] - 1
    tile = max(_TILE_CELLS // width, 16)
    for first in range(0, lines, tile):
        for column in range(width):
            place = np.int64(offsets[column, first])
            for line in range(first, min(first + tile, lines)):
                cell = np.uint64(line * width + column)
                start, end = np.int64(ends[cell] + 1), np.int64(ends[cell + np.uint64(1)])
                if column == width - 1 and start < end and data[end - 1] == 0x0D:
                    end -= 1
                out[np.uint64(place)], done = words[np.uint64(start)], 8
                while done < end - start:
                    out[np.uint64(place + done)] = words[np.uint64(start + done)]
                    done += 8
                place += end - start
                offsets[column, np.uint64(line + 1)] = place


@kernel
def _read_numbers(data: Bytes, offsets: Longs, mark: int, out: NDArray[np.float64]) -> None:
    for i in range(len(out)):
        at, end = offsets[i], offsets[i + 1]
        while at < end and data[at] == 0x20:
            at += 1
        while at < end and data[end - 1] == 0x20:
            end -= 1
        out[i] = np.nan if at == end else np.inf
        negative = at < end and data[at] == 0x2D
        at += negative
        first, point, digits = at, -1, np.uint64(0)
        while at < end:
            digit = np.uint64(np.int64(data[np.uint64(at)]) - 0x30)
            if digit <= np.uint64(9) and digits < np.uint64(10**18):
                digits = digits * np.uint64(10) + digit
            elif data[at] == mark and point < 0:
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
