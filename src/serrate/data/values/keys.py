"""The 64-bit key of a category's text. Stored models depend on it, so it may never change.

A text is first made canonical, so that a value has one key however a file spells it: blanks around
it are cut, `7.0` and `7,0` become `7`, and `TRUE` becomes `true`. Its key is the FNV-1a hash of the
rest, passed through SplitMix64's finaliser. An empty text is a missing value, and has the key 0.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.values.compiling import inlined, kernel, prefetch_item

Bytes = NDArray[np.uint8]
Keys = NDArray[np.uint64]
Longs = NDArray[np.int64]
Offsets = NDArray[np.int32 | np.int64]

AHEAD = 24  # How many cells ahead a kernel prefetches.

_FNV_BASIS, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_LEFT = np.uint64(1)  # Marks a text that is yet to be hashed. One with this key is hashed twice.


class Texts(NamedTuple):
    """UTF-8 texts end to end: text i is `data[offsets[i]:offsets[i + 1]]`."""

    data: Bytes  # Always read-only, so that each kernel is compiled for one type.
    offsets: Longs

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Texts":
        ends = accumulate(map(len, texts), initial=0)
        return cls(np.frombuffer(b"".join(texts), np.uint8), np.fromiter(ends, np.int64))

    @classmethod
    def checked(cls, data: Bytes, offsets: Longs) -> "Texts":
        """Stored texts, which a kernel may trust only after this."""
        typed = (data.dtype.str, data.ndim, offsets.dtype.str, offsets.ndim) == ("|u1", 1, "<i8", 1)
        if not (typed and len(offsets)) or np.diff(offsets, prepend=0, append=len(data)).min() < 0:
            raise ValueError("a vocabulary's offsets do not fit its text")
        return cls(np.frombuffer(data.data.toreadonly(), np.uint8), offsets)

    def cells(self) -> "Cells":
        return Cells(self.data, self.offsets[:-1], self.offsets[1:])


class Cells(NamedTuple):
    """UTF-8 texts where they lie, as in a block of a file: text i starts at `starts[i]`, and
    stops `gap` bytes before `ends[i]`. So one column's ends can be the next one's starts."""

    data: Bytes
    starts: Offsets
    ends: Offsets
    gap: int = 0

    @classmethod
    def from_arrow(cls, column: pa.Array) -> "Cells":
        """A column of strings. A null is an empty text."""
        if not len(column):
            return Texts.of([]).cells()
        _, offsets, data = column.buffers()
        width = np.int64 if pa.types.is_large_string(column.type) else np.int32
        bounds = np.frombuffer(offsets, width, len(column) + 1, column.offset * width().itemsize)
        starts, ends = bounds[:-1].astype(np.int64), bounds[1:].astype(np.int64)
        if column.null_count:  # Arrow lets a null keep bytes.
            ends = np.where(np.asarray(column.is_valid()), ends, starts)
        return cls(np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), starts, ends)

    @classmethod
    def from_integers(cls, column: pa.Array) -> "Cells":
        """A column of signed integers, spelled several times faster than Arrow's cast does it."""
        numbers = np.array(column.fill_null(0), np.int64)
        width = max(len(str(numbers.min(initial=0))), len(str(numbers.max(initial=0))))
        data, starts = np.empty(len(numbers) * width + 8, np.uint8), np.empty_like(numbers)
        _spell(numbers, width, data, starts)
        data.flags.writeable = False
        ends = np.arange(width, width * len(numbers) + 1, width)
        if column.null_count:
            starts = np.where(np.asarray(column.is_valid()), starts, ends)
        return cls(data, starts, ends)

    def to_arrow(self) -> pa.Array:
        data, offsets = self.texts()
        filled = np.packbits(offsets[1:] > offsets[:-1], bitorder="little")
        buffers = list(map(pa.py_buffer, (filled, offsets.astype(np.int32), data)))
        return pa.Array.from_buffers(pa.string(), len(self.starts), buffers)

    def texts(self) -> Texts:
        offsets = np.zeros(len(self.starts) + 1, np.int64)
        np.cumsum(self.ends - self.starts - self.gap, out=offsets[1:])
        data = np.empty(offsets[-1], np.uint8)
        _copy_texts(self.data, self.starts.astype(np.int64), data, offsets)
        data.flags.writeable = False
        return Texts(data, offsets)

    def keys(self) -> Keys:
        return self.keys_and_doubt()[0]

    def keys_and_doubt(self) -> tuple[Keys, bool]:
        """Also whether `cells.respell` might change any text: a pass of its own would cost more."""
        keys = np.empty(len(self.starts), np.uint64)
        return keys, _hash_texts(*self, keys)


