"""Counting a table's values, choosing the ones that get a row, and finding those rows again.

Values are told apart by their 64-bit keys alone, so that a search reads one cache line. Among a
hundred million values, the chance that any two share a key is 1 in 3,700.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from serrate.data.features.plan import Settings
from serrate.data.values.compiling import kernel, prefetch_item
from serrate.data.values.keys import AHEAD, Bytes, Cells, Keys, Longs, Offsets, Texts, canonical
from serrate.errors import SerrateError

UNKNOWN, MISSING, RESERVED = 0, 1, 2  # Every table's first two rows, and their number.
VOCABULARY_KEYS = frozenset({"min_count", "max_values", "hash", "dynamic", "eviction"})

Ints = NDArray[np.int32]

_RAW_IDS = 1 << 62
_ONE_SIGHTING = 1 << 32
_SMALL_SLOTS = 1 << 16


@dataclass
class Vocabulary:
    """How a table gives rows to texts: those seen often enough, or all by a hash.

    With `dynamic`, the hash gives raw ids, and the model's table maps them to so many rows.
    """

    table: str
    min_count: int = 1
    max_values: int | None = None
    hash: int | None = None
    dynamic: int | None = None
    eviction: Literal["lru", "lfu"] = "lru"

    @property
    def coded(self) -> bool:
        """Whether the cache holds a code for each value, and a map from codes to ids."""
        return bool(self.dynamic or not self.hash)


def plan_vocabulary(table: str, given: Sequence[Settings], data: Settings) -> Vocabulary:
    """From the settings of the columns that share the table, and the `[data]` section."""
    values: dict[str, Any] = {}
    for settings in given:
        for key in filter(VOCABULARY_KEYS.__contains__, settings):
            if values.setdefault(key, settings[key]) != settings[key]:
                raise SerrateError(f"The columns of table {table!r} differ in {key}. Set it once.")
    if "hash" in values and len(values) > 1:
        other = min(set(values) - {"hash"})
        raise SerrateError(f"Table {table!r} is hashed, so it has no {other}. Drop one.")
    if ("max_values" if "dynamic" in values else "eviction") in values:
        raise SerrateError(
            f"Table {table!r} takes either max_values, or dynamic and eviction. Drop one."
        )
    usual = {key: data[key] for key in ("min_count", "max_values")}
    usual |= {"hash": _RAW_IDS} if "dynamic" in values else {}
    return Vocabulary(table, **usual | values)


class Tally:
    """Numbers each distinct value as it is first met, from 1, and counts its sightings.

    Code 0 is the missing value. A slot is two words: the key, and `count << 32 | code`.
    """

    def __init__(self, known: Texts | None = None) -> None:
        self._slots: Keys = np.zeros((1 << 8, 2), np.uint64)
        self._data: Bytes = np.empty(0, np.uint8)
        self._offsets: Longs = np.zeros(1 << 5, np.int64)
        self.size = 0
        if known:
            cells = known.cells()
            self.add(cells, cells.keys(), np.zeros(len(cells.starts), np.bool_))
        self._chosen = np.arange(self.size)  # The values that have rows, as their codes less 1.

    def add(self, cells: Cells, keys: Keys, counted: NDArray[np.bool_]) -> Ints:
        """The code of each text. Only those marked as `counted` add to their value's count."""
        codes, done = np.empty(len(keys), np.int32), 0
        while True:
            store = (self._slots, self._data, self._offsets, self.size)
            self.size, done = _count(*store, *cells, keys, counted, codes, done)
            if done == len(keys):
                return codes
            self._grow(int(cells.ends[done] - cells.starts[done]))

    def add_sightings(self, counts: Longs) -> None:
        """So many more for each code."""
        earlier, codes = np.divmod(self._slots[:, 1], np.uint64(_ONE_SIGHTING))
        total = (earlier + counts[codes].astype(np.uint64) * (codes > 0)).clip(max=1 << 31)
        self._slots[:, 1] = total * np.uint64(_ONE_SIGHTING) + codes

    def texts(self, codes: Longs) -> Texts:
        data = self._data.view()
        data.flags.writeable = False
        return Cells(data, self._offsets[codes - 1], self._offsets[codes]).texts()

    def totals(self) -> tuple[int, int]:
        """How many distinct values were counted, and how many sightings."""
        counts = self._slots[:, 1] >> np.uint64(32)
        return int(np.count_nonzero(counts)), int(counts.sum())

    def _counts(self) -> tuple[Keys, Longs]:
        """The key and count of each value, in the order of their codes."""
        keys, counts = np.empty(self.size, np.uint64), np.empty(self.size, np.int64)
        _list_slots(self._slots, keys, counts)
        return keys, counts

    def hashed(self, size: int) -> Longs:
        """The row of every code in a hashed table."""
        return hashed_rows(np.append(np.uint64(0), self._counts()[0]), size)

    def select(self, min_count: int, max_values: int | None) -> tuple[Texts, Ints]:
        """The values that earn a row, in row order, and the row of every code.

        Known values keep their rows, as do those of an earlier call. New ones follow, the commonest
        first, and equals by key, so that the order of the data does not matter.
        """
        keys, counts = self._counts()
        counts[self._chosen] = 0
        new = np.flatnonzero(counts >= min_count)
        new = new[np.argsort(keys[new])]
        new = new[np.argsort(-counts[new], kind="stable")]
        room = None if max_values is None else max(max_values - len(self._chosen), 0)
        self._chosen = chosen = np.concatenate([self._chosen, new[:room]])
        rows = np.full(self.size + 1, UNKNOWN, np.int32)
        rows[0] = MISSING
        rows[chosen + 1] = RESERVED + np.arange(len(chosen))
        return self.texts(chosen + 1), rows

    def recall(self, earlier: Keys) -> Keys:
        """Add the sightings that `unplaced` gave for earlier data. Gives those of other values."""
        keys = self._counts()[0]
        _, own, theirs = np.intersect1d(keys, earlier[:, 0], True, return_indices=True)
        counts = np.zeros(1 + self.size, np.int64)
        counts[1 + own] = earlier[theirs, 1]
        self.add_sightings(counts)
        return np.delete(earlier, theirs, axis=0)

    def unplaced(self) -> Keys:
        """[key, count] for each value that was counted and has no row, the latest first."""
        keys, counts = self._counts()
        counts[self._chosen] = 0
        return np.stack([keys, counts.view(np.uint64)], axis=1)[counts > 0][::-1]

    def _grow(self, text: int) -> None:
        """Make room for one more value, of so many bytes. The offsets limit the slots' load."""
        used = int(self._offsets[self.size])
        if used + text > len(self._data):
            old, self._data = self._data, np.empty(2 * (used + text) + 256, np.uint8)
            self._data[:used] = old[:used]
        if self.size + 1 == len(self._offsets):
            # A search that passes another key costs a wrong branch, so small tables stay sparse.
            count = len(self._slots) * (4 if len(self._slots) < _SMALL_SLOTS else 2)
            slots = np.zeros((count, 2), np.uint64)
            _move_slots(self._slots, slots)
            offsets = np.empty(count // 4 if count <= _SMALL_SLOTS else count * 3 // 4, np.int64)
            offsets[: self.size + 1] = self._offsets
            self._slots, self._offsets = slots, offsets


class Index:
    """The rows of many tables' values, in one array, so that one call serves a whole record.

    A table is its vocabulary or, if it is hashed, its number of rows past the reserved ones.
    """

    def __init__(self, tables: Sequence[Texts | int]) -> None:
        sizes = [0 if isinstance(t, int) else _capacity(len(t.offsets) - 1) for t in tables]
        self._slots: Keys = np.zeros((sum(sizes), 2), np.uint64)
        self._layout = np.zeros((len(tables), 3), np.int64)  # first slot, slots, hashed rows
        start = 0
        for layout, table, size in zip(self._layout, tables, sizes, strict=True):
            layout[:] = start, size, table if isinstance(table, int) else 0
            if not isinstance(table, int):
                keys = table.cells().keys()
                rows = np.arange(RESERVED, RESERVED + len(keys), dtype=np.uint64)
                _move_slots(np.stack([keys, rows], 1), self._slots[start : start + size])
            start += size

    def move_to(self, memory: Callable[[Keys], Keys]) -> None:
        self._slots = memory(self._slots)

    def find(self, keys: Keys, tables: Longs, counts: Longs) -> Longs:
        """The rows of `keys`, which come in runs: `counts[i]` of them for `tables[i]`."""
        rows = np.empty(len(keys), np.int64)
        _find(self._slots, self._layout, keys, tables, counts, rows)
        return rows


def hashed_rows(keys: Keys, size: int) -> Longs:
    return np.where(keys == 0, MISSING, RESERVED + (keys % np.uint64(size)).view(np.int64))


def _capacity(values: int) -> int:
    return 1 << (values * 3 // 2 + 1).bit_length()


@kernel
def _count(
    slots: Keys,
    stored: Bytes,
    bounds: Longs,
    size: int,
    data: Bytes,
    starts: Offsets,
    ends: Offsets,
    gap: int,
    keys: Keys,
    counted: NDArray[np.bool_],
    codes: Ints,
    first: int,
) -> tuple[int, int]:
    """Count from `first` until a new value finds no room. Gives the size, and where it stopped."""
    mask, last = np.uint64(len(slots) - 1), len(keys) - 1
    for row in range(first, len(keys)):
        prefetch_item(slots, 2 * np.int64(keys[np.uint64(min(row + AHEAD, last))] & mask))
        i = np.uint64(row)
        key, slot = keys[i], keys[i] & mask
        if key == 0:
            codes[i] = 0
            continue
        while slots[slot, 0] != key and slots[slot, 0] != 0:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot, 0] == 0:
            start, end, lower = canonical(data, np.int64(starts[i]), ends[i] - gap)
            place = bounds[size] - start
            if size + 1 == len(bounds) or place + end > len(stored):
                return size, row
            for at in range(start, end):
                stored[np.uint64(place + at)] = data[np.uint64(at)] | lower
            size += 1
            bounds[size], slots[slot, 0], slots[slot, 1] = place + end, key, size
        word = slots[slot, 1]
        codes[i] = word & np.uint64(_ONE_SIGHTING - 1)
        if word >> np.uint64(63) == 0:  # A count stops at 2^31.
            slots[slot, 1] = word + np.uint64(counted[i] * _ONE_SIGHTING)
    return size, len(keys)


@kernel
def _list_slots(slots: Keys, keys: Keys, counts: Longs) -> None:
    for slot in range(len(slots)):
        if slots[slot, 0] != 0:
            count, code = divmod(slots[slot, 1], np.uint64(_ONE_SIGHTING))
            keys[np.int64(code) - 1], counts[np.int64(code) - 1] = slots[slot, 0], count


@kernel
def _move_slots(source: Keys, slots: Keys) -> None:
    mask = np.uint64(len(slots) - 1)
    for i in range(len(source)):
        key, slot = source[i, 0], source[i, 0] & mask
        if key != 0:
            while slots[slot, 0] != 0:
                slot = (slot + np.uint64(1)) & mask
            slots[slot, 0], slots[slot, 1] = key, source[i, 1]


@kernel
def _find(slots: Keys, layout: Longs, keys: Keys, tables: Longs, counts: Longs, out: Longs) -> None:
    first = 0
    for run in range(len(tables)):
        table = tables[run]
        start, mask = np.uint64(layout[table, 0]), np.uint64(layout[table, 1] - 1)
        for i in range(first, first + counts[run]):
            prefetch_item(slots, 2 * np.int64(start + (keys[min(i + AHEAD, len(keys) - 1)] & mask)))
            key, slot = keys[i], keys[i] & mask
            if key == 0:
                out[i] = MISSING
            elif layout[table, 2]:
                out[i] = np.uint64(RESERVED) + key % np.uint64(layout[table, 2])
            else:
                while slots[start + slot, 0] != key and slots[start + slot, 0] != 0:
                    slot = (slot + np.uint64(1)) & mask
                out[i] = slots[start + slot, 1]  # An empty slot holds UNKNOWN.
        first += counts[run]


def _move_in_numpy(source: Keys, slots: Keys) -> None:
    """All the keys try their slots at once. Those that find them taken try the next ones."""
    waiting, mask = source[source[:, 0] != 0], np.uint64(len(slots) - 1)
    places = waiting[:, 0] & mask
    while len(waiting):
        free = np.flatnonzero(slots[places, 0] == 0)
        slots[places[free]] = waiting[free]
        left = slots[places, 0] != waiting[:, 0]
        waiting, places = waiting[left], (places[left] + np.uint64(1)) & mask


_move_slots.or_plainly(lambda source, slots: len(source) / 5, _move_in_numpy)
_find.or_plainly(lambda slots, layout, keys, *_: 5 * len(keys))
