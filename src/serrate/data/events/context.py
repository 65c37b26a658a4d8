"""The side tables and histories of a model, and their join to rows that hold only ids."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from serrate.data.events.histories import NUMBERS, Histories
from serrate.data.events.tables import SideTable, vectors_at
from serrate.data.events.timeline import State, values_of_ids
from serrate.data.features.feature import Record, Tensors
from serrate.data.features.vocabulary import Ints
from serrate.data.values.cells import moment_of, number_of, respell, text_of
from serrate.data.values.chunks import Chunk, RecordError, find_column
from serrate.data.values.columns import Floats, as_moments, as_numbers
from serrate.data.values.keys import Keys, Texts
from serrate.errors import SerrateError

SIDES = {"users": "user", "items": "item"}  # Each side table, and what its key is.
_NOT_GIVEN = "a history is cut from the stored events. Leave it out, and give others with --history"


@dataclass(frozen=True)
class Clock:
    """The column that orders events: timestamps, read as seconds, or else any numbers."""

    column: str
    dated: bool
    format: str | None = None

    def read(self, chunk: Chunk) -> Floats:
        if not self.dated:
            return chunk.read(self.column, partial(as_numbers, notation=chunk.notation))
        form = chunk.notation.date_format or self.format
        settle = partial(chunk.date_form, self.column)
        return chunk.read(self.column, partial(as_moments, date_format=form, settle=settle))

    def read_value(self, value: Any) -> float:
        return moment_of(value, self.format) if self.dated else number_of(value)


@dataclass(frozen=True, eq=False)
class Context:
    """It gives a row further columns. One that the row holds already is left as it is."""

    keys: dict[str, str]  # The columns of the "user" and the "item", where they were named.
    clock: Clock | None = None
    tables: dict[str, SideTable] = field(default_factory=dict)
    histories: Histories | None = None
    name: str = "history"  # Of the list of earlier items. The other columns' names start with it.
    label: str | None = None  # The one that the histories keep, if any.
    staged: Collection[str] = ()  # The columns to give in the forms that suit the cache.
    optional: dict[str, list[str]] = field(default_factory=dict)  # What further rows may lack.
    weights: dict[str, float] | None = (
        None  # The number that each of the label's values stands for.
    )

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """Those of all the side tables."""
        return {name: c for table in self.tables.values() for name, c in table.columns.items()}

    @cached_property
    def spans(self) -> list[str]:
        """The columns that hold a span of the histories."""
        names = [self.name, f"{self.name}.positives"][: 1 + bool(self.label)]
        return [] if self.histories is None else names

    @cached_property
    def derived(self) -> list[str]:
        """All the columns that come from the histories."""
        numbers = NUMBERS[: None if self.label else -1] if self.spans else ()
        return [*self.spans, *(f"{self.name}.{number}" for number in numbers)]

    @cached_property
    def supplied(self) -> list[str]:
        """The columns that a row may lack. With no time, it gets the latest that is known."""
        return [*self.columns, *self.derived, *([self.clock.column] if self.clock else [])]

    @cached_property
    def needed(self) -> list[str]:
        """The columns that the others are found by."""
        used = {SIDES[side] for side in self.tables}
        return [name for key, name in self.keys.items() if key in used or self.spans]

    def inputs(self, read: Mapping[str, str]) -> dict[str, str]:
        """The role of each column that a caller may give, where the features have `read` these."""
        clock = self.clock
        time = {clock.column: "timestamp" if clock.dated else "numeric"} if clock else {}
        others = {name: role for name, role in read.items() if name not in self.derived}
        return dict.fromkeys(self.needed, "categorical") | time | others

    def lacking(self, columns: Sequence[str], source: str) -> list[str]:
        """Those of the `supplied` columns that are to be added to these."""
        known = [*self.needed, *self.supplied]
        added = [name for name in self.supplied if not find_column(name, columns, known)]
        for name in set(self.spans) - set(added):
            raise SerrateError(f"{source} has a column {name!r}, but {_NOT_GIVEN}.")
        return added

    def updated(self, rows: Mapping[str, SideTable]) -> Self:
        """With further rows for some of its tables."""
        tables = {side: self.tables[side].updated(table) for side, table in rows.items()}
        return replace(self, tables=self.tables | tables)

    def expand(self, arrays: Tensors) -> Tensors:
        """Parsed arrays, with a side table's vectors wherever the cache has only their rows."""
        return {
            name: vectors_at(self.columns[name], array[:, 0])
            if name in self.columns and array.dtype == np.int32
            else array
            for name, array in arrays.items()
        }

    def join(self, chunk: Chunk, names: Collection[str], unmatched: Counter[str]) -> Chunk:
        """Add the named columns, and count the rows that a table or the histories do not know."""
        ids = {name: chunk.read(name, values_of_ids) for name in self.needed}
        keys = {name: values.keys for name, values in ids.items()}
        timed = self.clock and self.clock.column in chunk.columns
        times = self.clock.read(chunk) if self.clock and timed else np.full(len(chunk), np.nan)
        found = {self.clock.column: pa.nulls(len(chunk))} if self.clock else {}
        for side, table in self.tables.items():
            if wanted := [name for name in table.columns if name in names]:
                rows = table.find(keys[self.key_of(side)], times)
                found |= {name: table.take(name, rows, name in self.staged) for name in wanted}
                unmatched[side] += int(np.count_nonzero(rows < 0))
        if any(name in names for name in self.derived):
            spans, numbers = self._recall(keys, times)
            found |= dict.fromkeys(self.spans, pa.FixedSizeListArray.from_arrays(spans.ravel(), 2))
            found |= {name: pa.array(column) for name, column in numbers.items()}
            unmatched["history"] += int(np.count_nonzero(spans[:, 0] == spans[:, 1]))
        chunk.columns |= {name: column for name, column in found.items() if name in names}
        chunk.columns |= {name: values for name, values in ids.items() if name in self.staged}
        return chunk

    def fill(self, records: Sequence[Any]) -> Sequence[Any]:
        """As `join`, for a request's records. Arrow would cost more than scoring one does."""
        if not all(isinstance(record, Mapping) for record in records):
            return records  # The parser says what is wrong.
        known, filled = (*self.needed, *self.supplied), list[dict[str, Any]]()
        for row, record in enumerate(records):
            filled.append(own := dict(record))
            own |= {name: record[given] for name, given in _respelled(tuple(record), known)}
            for name in own.keys() & self.spans:
                raise RecordError(row, name, _NOT_GIVEN)
            if self.clock:
                own.setdefault(self.clock.column, None)
        keys = {n: Texts.of(_read(filled, n, _bytes_of_id)).cells().keys() for n in self.needed}
        times = np.full(len(filled), np.nan)
        if self.clock:
            times[:] = _read(filled, self.clock.column, self.clock.read_value)
        for side, table in self.tables.items():
            rows = map(table.record, table.find(keys[self.key_of(side)], times).tolist())
            filled = list(map(dict.__or__, rows, filled))
        if self.spans:
            spans, numbers = self._recall(keys, times)
            columns = [spans.tolist()] * len(self.spans) + [c.tolist() for c in numbers.values()]
            recalled = (
                dict(zip(self.derived, cells, strict=True)) for cells in zip(*columns, strict=True)
            )
            filled = list(map(dict.__or__, recalled, filled))
        return filled

    def key_of(self, side: str) -> str:
        return self.keys[SIDES[side]]

    def state(self) -> tuple[dict[str, Any], State]:
        record: dict[str, Any] = {"keys": self.keys, "clock": self.clock and asdict(self.clock)}
        record |= {"name": self.name, "label": self.label, "optional": self.optional}
        record |= {"weights": self.weights} if self.weights else {}
        state: State = {}
        parts: dict[str, SideTable | Histories | None] = {**self.tables, "events": self.histories}
        for name, part in parts.items():
            if part is not None:
                record[name], own = part.state(f"context/{name}")
                state |= own
        return record, state

    @classmethod
    def from_state(cls, record: Record, state: State) -> Self:
        tables = {
            side: SideTable.from_state(f"context/{side}", record[side], state)
            for side in SIDES
            if side in record
        }
        events = record.get("events")
        histories = Histories.from_state("context/events", events, state) if events else None
        clock = record["clock"] and Clock(**record["clock"])
        named = {key: record[key] for key in ("name", "label", "optional")}
        return cls(record["keys"], clock, tables, histories, **named, weights=record.get("weights"))

    def _recall(self, keys: dict[str, Keys], times: Floats) -> tuple[Ints, dict[str, Floats]]:
        assert self.histories is not None
        users, items = keys[self.keys["user"]], keys[self.keys["item"]]
        spans, numbers = self.histories.recall(users, items, times)
        return spans, dict(zip(self.derived[len(self.spans) :], numbers, strict=False))


@lru_cache(maxsize=64)
def _respelled(fields: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """The names that a record holds in another spelling, with that spelling."""
    found = {name: find_column(name, fields, names) for name in names if name not in fields}
    return [(name, fields[at[0]]) for name, at in found.items() if len(at) == 1]


def _bytes_of_id(value: Any) -> bytes:
    return respell(text_of(value)).encode()


def _read(records: Sequence[Record], name: str, convert: Any) -> list[Any]:
    values: list[Any] = []
    try:
        for record in records:
            values.append(convert(record[name]))
    except KeyError:
        raise RecordError(len(values), name, "the field is absent. Give an id, or null") from None
    except ValueError as error:
        raise RecordError(len(values), name, str(error)) from None
    return values
