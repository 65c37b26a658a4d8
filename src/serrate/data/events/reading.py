"""Side tables and events from files, and sources that have a context's columns joined on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.encoder import Encoder
from serrate.data.events.context import SIDES, Clock, Context
from serrate.data.events.histories import Histories
from serrate.data.events.spill import gathered, rows_at_once, spilled, vectors_column
from serrate.data.events.tables import ALWAYS, SideTable, moments_column
from serrate.data.events.timeline import Numbering, Timeline, values_of_ids
from serrate.data.features.feature import ArrayFeature, Feature
from serrate.data.features.lists import List
from serrate.data.features.number import Number
from serrate.data.features.timestamp import Timestamp
from serrate.data.schema import Schema
from serrate.data.sources import Source, expand, open_sources, parse_all, unite
from serrate.data.sources.parts import Part, allow_absent, pass_over_others, require
from serrate.data.sources.paths import Listing
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import Jobs, title_of, with_date_forms
from serrate.data.targets import Label, as_labels
from serrate.data.values.cells import show
from serrate.data.values.chunks import Chunk, Skipped, find_column, locate
from serrate.data.values.columns import Column, Floats, Values, as_lists, as_texts, is_list, refuse
from serrate.errors import SerrateError

_CHUNK_ROWS = 1 << 16  # About the most that a source gives at once.


class Joined:
    """A source, with the columns of a context after its own. The rows keep their order."""

    def __init__(self, source: Source, context: Context, reading: Reading) -> None:
        self._source, self._context, self._skip = source, context, reading.skip_bad_rows
        self._dated = with_date_forms([source], reading)
        own, added = source.columns, context.lacking(source.columns, source.name)
        clock = [context.clock.column] if context.clock else []
        keys = [*context.needed, *(name for name in clock if name not in added)]
        self._keys = locate(keys, own, title_of(source))
        self.columns, self.timed = [*own, *added], len(keys) > len(context.needed)
        self.unmatched = list[Counter[str]]()  # One for each job that has run.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        width = len(self._source.columns)
        own = {name: at for name, at in columns.items() if at < width}
        added = {name: self.columns[at] for name, at in columns.items() if at >= width}

        def join(job: Callable[[], Chunk]) -> Chunk:
            self.unmatched.append(unmatched := Counter[str]())
            joining = partial(self._context.join, names=added.values(), unmatched=unmatched)
            _, chunk = self._dated(job()).attempt(joining, self._skip)
            return replace(chunk, columns={n: chunk.columns[added.get(n, n)] for n in columns})

        if not added:
            return self._source.jobs(own)
        context, jobs = self._context, self._source.jobs(self._keys | own)
        copied = [c for name, c in context.columns.items() if name in added.values()]
        if context.staged:  # A vector is then only the number of its row.
            copied = [c for c in copied if not pa.types.is_fixed_size_list(c.type)]
        if (rows := rows_at_once(copied)) < _CHUNK_ROWS:
            jobs = (part for job in jobs for part in _cut(job(), rows))
        return (partial(join, job) for job in jobs)


def _cut(chunk: Chunk, rows: int) -> Jobs:
    """So that a chunk stays small once wide rows are joined to it."""
    whole = {name: chunk.array(name) for name in chunk.columns}
    for at in range(0, max(len(chunk), 1), rows):
        columns = {name: column[at : at + rows] for name, column in whole.items()}
        places, skipped = chunk.positions[at : at + rows], Skipped() if at else chunk.skipped
        yield partial(replace, chunk, columns=columns, positions=places, skipped=skipped)


def joined(sources: Sequence[Source], context: Context | None, reading: Reading) -> list[Any]:
    if not (context and context.needed):
        return list(sources)
    return [Joined(source, context, reading) for source in sources]


def describe_unmatched(context: Context, unmatched: Counter[str], rows: int) -> Iterator[str]:
    for side in context.tables:
        if count := unmatched[side]:
            yield (
                f"{count:,} of {rows:,} rows ({count / rows:.1%}) found no row in the {side} table"
                f" by {context.key_of(side)!r}, so its columns are missing for them."
            )


def describe_scored(context: Context, sources: Sequence[Joined], rows: int) -> Iterator[str]:
    """What the rows of these sources went without."""
    unmatched = sum((job for source in sources for job in source.unmatched), Counter[str]())
    yield from describe_unmatched(context, unmatched, rows)
    if count := unmatched["history"]:
        yield f"{count:,} of {rows:,} rows have no earlier event in the histories."
    if context.clock and (source := next((s for s in sources if not s.timed), None)):
        yield (
            f"{source.name} has no column {context.clock.column!r}, so its rows are taken to come"
            " after all the events."
        )


def _times(chunk: Chunk, clock: Clock) -> Floats:
    times = clock.read(chunk)
    refuse(~np.isfinite(times), "the row has no time. Fill it in", clock.column)
    return times


@dataclass(frozen=True)
class RawTable:
    """A side table as its files have it, before the roles of its columns are known."""

    timeline: Timeline
    chunks: list[Chunk]
    written: dict[str, str]
    skip_bad_rows: bool

    @classmethod
    def read(
        cls,
        sources: Sequence[Source],
        key: str,
        clock: Clock | None,
        written: dict[str, str],
        reading: Reading,
    ) -> "RawTable":
        """`written` has the files' name for each column to be joined."""
        timed = clock and any(find_column(clock.column, source.columns) for source in sources)
        clock = clock if timed else None

        def parse(chunk: Chunk) -> tuple[Values, Floats]:
            keys = chunk.read(key, values_of_ids)
            refuse(keys.keys == 0, "the row has no key. Fill it in, or remove the row", key)
            return keys, _times(chunk, clock) if clock else np.full(len(chunk), ALWAYS)

        numbering, chunks = Numbering(), list[Chunk]()
        codes, times = [], []
        names = [key, *written.values(), *([clock.column] if clock else [])]

        def batches() -> Iterator[list[pa.Array]]:
            for chunk, (keys, moments) in parse_all(sources, names, parse, reading):
                codes.append(numbering.add(chunk.columns[key], keys))
                times.append(moments)
                chunks.append(replace(chunk, columns={}))
                yield [chunk.array(name) for name in written.values()]

        for columns, chunk in zip(spilled(batches()), chunks, strict=True):
            chunk.columns = dict(zip(written, columns, strict=True))
        if not sum(map(len, chunks)):
            raise SerrateError(f"{sources[0].name} has no rows. Check the step that wrote it.")
        timeline = Timeline(numbering.ids(), np.concatenate(codes), np.concatenate(times))
        table = cls(timeline, chunks, written, reading.skip_bad_rows)
        table._refuse_repeats(key, bool(clock))
        return table

    def place(self, row: int) -> str:
        for chunk in self.chunks:
            if row < len(chunk):
                break
            row -= len(chunk)
        return f"{chunk.place or 'row'} {chunk.positions[row]}"

    def as_written(self) -> SideTable:
        """For planning."""
        columns = {name: _Written(self.chunks, name) for name in self.written}
        return SideTable(self.timeline, columns, self.written)

    def settled(self, schema: Schema, notes: list[str], everything: bool = False) -> SideTable:
        """The columns that the schema uses, each read once as its role says. Adds to `notes`.

        With `everything`, the others are kept too, as texts or lists of them.
        """
        readers: dict[str, Feature | None] = dict.fromkeys(schema.targets())
        for name in self.written if everything else ():
            listed = any(is_list(chunk.array(name).type) for chunk in self.chunks)
            readers[name] = List(name, name) if listed else None
        readers |= {name: feature for feature in schema.features for name in feature.inputs()}
        written = {name: own for name, own in self.written.items() if name in readers}

        def convert(chunk: Chunk) -> list[pa.Array]:
            return [_converted(chunk, name, readers[name]) for name in written]

        kept, skips = [], []

        def batches() -> Iterator[list[pa.Array]]:
            for chunk in self.chunks:
                good, columns = replace(chunk).attempt(convert, self.skip_bad_rows)
                kept.append(np.isin(chunk.positions, good.positions))
                skips.append(good.skipped)
                yield columns

        columns = dict(zip(written, gathered(batches()), strict=True))
        notes += sum(skips, Skipped()).notes()
        whole = np.concatenate(kept)
        timeline = self.timeline if whole.all() else self.timeline.select(whole)
        return SideTable(timeline, columns, written)

    def _refuse_repeats(self, key: str, timed: bool) -> None:
        rows, times, _ = self.timeline.sorted
        codes = self.timeline.codes[rows]
        if len(twice := np.flatnonzero((codes[1:] == codes[:-1]) & (times[1:] == times[:-1]))):
            at = twice[rows[twice + 1].argmin()]
            fix = (
                ", at the same time. Keep one row for each key and time."
                if timed
                else ". Keep one row for each key, or give the table the column of --time, with"
                " the moment from which each row holds."
            )
            raise SerrateError(
                f"{self.place(rows[at + 1])}, column {key!r}: the key"
                f" {show(self.timeline.ids.texts[codes[at]].as_py())} is repeated from"
                f" {self.place(rows[at])}{fix}"
            )