@inlined
def mixed(word: Any) -> Any:
    """SplitMix64's finaliser, for an array of uint64 or, in a kernel, one."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def canonical(data: Bytes, start: int, end: int) -> tuple[int, int, int]:
    """The bounds of a text's canonical part, and the bit to set in each byte to lower its case."""
    while start < end:
        if _is_blank(data[start]):
            start += 1
        elif data[start] == 0xC2 and start + 1 < end and data[start + 1] == 0xA0:
            start += 2
        else:
            break
    while start < end:
        if _is_blank(data[end - 1]):
            end -= 1
        elif data[end - 1] == 0xA0 and end - 2 >= start and data[end - 2] == 0xC2:
            end -= 2
        else:
            break
    point = end - 1
    while point > start and data[point] == 0x30:
        point -= 1
    # After a comma, only one zero is surely a fraction: 7,000 may be thousands.
    if start < point < end - 1 and (
        data[point] == 0x2E or (data[point] == 0x2C and point == end - 2)
    ):
        first = digit = start + (data[start] == 0x2D)
        while digit < point and 0x30 <= data[digit] <= 0x39:
            digit += 1
        if first < digit == point:
            end = point
    word = 0
    if 4 <= end - start <= 5:
        for at in range(start, end):
            word = word << 8 | data[at] | 0x20
    return start, end, 0x20 if word in (0x74727565, 0x66616C7365) else 0  # "true", "false"


@inlined
def _may_change(first: Any, before: Any, last: Any, size: int) -> Any:
    """A quick test of the first byte and the last two, which spares most texts `canonical`."""
    edged = (first <= 0x20) | (last <= 0x20) | (first == 0xC2) | (last == 0xA0)
    zeros = (last == 0x30) & ((before == 0x30) | (before == 0x2E) | (before == 0x2C))
    return edged | zeros | ((size <= 5) & ((last == 0x65) | (last == 0x45)))


@inlined
def _is_blank(byte: int) -> bool:
    return byte <= 0x20 and (byte == 0x20 or byte == 0x09 or byte == 0x0D or byte == 0x0A)


@inlined
def word_at(data: Bytes, first: int) -> Any:
    """Eight bytes as one little-endian word, which the compiler makes a single load."""
    word = np.uint64(0)
    for at in range(8):
        word |= np.uint64(data[np.uint64(first) + np.uint64(at)]) << np.uint64(8 * at)
    return word


@kernel
def _hash_texts(data: Bytes, starts: Offsets, ends: Offsets, gap: int, keys: Keys) -> bool:
    """Texts of up to eight plain bytes are hashed side by side, and the others one at a time."""
    last, in_doubt = len(data) - 8, False
    for i in range(len(keys) if last >= 0 else 0):
        prefetch_item(data, starts[np.uint64(min(i + 2 * AHEAD, len(keys) - 1))] + 4)
        keys[i] = word_at(data, min(np.int64(starts[i]), last))
    for i in range(len(keys)):
        key = _hash_short(keys[i], np.int64(ends[i]) - gap - np.int64(starts[i]))
        keys[i] = key if starts[i] <= last else _LEFT
    for i in range(len(keys)):
        if keys[i] == _LEFT:
            prefetch_item(data, starts[np.uint64(min(i + AHEAD, len(keys) - 1))] + 4)
            keys[i], odd = _hash_any(data, np.int64(starts[i]), np.int64(ends[i]) - gap)
            in_doubt |= odd
    return in_doubt


