"""The 64-bit key of a category's text. Stored models depend on it, so it may never change.

A text is first made canonical, so that a value has one key however a file spells it: blanks around
it are cut, `7.0` becomes `7`, and `TRUE` becomes `true`. Its key is the FNV-1a hash of the rest,
passed through SplitMix64's finaliser. An empty text is a missing value, and has the key 0.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Keys = NDArray[np.uint64]
Longs = NDArray[np.int64]

# These kernels allocate nothing, and counting references to their arrays would double their time.
kernel = numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
inlined = numba.njit(inline="always", error_model="numpy", _nrt=False)


class Texts(NamedTuple):
    """UTF-8 texts end to end: text i is `data[offsets[i]:offsets[i + 1]]`."""

    data: Bytes  # Always read-only, so that each kernel is compiled for one type.
    offsets: Longs

    @classmethod
    def of(cls, texts: Sequence[bytes]) -> "Texts":
        ends = accumulate(map(len, texts), initial=0)
        return cls(np.frombuffer(b"".join(texts), np.uint8), np.fromiter(ends, np.int64))

    @classmethod
    def from_arrow(cls, column: pa.Array) -> "Texts":
        if not len(column):
            return cls.of([])
        _, offsets, data = column.buffers()
        width = np.int64 if pa.types.is_large_string(column.type) else np.int32
        bounds = np.frombuffer(offsets, width, len(column) + 1, column.offset * width().itemsize)
        # Arrow lets a null keep bytes, which must not be taken for a value.
        if column.null_count and pc.sum(pc.binary_length(column)).as_py() != bounds[-1] - bounds[0]:
            return cls.from_arrow(column.fill_null(""))
        frozen = memoryview(data or b"").toreadonly()
        return cls(np.frombuffer(frozen, np.uint8), bounds.astype(np.int64))

    @classmethod
    def checked(cls, data: Bytes, offsets: Longs) -> "Texts":
        """Stored texts, which a kernel may trust only after this."""
        typed = (data.dtype, offsets.dtype, data.ndim, offsets.ndim) == (np.uint8, np.int64, 1, 1)
        if not (
            typed and len(offsets) and (np.diff(offsets, prepend=0, append=len(data)) >= 0).all()
        ):
            raise ValueError("a vocabulary's offsets do not fit its text")
        return cls(np.frombuffer(data.data.toreadonly(), np.uint8), offsets)

    def keys(self) -> Keys:
        keys = np.empty(len(self.offsets) - 1, np.uint64)
        _hash_texts(self.data, self.offsets, keys)
        return keys


def mixed(word: Any) -> Any:
    """SplitMix64's finaliser, for an array of uint64 or, in a kernel, one."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


_mix = inlined(mixed)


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
    if start < point < end - 1 and data[point] == 0x2E:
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
def _may_change(data: Bytes, start: int, end: int) -> bool:
    """A quick test that spares most texts `canonical`."""
    first, last = data[np.uint64(start)], data[np.uint64(end - 1)]
    before = data[np.uint64(max(end - 2, start))]
    edged = (first <= 0x20) | (last <= 0x20) | (first == 0xC2) | (last == 0xA0)
    zeros = (last == 0x30) & ((before == 0x30) | (before == 0x2E))
    return bool(edged | zeros | ((end - start <= 5) & (last | 0x20 == 0x65)))


@inlined
def _is_blank(byte: int) -> bool:
    return byte <= 0x20 and (byte == 0x20 or byte == 0x09 or byte == 0x0D or byte == 0x0A)


@kernel
def _hash_texts(data: Bytes, offsets: Longs, keys: Keys) -> None:
    for i in range(len(keys)):
        start, end, lower = offsets[i], offsets[i + 1], 0
        if start < end and _may_change(data, start, end):
            start, end, lower = canonical(data, start, end)
        word = np.uint64(0xCBF29CE484222325)
        for at in range(start, end):
            word = (word ^ np.uint64(data[np.uint64(at)] | lower)) * np.uint64(0x100000001B3)
        keys[i] = max(_mix(word), np.uint64(1)) if start < end else np.uint64(0)
