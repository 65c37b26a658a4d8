"""The side tables and histories of a model, and their join to rows that hold only ids."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from serrate.data.events.histories import NUMBERS, Histories
from serrate.data.events.tables import SideTable
from serrate.data.events.timeline import State, values_of_ids
from serrate.data.features.feature import Record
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
        joined = [name for table in self.tables.values() for name in table.columns]
        return [*joined, *self.derived, *([self.clock.column] if self.clock else [])]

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

    def keeping(self, used: Collection[str]) -> Self:
        """Without the side tables' other columns."""
        return replace(self, tables={side: t.keeping(used) for side, t in self.tables.items()})

    def join(self, chunk: Chunk, names: Collection[str], unmatched: Counter[str]) -> Chunk:
        """Add the named columns, and count for each table the rows that it has nothing for."""
        keys = {name: chunk.read(name, values_of_ids).keys for name in self.needed}
        timed = self.clock and self.clock.column in chunk.columns
        times = self.clock.read(chunk) if self.clock and timed else np.full(len(chunk), np.nan)
        chunk.columns |= self._find(keys, times, names, unmatched)
        return chunk

    def fill(self, records: Sequence[Any]) -> Sequence[Any]:
        """As `join`, for a request's records."""
        if not all(isinstance(record, Mapping) for record in records):
            return records  # The parser says what is wrong.
        known = (*self.needed, *self.supplied)
        records = [
            {**record, **{name: record[given] for name, given in _respelled(tuple(record), known)}}
            for record in records
        ]
        for row, name in ((r, n) for n in self.spans for r, x in enumerate(records) if n in x):
            raise RecordError(row, name, _NOT_GIVEN)
        keys = {
            name: Texts.of(_read(records, name, _bytes_of_id)).cells().keys()
            for name in self.needed
        }
        times = np.full(len(records), np.nan)
        if self.clock:
            records = [{self.clock.column: None, **record} for record in records]
            times[:] = _read(records, self.clock.column, self.clock.read_value)
        found = self._find(keys, times, self.supplied, Counter())
        rows = zip(*(column.to_pylist() for column in found.values()), records, strict=True)
        return [dict(zip(found, row, strict=True), **record) for *row, record in rows]

    def state(self) -> tuple[dict[str, Any], State]:
        record: dict[str, Any] = {"keys": self.keys, "clock": self.clock and asdict(self.clock)}
        record |= {"name": self.name, "label": self.label}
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
        return cls(record["keys"], clock, tables, histories, record["name"], record["label"])

    def _find(
        self, keys: dict[str, Keys], times: Floats, names: Collection[str], unmatched: Counter[str]
    ) -> dict[str, pa.Array]:
        found = {self.clock.column: pa.nulls(len(times))} if self.clock else {}
        for side, table in self.tables.items():
            if wanted := [name for name in table.columns if name in names]:
                moments = np.where(np.isnan(times), np.inf, times)
                rows = table.find(keys[self.keys[SIDES[side]]], moments)
                found |= {name: table.columns[name].take(rows) for name in wanted}
                unmatched[side] += rows.null_count
        if self.histories is not None and any(name in names for name in self.derived):
            users, items = keys[self.keys["user"]], keys[self.keys["item"]]
            spans, numbers = self.histories.recall(users, items, times)
            found |= dict.fromkeys(self.spans, pa.FixedSizeListArray.from_arrays(spans.ravel(), 2))
            found |= zip(self.derived[len(self.spans) :], map(pa.array, numbers), strict=False)
            unmatched["history"] += np.count_nonzero(numbers[0] == 0)
        return {name: column for name, column in found.items() if name in names}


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