@inlined
def _hash_short(text: Any, size: int) -> Any:
    """The key of a word's first bytes, or `_LEFT`. It has no branch, so its loop is vectorised."""
    word, byte = _FNV_BASIS, np.uint64(0xFF)
    for at in range(8):
        step = (word ^ (text >> np.uint64(8 * at) & byte)) * _FNV_PRIME
        word = step if at < size else word
    tail = text << np.uint64(8 * (8 - size) & 63)
    first, last, before = text & byte, tail >> np.uint64(56), tail >> np.uint64(48) & byte
    odd = (tail & np.uint64(0x8080808080808080) != 0) | (tail >> np.uint64(40) & byte == 0x2B)
    plain = (size <= 8) & ~odd & ~_may_change(first, before, last, size)
    key = max(mixed(word), np.uint64(1)) if plain else _LEFT
    return key if size else np.uint64(0)


@inlined
def _hash_any(data: Bytes, start: int, end: int) -> tuple[Any, bool]:
    """The key, and whether the text has a byte past ASCII or ends like an exponent."""
    lower, size = 0, end - start
    if size and _may_change(data[start], data[max(end - 2, start)], data[end - 1], size):
        start, end, lower = canonical(data, start, end)
    word, bits, at = _FNV_BASIS, np.uint64(0), start
    while at + 8 <= end:  # Unrolled, for long ids. No text of this length changes case.
        bits |= word_at(data, at)
        for step in range(8):
            word = (word ^ np.uint64(data[np.uint64(at + step)])) * _FNV_PRIME
        at += 8
    while at < end:
        byte = np.uint64(data[np.uint64(at)] | lower)
        word, bits, at = (word ^ byte) * _FNV_PRIME, bits | byte, at + 1
    odd = bits & np.uint64(0x8080808080808080) != 0 or (end - start > 4 and data[end - 3] == 0x2B)
    return max(mixed(word), np.uint64(1)) if start < end else np.uint64(0), bool(odd)


@kernel
def _spell(numbers: Longs, width: int, data: Bytes, starts: Longs) -> None:
    """Each number ends a field of `width` bytes. All digits are written, which spares a branch."""
    for i in range(len(numbers)):
        rest, end, digits = np.uint64(abs(numbers[i])), (i + 1) * width, 1
        for back in range(1, width + 1):
            data[np.uint64(end - back)] = np.uint64(0x30) + rest % np.uint64(10)
            rest //= np.uint64(10)
            digits += rest != 0
        starts[i] = end - digits - (numbers[i] < 0)
        if numbers[i] < 0:
            data[starts[i]] = 0x2D


@kernel
def _copy_texts(data: Bytes, starts: Longs, out: Bytes, offsets: Longs) -> None:
    for i in range(len(starts)):
        for at in range(offsets[i + 1] - offsets[i]):
            out[np.uint64(offsets[i] + at)] = data[np.uint64(starts[i] + at)]


def _hash_in_numpy(data: Bytes, starts: Offsets, ends: Offsets, gap: int, keys: Keys) -> bool:
    """All the texts a byte at a time, and then those that may not be canonical one by one."""
    stops = ends.astype(np.int64) - gap
    filled = np.flatnonzero(stops > starts)
    firsts, stops = starts[filled].astype(np.int64), stops[filled]
    words, going, at = np.full(len(filled), _FNV_BASIS), np.arange(len(filled)), 0
    while len(going):
        words[going] = (words[going] ^ data[firsts[going] + at]) * _FNV_PRIME
        going = going[firsts[going] + (at := at + 1) < stops[going]]
    keys[:] = 0
    keys[filled] = np.maximum(mixed(words), 1)
    edges = data[firsts], data[np.maximum(stops - 2, firsts)], data[stops - 1]
    for text in np.flatnonzero(_may_change(*edges, stops - firsts)):
        keys[filled[text]] = _hash_any(data.data, int(firsts[text]), int(stops[text]))[0]
    return bool((data >= 0x80).any() or (data == 0x2B).any())


def _hashing_work(data: Bytes, starts: Offsets, ends: Offsets, *_: Any) -> float:
    sizes = ends - starts
    return float(len(sizes) / 4 + sizes.sum() / 50 + 8 * sizes.max(initial=0) + len(data) / 500)


_hash_texts.or_plainly(_hashing_work, _hash_in_numpy)
_spell.or_plainly(lambda numbers, width, data, starts: 2 * len(data))
_copy_texts.or_plainly(lambda data, starts, out, offsets: len(starts) + len(out))