class _Written:
    """A column of a raw table, with as much of an Arrow array's interface as a join needs.

    Arrow would copy all the chunks into one before it took any row from them.
    """

    def __init__(self, chunks: Sequence[Chunk], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._starts = np.cumsum([0, *map(len, chunks)])
        self.nbytes = sum(chunk.columns[name].nbytes for chunk in chunks)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def type(self) -> pa.DataType:
        return self.take(pa.array([], pa.int32())).type

    def take(self, places: pa.Array) -> pa.Array:
        """Where files differ in the column's type, it is text or lists of text."""
        rows, order = np.unique(places.fill_null(0).to_numpy(), return_inverse=True)
        runs = np.split(rows, np.searchsorted(rows, self._starts[1:-1]))
        name, chunks = self._name, []
        for chunk, start, run in zip(self._chunks, self._starts, runs, strict=False):
            columns = {name: chunk.columns[name].take(run - start)}
            chunks.append(replace(chunk, columns=columns, positions=chunk.positions[run - start]))
        tables = [pa.table(chunk.columns) for chunk in chunks]
        try:
            whole = pa.concat_tables(tables, promote_options="permissive")[name].combine_chunks()
        except pa.ArrowException:
            listed = any(is_list(table[name].type) for table in tables)
            convert = partial(_converted, name=name, feature=List(name, name) if listed else None)
            whole = pa.concat_arrays([chunk.attempt(convert, False)[1] for chunk in chunks])
        return whole.take(pa.array(order, mask=np.asarray(places.is_null())))


def _converted(chunk: Chunk, name: str, feature: Feature | None) -> pa.Array:
    """A column in the form that a side table keeps for its feature's kind."""
    if isinstance(feature, ArrayFeature):
        return vectors_column(feature.parse(chunk))
    if isinstance(feature, Number):
        return (moments_column if isinstance(feature, Timestamp) else pa.array)(feature.read(chunk))
    if not isinstance(feature, List):
        return chunk.read(name, as_texts).cast(pa.large_string())
    feature.parse(chunk, respelled=False)  # A bad cell is named here, by its own row.
    items, lengths = chunk.read(name, partial(as_lists, separator=feature.separator))
    texts = as_texts(items).cast(pa.large_string())
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), texts)


