"""A table of users or of items, whose rows may each hold from a moment on."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serrate.data.events.timeline import State, Timeline, load_texts, store_texts, values_of_ids
from serrate.data.features.vocabulary import Ints
from serrate.data.values.columns import Column, Floats, Singles, Values
from serrate.data.values.keys import Bytes, Cells, Keys, Longs

ALWAYS = -np.inf  # The time of a row in a table that has no times.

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

        On the way to the cache, a category comes with its key, and a vector as its row's number.
        """
        column = self.columns[name]
        if staged and pa.types.is_large_string(column.type):
            data, cells = self._hashed(name)
            starts, ends, keys = cells.take(rows, axis=0).T.copy()
            return Values(Cells(data, starts, ends), keys.view(np.uint64))
        places = pa.array(rows, mask=rows < 0)
        return places if staged else column.take(places)

    @cached_property
    def _hashed(self) -> Callable[[str], tuple[Bytes, Longs]]:
        """A column's bytes, with the start, end and key of each text and then of an empty one."""
        columns = self.columns

        def hashed(name: str) -> tuple[Bytes, Longs]:
            cells, keys = values_of_ids(columns[name])
            rows = np.stack([cells.starts, cells.ends, keys.view(np.int64)], axis=1)
            return cells.data, np.append(rows, [[0, 0, 0]], axis=0)

        return cache(hashed)

    @cached_property
    def record(self) -> Callable[[int], dict[str, Any]]:
        """A row as Python's values. The rows in most demand are kept so."""
        columns = self.columns

        def cell(column: pa.Array, row: int) -> Any:
            vectors = pa.types.is_fixed_size_list(column.type)
            return None if row < 0 else _matrix(column)[row] if vectors else column[row].as_py()

        return lru_cache(_KEPT_ROWS)(lambda row: {n: cell(c, row) for n, c in columns.items()})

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
        columns = {
            name: pa.concat_arrays([column.filter(kept), newer.columns[name]])
            for name, column in self.columns.items()
        }
        return type(self)(self.timeline.select(kept).followed_by(theirs), columns, self.written)

    def keeping(self, used: Collection[str]) -> Self:
        columns = {name: column for name, column in self.columns.items() if name in used}
        return type(self)(self.timeline, columns, {name: self.written[name] for name in columns})

    def state(self, name: str) -> tuple[dict[str, Any], State]:
        columns, state = [], self.timeline.state(name)
        for at, (joined, column) in enumerate(self.columns.items()):
            form, own = _store(f"{name}.{at}", column)
            columns.append({"name": joined, "written": self.written[joined], "form": form})
            state |= own
        return {"key_type": self.timeline.ids.type, "columns": columns}, state

    @classmethod
    def from_state(cls, name: str, record: dict[str, Any], state: State) -> Self:
        timeline, listed = Timeline.from_state(name, record["key_type"], state), record["columns"]
        columns = {
            c["name"]: _load(f"{name}.{at}", c["form"], state) for at, c in enumerate(listed)
        }
        if any(len(column) != len(timeline) for column in columns.values()):
            raise ValueError(f"the columns of {name} differ in length")
        return cls(timeline, columns, {c["name"]: c["written"] for c in listed})


def moments_column(seconds: Floats) -> pa.Array:
    microseconds = np.round(np.nan_to_num(seconds) * 1e6).astype(np.int64)
    return pa.array(microseconds, pa.timestamp("us"), mask=np.isnan(seconds))


def vectors_column(vectors: NDArray[Any]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def vectors_at(column: pa.Array, rows: NDArray[np.integer]) -> Singles:
    """[B, width], with NaN for a negative row."""
    vectors: Singles = _matrix(column).take(rows, axis=0, mode="clip")
    vectors[rows < 0] = np.nan
    return vectors


def _matrix(column: pa.Array) -> Any:
    return column.values.to_numpy().reshape(-1, column.type.list_size)


def _store(name: str, column: pa.Array) -> tuple[str, State]:
    if pa.types.is_large_list(column.type):
        ends = np.cumsum(pc.list_value_length(column).to_numpy())
        return "lists", {name: np.append(0, ends), **store_texts(name, column.flatten())}
    if pa.types.is_fixed_size_list(column.type):
        return "vectors", {name: _matrix(column)}
    if pa.types.is_timestamp(column.type):
        return "moments", {name: column.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6}
    if pa.types.is_floating(column.type):
        return "numbers", {name: column.to_numpy()}
    return "texts", store_texts(name, column)


def _load(name: str, form: str, state: State) -> pa.Array:
    if form == "texts":
        return load_texts(name, state)
    if form == "lists":
        return pa.LargeListArray.from_arrays(state[name], load_texts(name, state))
    forms = {"vectors": vectors_column, "moments": moments_column, "numbers": pa.array}
    return forms[form](state[name])
