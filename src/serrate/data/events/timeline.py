"""Rows that each belong to an id and have a time, and the search for those before a moment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.features.vocabulary import RESERVED, Index, Ints, Tally
from serrate.data.values.columns import Column, Floats, Values, as_array, as_texts
from serrate.data.values.compiling import Kernel, kernel, prefetch_item
from serrate.data.values.keys import Keys, Longs, Texts

State = dict[str, NDArray[Any]]

_SEARCHED_TOGETHER = 64


def values_of_ids(column: Column) -> Values:
    """Ids are compared as categories are: 7, "7" and 7.0 are one, and "007" is another."""
    return Values.of(column, respelled=True)


def texts_of(column: pa.Array) -> Texts:
    """A view of large strings that have no nulls."""
    if not len(column):
        return Texts.of([])
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    return Texts(np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8), bounds)


def store_texts(name: str, column: pa.Array) -> State:
    """A null becomes an empty text. With none, the arrays share the column's memory."""
    data, offsets = texts_of(column.fill_null("") if column.null_count else column)
    if offsets[0] or offsets[-1] < len(data):
        data, offsets = data[offsets[0] : offsets[-1]], offsets - offsets[0]
    return {f"{name}.text": data, f"{name}.offsets": offsets}


def load_texts(name: str, state: State) -> pa.Array:
    data, offsets = Texts.checked(state[f"{name}.text"], state[f"{name}.offsets"])
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *map(pa.py_buffer, (offsets, data)))


@dataclass(frozen=True, eq=False)
class Ids:
    """Distinct ids, as each was first written. An id's position is its code."""

    texts: pa.Array
    type: str  # Of the column that they came from, as Arrow names it.

    def __len__(self) -> int:
        return len(self.texts)

    def keys(self) -> Keys:
        return values_of_ids(self.texts).keys

    def find(self, keys: Keys) -> Longs:
        """The code of each key, which is negative if there is no such id."""
        return self._index.find(keys, np.zeros(1, np.int64), np.array([len(keys)])) - RESERVED

    def including(self, other: Self) -> tuple[Self, Longs]:
        """These ids and then the other's new ones, with the code there of each of the other's."""
        codes = self.find(other.keys())
        new = np.flatnonzero(codes < 0)
        codes[new] = len(self) + np.arange(len(new))
        texts = pa.concat_arrays([self.texts, other.texts.take(new)])
        kind = _common_type({self.type, other.type}) if len(new) else self.type
        return replace(self, texts=texts, type=kind), codes

    @cached_property
    def _index(self) -> Index:
        return Index([values_of_ids(self.texts).cells.texts()])


def _common_type(types: set[str]) -> str:
    """Numbers stay numbers, though one file has them in 32 bits, or as floats for its gaps."""
    if len(types) == 1:
        return min(types)
    if types and all(name.startswith(("int", "uint", "double", "float")) for name in types):
        return "uint64" if "uint64" in types else "int64"
    return "string"


class Numbering:
    """Gives ids their codes, as they come."""

    def __init__(self) -> None:
        self._tally, self._texts, self._types = Tally(), list[pa.Array](), set[str]()

    def add(self, column: Column, values: Values) -> Ints:
        """The codes of a column's ids, and -1 for the missing ones."""
        known = self._tally.size
        codes = self._tally.add(*values, np.zeros(len(values.keys), np.bool_))
        if self._tally.size > known:
            firsts = np.flatnonzero(codes > np.maximum.accumulate(np.append(known, codes))[:-1])
            written = as_array(column).take(firsts)
            self._texts.append(as_texts(written).cast(pa.large_string()))
            self._types.add(str(written.type))
        return codes - 1

    def ids(self) -> Ids:
        texts = pa.concat_arrays([pa.array([], pa.large_string()), *self._texts])
        return Ids(texts, _common_type(self._types))


class Sorted(NamedTuple):
    """Each id's rows together, oldest first, and those of one time in the order that they came."""

    rows: Ints
    times: Floats
    offsets: Longs  # Those of code `i` are at `offsets[i]:offsets[i + 1]`.


