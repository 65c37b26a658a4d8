"""A kernel for numbers in the plainest spelling, which are nearly all of a large log's.

It reads only what it is sure of, where the text lies, and leaves the rest to `cells.number_of`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.values.compiling import kernel, prefetch_item
from serrate.data.values.keys import AHEAD, Bytes, Cells, Offsets, word_at

_POWERS = 10.0 ** np.arange(23)  # Those that a float64 holds exactly.


def read_plain_numbers(cells: Cells, mark: str | None) -> NDArray[np.float64]:
    """Texts such as `-12.5e+3`, with this decimal mark, as numbers. Empty ones give NaN, and all
    others infinity."""
    numbers = np.empty(len(cells.starts))
    _read_numbers(*cells, ord(mark) if mark else -1, numbers)
    return numbers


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
        prefetch_item(data, starts[np.uint64(min(i + AHEAD, len(out) - 1))])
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


_read_numbers.or_plainly(lambda *given: 10 * len(given[-1]), lambda *given: given[-1].fill(np.inf))