class Log:
    """One pass over the ids and times of events. It keeps the histories, if `context` has any."""

    def __init__(self, context: Context, label: Label | None) -> None:
        self._context, self._label = context, label
        self.rows, self.unmatched, self.skipped = 0, Counter[str](), Skipped()

    def read(self, sources: Sequence[Source], reading: Reading) -> Histories:
        context, label = self._context, self._label
        names = [*context.needed, *([context.clock.column] if context.clock else [])]
        ids = {"user": Numbering(), "item": Numbering()}
        parts = defaultdict[str, list[NDArray[Any]]](list)
        for source in sources:
            labels = [label.name] if label and find_column(label.name, source.columns) else []
            for chunk, parsed in parse_all([source], [*names, *labels], self._parse, reading):
                keys, columns, unmatched = parsed
                self.rows, self.skipped = self.rows + len(chunk), self.skipped + chunk.skipped
                self.unmatched += unmatched
                if not context.spans:
                    continue
                for key, name in context.keys.items():
                    columns[key] = ids[key].add(chunk.columns[name], keys[name])
                whole = (columns["user"] >= 0) & (columns["item"] >= 0)
                self.unmatched["anonymous"] += len(chunk) - int(np.count_nonzero(whole))
                for name, part in columns.items():
                    parts[name].append(part if whole.all() else part[whole])

        def column(name: str, dtype: type) -> Any:
            return np.concatenate([np.empty(0, dtype), *parts.pop(name, ())])

        timeline = Timeline(
            ids["user"].ids(), column("user", np.int32), column("times", np.float64)
        )
        return Histories(
            timeline, ids["item"].ids(), column("item", np.int32), column("values", np.float32)
        )

    def notes(self) -> Iterator[str]:
        yield from describe_unmatched(self._context, self.unmatched, self.rows)
        if count := self.unmatched["anonymous"]:
            yield f"{count:,} events lack a user or an item: no history has them."

    def _parse(self, chunk: Chunk) -> tuple[dict[str, Values], dict[str, Any], Counter[str]]:
        context, label = self._context, self._label
        keys = {name: chunk.read(name, values_of_ids) for name in context.needed}
        times = _times(chunk, context.clock) if context.clock else np.zeros(len(chunk))
        columns: dict[str, Any] = {"times": times}
        if label:
            columns["values"] = values = np.full(len(chunk), np.nan, np.float32)
            if label.name in chunk.columns:  # Those of fresh events may not be known yet.
                read = partial(as_labels, label=label, notation=chunk.notation)
                weighed = context.weights and partial(_weighed, weights=context.weights)
                values[:] = chunk.read(label.name, weighed or read)
        unmatched = {
            side: int((table.find(keys[context.key_of(side)].keys, times) < 0).sum())
            for side, table in context.tables.items()
        }
        return keys, columns, Counter(unmatched)