@dataclass(frozen=True, eq=False)
class Timeline:
    """It is stored in the order that the rows came, so that a delta holds only the new ones."""

    ids: Ids
    codes: Ints
    times: Floats

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def sorted(self) -> Sorted:
        return Sorted(*_sort(self.codes, self.times, len(self.ids)))

    def before(self, keys: Keys, times: Floats) -> Ints:
        """For each key, the [start, end) in `sorted` of its rows from strictly before its time.

        A time of NaN is after them all.
        """
        spans = np.empty((len(keys), 2), np.int32)
        room = np.empty((_SEARCHED_TOGETHER, 3), np.int64)
        _search(self.sorted.offsets, self.sorted.times, self.ids.find(keys), times, spans, room)
        return spans

    def select(self, rows: NDArray[Any]) -> Self:
        """Some of the rows. Every id keeps its code."""
        return type(self)(self.ids, self.codes[rows], self.times[rows])

    def followed_by(self, other: Self) -> Self:
        ids, codes = self.ids.including(other.ids)
        joined = np.concatenate([self.codes, codes.astype(np.int32)[other.codes]])
        return type(self)(ids, joined, np.concatenate([self.times, other.times]))

    def state(self, name: str) -> State:
        rows: State = {f"{name}.codes": self.codes, f"{name}.times": self.times}
        return rows | store_texts(f"{name}.ids", self.ids.texts)

    @classmethod
    def from_state(cls, name: str, kind: str, state: State) -> Self:
        ids, times = Ids(load_texts(f"{name}.ids", state), kind), state[f"{name}.times"]
        return cls(ids, checked_codes(state[f"{name}.codes"], ids, times.shape), times)


def checked_codes(codes: Ints, ids: Ids, shape: Sequence[int]) -> Ints:
    """Stored codes, which a kernel may trust only after this."""
    if codes.shape != shape or codes.min(initial=0) < 0 or codes.max(initial=-1) >= len(ids):
        raise ValueError("the stored events or side tables do not fit their ids")
    return codes


@Kernel
def _sort(codes: Ints, times: Floats, ids: int) -> tuple[Ints, Floats, Longs]:
    """A counting sort by id, which leaves nothing more to do where a log is in order of time."""
    offsets = np.zeros(ids + 2, np.int64)
    for code in codes:
        offsets[code + 2] += 1
    for code in range(ids):
        offsets[code + 2] += offsets[code + 1]
    rows, moments = np.empty(len(codes), np.int32), np.empty(len(codes), np.float64)
    for row in range(len(codes)):
        at = offsets[codes[row] + 1]
        rows[at], moments[at], offsets[codes[row] + 1] = row, times[row], at + 1
    for code in range(ids):
        start, end = offsets[code], offsets[code + 1]
        for at in range(start + 1, end):
            if moments[at] < moments[at - 1]:
                order = np.argsort(moments[start:end], kind="mergesort")
                unsorted = rows[start:end].copy()
                for i in range(end - start):
                    rows[start + i] = unsorted[order[i]]
                    moments[start + i] = times[rows[start + i]]
                break
    return rows, moments, offsets[:-1]


@kernel
def _search(
    offsets: Longs, moments: Floats, codes: Longs, times: Floats, spans: Ints, open_: Longs
) -> None:
    """Many binary searches take each step together, so that their loads from memory overlap.

    One that is still `open_` is its row, the first event that may be too late, and how many may.
    """
    for first in range(0, len(codes), len(open_)):
        count = 0
        for row in range(first, min(first + len(open_), len(codes))):
            start, end = offsets[max(codes[row], 0)], offsets[max(codes[row] + 1, 0)]
            spans[row, 0], spans[row, 1] = start, start
            open_[count, 0], open_[count, 1], open_[count, 2] = row, start, end - start
            count += start < end
            prefetch_item(moments, (start + end) >> 1)
        while count:
            going, count = count, 0
            for at in range(going):
                row, low, size = open_[at, 0], open_[at, 1], open_[at, 2]
                half = size >> 1
                earlier = np.int64(not moments[np.uint64(low + half)] >= times[np.uint64(row)])
                low, size = low + earlier * (half + 1), half - earlier * (~size & 1)
                prefetch_item(moments, low + (size >> 1))
                spans[np.uint64(row), 1], slot = low, np.uint64(count)
                open_[slot, 0], open_[slot, 1], open_[slot, 2] = row, low, size
                count += size > 0


def _sort_in_numpy(codes: Ints, times: Floats, ids: int) -> tuple[Ints, Floats, Longs]:
    rows = np.lexsort((times, codes)).astype(np.int32)
    return rows, times[rows], np.append(0, np.bincount(codes, minlength=ids).cumsum())


_sort.or_plainly(
    lambda codes, times, ids: np.inf if np.isnan(times).any() else len(codes) / 5, _sort_in_numpy
)
_search.or_plainly(lambda offsets, moments, codes, *_: 100 * len(codes))
