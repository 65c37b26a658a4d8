"""A table of users or of items, whose rows may each hold from a moment on."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.events.spill import gathered, load_column, matrix_of, rows_at_once, store_column
from serrate.data.events.timeline import State, Timeline, texts_of
from serrate.data.features.vocabulary import Ints
from serrate.data.values.columns import Column, Floats, Singles
from serrate.data.values.keys import Cells, Keys

ALWAYS = -np.inf  # The time of a row in a table that has no times.
COLUMNS = "columns/"  # What the names of stored columns start with. They are mapped, not read.

_KEPT_ROWS = 1 << 15


@dataclass(frozen=True, eq=False)
class SideTable:
    """Its columns are texts, lists of texts, numbers, moments or vectors: read, but not encoded."""

    timeline: Timeline
    columns: dict[str, pa.Array]  # Under the names that their features have.
    written: dict[str, str]  # The name of each in the table's own file.

    def find(self, keys: Keys, times: Floats) -> Ints:
        """The row that held for each key at its time, or with no time the last; -1 if none."""
        if self._searched:
            starts, ends = self.timeline.before(keys, np.nextafter(times, np.inf)).T
            places = np.where(starts < ends, ends - 1, -1)
        else:
            places = self.timeline.ids.find(keys)
        return np.where(
            places < 0, np.int32(-1), self.timeline.sorted.rows.take(places, mode="clip")
        )

    def take(self, name: str, rows: Ints, staged: bool) -> Column:
        """A column's cells, which are null for row -1.

        On the way to the cache, a text is left where it lies, and a vector is its row's number.
        """
        column = self.columns[name]
        if staged and pa.types.is_large_string(column.type) and not column.null_count:
            data, offsets = texts_of(column)
            return Cells(data, offsets.take(rows, mode="clip"), offsets.take(rows + 1))
        places = pa.array(rows, mask=rows < 0)
        numbered = staged and pa.types.is_fixed_size_list(column.type)
        return places if numbered else column.take(places)

    @cached_property
    def record(self) -> Callable[[int], dict[str, Any]]:
        """A row as Python's values. The rows in most demand are kept so."""
        columns = self.columns
        kept = lru_cache(min(rows_at_once(columns.values()), _KEPT_ROWS))

        def cell(column: pa.Array, row: int) -> Any:
            vectors = pa.types.is_fixed_size_list(column.type)
            return None if row < 0 else matrix_of(column)[row] if vectors else column[row].as_py()

        return kept(lambda row: {name: cell(column, row) for name, column in columns.items()})

    @cached_property
    def _searched(self) -> bool:
        """Whether a key's row must be searched for, as it is not simply the only one."""
        timeline = self.timeline
        return len(timeline) != len(timeline.ids) or bool((timeline.times > ALWAYS).any())

    def updated(self, newer: Self) -> Self:
        """With further rows, which replace their keys' rows from the first of their times on."""
        theirs = newer.timeline
        everything = np.full(len(self.timeline.ids), np.inf)
        starts, ends = theirs.before(self.timeline.ids.keys(), everything).T
        since = np.where(starts < ends, np.append(theirs.sorted.times, 0)[starts], np.inf)
        kept = self.timeline.times < since[self.timeline.codes]
        ours, added = list(self.columns.values()), [newer.columns[name] for name in self.columns]
        step = rows_at_once(ours)
        runs = (slice(at, at + step) for at in range(0, len(kept), step))
        former = ([column[run].filter(kept[run]) for column in ours] for run in runs)
        later = ([column[at : at + step] for column in added] for at in range(0, len(theirs), step))
        columns = dict(zip(self.columns, gathered(chain(former, later)), strict=True))
        return type(self)(self.timeline.select(kept).followed_by(theirs), columns, self.written)

    def keeping(self, used: Collection[str]) -> Self:
        columns = {name: column for name, column in self.columns.items() if name in used}
        return type(self)(self.timeline, columns, {name: self.written[name] for name in columns})

    def state(self, name: str) -> tuple[dict[str, Any], State]:
        columns, state = [], self.timeline.state(name)
        for at, (joined, column) in enumerate(self.columns.items()):
            form, own = store_column(f"{COLUMNS}{name}.{at}", column)
            columns.append({"name": joined, "written": self.written[joined], "form": form})
            state |= own
        return {"key_type": self.timeline.ids.type, "columns": columns}, state

    @classmethod
    def from_state(cls, name: str, record: dict[str, Any], state: State) -> Self:
        timeline, listed = Timeline.from_state(name, record["key_type"], state), record["columns"]
        columns = {
            c["name"]: load_column(f"{COLUMNS}{name}.{at}", c["form"], state)
            for at, c in enumerate(listed)
        }
        if any(len(column) != len(timeline) for column in columns.values()):
            raise ValueError(f"the columns of {name} differ in length")
        return cls(timeline, columns, {c["name"]: c["written"] for c in listed})


def moments_column(seconds: Floats) -> pa.Array:
    microseconds = np.round(np.nan_to_num(seconds) * 1e6).astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us"), mask=np.isnan(seconds))


def vectors_at(column: pa.Array, rows: NDArray[np.integer]) -> Singles:
    """[B, width], with NaN for a negative row."""
    vectors: Singles = matrix_of(column).take(rows, axis=0, mode="clip")
    vectors[rows < 0] = np.nan
    return vectors