def _weighed(column: Column, weights: Mapping[str, float]) -> Floats:
    keys, found = values_of_ids(column).keys, np.full(len(texts := as_texts(column)), np.nan)
    for key, weight in zip(values_of_ids(pa.array([*weights])).keys, weights.values(), strict=True):
        found[keys == key] = weight
    if (bad := np.isnan(found) & (keys != 0)).any():
        refuse(
            bad, f"--weights lacks {show(texts[int(bad.argmax())].as_py())}. Add it, if only as 0"
        )
    return found


def read_histories(
    context: Context, schema: Schema, sources: Sequence[Source], reading: Reading
) -> tuple[Histories, Log]:
    log = Log(context, next((y for y in schema.labels if y.name == context.label), None))
    return log.read(sources, reading), log


def open_table(
    files: Any, side: str, key: str, reading: Reading, expected: Iterable[str] = ()
) -> tuple[Listing[Part], list[str]]:
    """A side table's files, and its columns that are from folders' names or in only some."""
    sources = open_sources(files, reading, [key, *expected])
    require(sources, [key], f"--{side} is joined by it: give the table's key column that name.")
    return sources, unite(sources, [key])


def read_rows(context: Context, side: str, files: Any, reading: Reading) -> RawTable:
    """Further rows for a side table that a model has."""
    if side not in context.tables:
        raise SerrateError(
            f"The model was trained without --{side}, and reads no such table. Leave it out."
        )
    key, written = context.key_of(side), context.tables[side].written
    sources, _ = open_table(files, side, key, reading, written.values())
    allow_absent(sources, [n for n in context.optional.get(side, ()) if n in written.values()])
    require(sources, written.values(), "Add it, with empty cells where there is no value.")
    time = [context.clock.column] if context.clock else []
    pass_over_others(sources, {key, *written.values(), *time})
    return RawTable.read(sources, key, context.clock, written, reading)


def with_events(encoder: Encoder, events: Any, reading: Reading) -> Encoder:
    """An encoder whose histories also hold those of these rows that have a time."""
    context = encoder.context
    if not (context and context.clock) or context.histories is None:
        return encoder
    reading = reading.model_copy(update={"skip_bad_rows": True})  # Their scan will name any.
    sources = open_sources(events, reading, context.needed)
    timed = [source for source in sources if find_column(context.clock.column, source.columns)]
    more, _ = read_histories(replace(context, tables={}), encoder.schema, timed, reading)
    return Update({}, context.histories.followed_by(more), []).apply(encoder)


@dataclass(frozen=True)
class Update:
    """What is given at scoring: rows that add to the stored ones, and histories in their place."""

    tables: dict[str, SideTable]
    histories: Histories | None
    notes: list[str]

    @classmethod
    def read(
        cls,
        encoder: Encoder,
        given: Mapping[str, Any],
        reading: Reading | None,
        former: "Update | None",
    ) -> "Update":
        """`given` has the files or frames of any of "users", "items" and "history"."""
        context, schema = encoder.context or Context({}), encoder.schema
        reading, former = reading or Reading(), former or cls({}, None, [])
        given = {name: expand(files) for name, files in given.items()}
        notes: list[str] = []
        tables = former.tables | {
            side: read_rows(context, side, given[side], reading).settled(schema, notes)
            for side in SIDES
            if side in given
        }
        notes += (note for side in SIDES if side in given for note in given[side].notes())
        if "history" not in given:
            return cls(tables, former.histories, notes)
        if not context.spans:
            raise SerrateError(
                "The model reads no histories. Leave out --history, or train with --user, --item"
                " and --time."
            )
        sources = open_sources(given["history"], reading, context.needed)
        histories, log = read_histories(replace(context, tables={}), schema, sources, reading)
        notes += [*sources.notes(), *log.skipped.notes(), *log.notes()]
        if context.label and (unknown := np.count_nonzero(np.isnan(histories.values))):
            notes.append(f"{unknown:,} events of the histories have no {context.label!r}.")
        return cls(tables, histories, notes)

    def apply(self, encoder: Encoder) -> Encoder:
        context = encoder.context
        assert context
        histories = context.histories if self.histories is None else self.histories
        context = replace(context.updated(self.tables), histories=histories)
        return Encoder(encoder.schema, encoder.vocabularies, context)
