"""A recommender's files: events that count, rows of side tables, and lists of ids."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from serrate.data.encoder import Encoder
from serrate.data.events.context import SIDES, Clock, Context
from serrate.data.events.histories import Histories
from serrate.data.events.reading import Log, RawTable
from serrate.data.events.tables import ALWAYS, SideTable
from serrate.data.events.timeline import Ids, Timeline, values_of_ids
from serrate.data.schema import Schema
from serrate.data.sources import Source, expand, find_jobs, open_sources, parse_all, unite
from serrate.data.sources.reading import Reading
from serrate.data.targets import Label
from serrate.data.values.cells import show
from serrate.data.values.chunks import Skipped, find_column, fold
from serrate.data.values.columns import Floats, as_texts, is_list
from serrate.errors import SerrateError
from serrate.objectives.retrieval.judging import USERS_AT_ONCE, Split, Trial
from serrate.objectives.retrieval.sequences import context_of, select_events


def read_events(
    context: Context, sources: Sequence[Source], reading: Reading, notes: list[str]
) -> Histories:
    """Those that count. The context's label is their weight. Adds to `notes`."""
    log = Log(
        replace(context, tables={}), Label(context.label, "regression") if context.label else None
    )
    events = log.read(sources, reading)
    notes += [*log.skipped.notes(), *log.notes()]
    if unweighed := np.count_nonzero(np.isnan(events.values)):
        notes.append(f"{unweighed:,} events have no {context.label!r}, and weigh 1.")
    events = replace(events, values=np.nan_to_num(events.values, nan=1))
    if void := np.count_nonzero(events.values <= 0):
        notes.append(f"{void:,} events do not count, as their {context.label!r} is 0 or less.")
    return select_events(events, events.values > 0 if context.label else events.item_codes >= 0)


def read_table(
    encoder: Encoder, side: str, files: Any, reading: Reading, notes: list[str], read: bool = True
) -> SideTable:
    """Every column: those that the model reads, unless not `read`, and the rest for filters."""
    context, inputs = context_of(encoder)[0], encoder.schema.inputs()
    key, stored = context.key_of(side), context.tables.get(side)
    sources = open_sources(files, reading, [key])
    unite(sources, [key])
    known = {fold(own): name for name, own in stored.written.items()} if stored else {}
    written = {
        known.get(fold(own), own): own for own in sources[0].columns if fold(own) != fold(key)
    }
    raw = RawTable.read(sources, key, None, written, reading)
    for name, column in raw.as_written().columns.items():
        feature = read and name in known.values()
        if not (feature if name in inputs else _can_filter(column.type)):
            del written[name]
    return raw.settled(encoder.schema if read else Schema(), notes, everything=side == "items")


def _can_filter(kind: pa.DataType) -> bool:
    """Single values can, and lists of them but for vectors."""
    if is_list(kind) and not pa.types.is_floating(kind.value_type):
        kind = kind.value_type
    return not pa.types.is_nested(kind)


def overlaid(old: SideTable | None, new: SideTable) -> SideTable:
    """One row for each key of either. A cell is the new table's wherever that has it."""
    old = old or replace(new, columns={})
    ids = old.timeline.ids.including(new.timeline.ids)[0]
    olds, news = (table.find(ids.keys(), np.full(len(ids), np.nan)) for table in (old, new))
    columns = {}
    for name in old.columns | new.columns:
        former, later = old.columns.get(name), new.columns.get(name)
        if former is not None and later is not None and former.type != later.type:
            raise SerrateError(f"Column {name!r} has lists in only some of its files. Mend them.")
        rows = np.full(len(ids), -1) if former is None else olds
        if later is not None:
            rows = np.where(news < 0, rows, news + len(former or ()))
        whole = pa.concat_arrays([part for part in (former, later) if part is not None])
        columns[name] = _filled(whole.take(pa.array(rows, mask=rows < 0)))
    return _table(ids, columns, new.written | old.written)


def _table(ids: Ids, columns: dict[str, pa.Array], written: dict[str, str]) -> SideTable:
    timeline = Timeline(ids, np.arange(len(ids), dtype=np.int32), np.full(len(ids), ALWAYS))
    return SideTable(timeline, columns, written)


def _filled(column: pa.Array) -> pa.Array:
    """With a gap as a side table keeps it."""
    kind = column.type
    if pa.types.is_fixed_size_list(kind):
        return column.fill_null(pa.scalar([np.nan] * kind.list_size, kind))
    gap = pa.scalar([], kind) if is_list(kind) else np.nan if pa.types.is_floating(kind) else None
    return column if gap is None else column.fill_null(gap)


def has_features(encoder: Encoder) -> bool:
    """Whether an item has a vector with no events."""
    table = context_of(encoder)[0].tables.get("items")
    return bool(table and table.columns.keys() & encoder.schema.inputs())


def with_tables(encoder: Encoder, tables: Mapping[str, SideTable]) -> Encoder:
    """With these rows too. New items join the catalogue, if they can be found by their features."""
    context, events = context_of(encoder)
    tables = context.tables | {s: overlaid(context.tables.get(s), t) for s, t in tables.items()}
    if has_features(encoder):
        events = replace(events, items=events.items.including(tables["items"].timeline.ids)[0])
    context = replace(context, tables=tables, histories=events)
    return Encoder(encoder.schema, encoder.vocabularies, context)


@dataclass(frozen=True)
class Update:
    """As `events.reading.Update`, but rows may have any of the columns, and new ones."""

    tables: dict[str, SideTable]
    events: Histories | None
    notes: list[str]

    @classmethod
    def read(
        cls,
        encoder: Encoder,
        given: Mapping[str, Any],
        reading: Reading | None,
        former: "Update | None",
    ) -> "Update":
        context, notes = context_of(encoder)[0], list[str]()
        reading, former = reading or Reading(), former or cls({}, None, [])
        if "users" in given and "users" not in context.tables:
            raise SerrateError("The model was trained without --users. Leave it out.")
        tables = {s: read_table(encoder, s, given[s], reading, notes) for s in SIDES if s in given}
        events = former.events
        if "history" in given:
            sources = open_sources(given["history"], reading, context.needed)
            events = read_events(context, sources, reading, notes)
            notes += sources.notes()
        update = cls(former.tables | tables, events, notes)
        notes += update._describe_unknown(encoder)
        return update

    def apply(self, encoder: Encoder) -> Encoder:
        encoder = with_tables(encoder, self.tables)
        if self.events is None:
            return encoder
        context, stored = context_of(encoder)
        known = stored.items.find(self.events.items.keys())[self.events.item_codes] >= 0
        events = select_events(self.events, known, stored.items)
        # A user whose items are all unknown is still answered.
        events = replace(events, timeline=self.events.timeline.select(known))
        context = replace(context, histories=events)
        return Encoder(encoder.schema, encoder.vocabularies, context)

    def _describe_unknown(self, encoder: Encoder) -> Iterator[str]:
        kept = context_of(self.apply(encoder))[1]
        if self.events and (count := len(self.events) - len(kept)):
            yield f"Passed over {count:,} events of the histories, whose items are unknown."
        rows = self.tables.get("items")
        if rows and (count := int((kept.items.find(rows.timeline.ids.keys()) < 0).sum())):
            yield (
                f"{count:,} new items cannot be listed, as the model reads no item's features."
                " Train with --items, or on events that have them."
            )


def shared_out(
    given: Mapping[str, Any], encoder: Encoder, ranker: Encoder, reading: Reading | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of any "users", "items" and "history": those for the recommender, and for its ranker."""
    ours, context = {name: expand(files) for name, files in given.items()}, ranker.context
    theirs = {"history": ours["history"]} if context and context.spans and "history" in ours else {}
    for side, table in context.tables.items() if context else ():
        sources = open_sources(ours[side], reading or Reading(), []) if side in ours else ()
        if any(find_column(name, s.columns) for name in table.written.values() for s in sources):
            theirs[side] = ours[side]
    if "users" in theirs and "users" not in context_of(encoder)[0].tables:
        del ours["users"]
    return ours, theirs


class Trials:
    """The users of some later events, to evaluate on. A missing column raises at once."""

    def __init__(self, encoder: Encoder, files: Any, reading: Reading) -> None:
        self._encoder, self._reading, self.notes = encoder, reading, list[str]()
        self._context = context = context_of(encoder)[0]
        self._sources = open_sources(files, reading, context.needed)
        find_jobs(self._sources, context.needed)

    def __iter__(self) -> Iterator[tuple[Trial, None]]:
        (context, stored), notes = context_of(self._encoder), self.notes
        clock = context.clock
        timed = bool(clock and any(find_column(clock.column, s.columns) for s in self._sources))
        context = context if timed else replace(context, clock=None)
        later = read_events(context, self._sources, self._reading, notes)
        notes += self._sources.notes()
        if clock and not timed:
            notes.append(f"With no column {clock.column!r}, the requests have no time.")
            after = np.full(len(later), np.nextafter(stored.latest, np.inf))
            later = replace(later, timeline=replace(later.timeline, times=after))
        events = stored.followed_by(later)
        if count := len(stored) + len(later) - len(events):
            notes.append(
                f"Warning: {count:,} of these events are in the histories already. If the model has"
                " learnt them, the metrics flatter it. Evaluate on later events."
            )
        held = np.arange(len(events)) >= len(events) - len(later)
        if count := int((events.item_codes >= len(stored.items)).sum()):
            notes.append(f"{count:,} events are of unknown items, and count as missed.")
        split = Split(self._encoder, events, held, timed)
        for start in range(0, len(split.users), USERS_AT_ONCE):
            yield Trial(split, np.arange(len(split.users))[start : start + USERS_AT_ONCE]), None


def without(encoder: Encoder, users: Any) -> Encoder:
    """An encoder that holds no event, id or row of the users in these files."""
    if encoder.labels:
        raise SerrateError("a ranker has learnt a row for each user. Train it again without them.")
    context, events = context_of(encoder)
    given = read_ids(context.keys["user"], users, Reading()).ids
    keys = values_of_ids(given).keys

    def kept(timeline: Timeline) -> Any:
        return ~np.isin(timeline.ids.keys(), keys, kind="sort")[timeline.codes]

    rows, tables = kept(events.timeline), context.tables
    found = events.timeline.ids.find(keys) >= 0
    if table := tables.get("users"):
        own, ids = kept(table.timeline), table.timeline.ids
        found |= ids.find(keys) >= 0
        columns = {name: column.filter(own) for name, column in table.columns.items()}
        ids = replace(ids, texts=ids.texts.filter(own))
        tables = tables | {"users": _table(ids, columns, table.written)}
    if not found.any():
        raise SerrateError("the model holds none of the users to remove. Check their ids.")
    if absent := given.filter(~found).unique().to_pylist():
        logging.getLogger("serrate").warning(
            f"The model does not hold {len(absent):,} of the users to remove, such as"
            f" {show(absent[0])}."
        )
    context = replace(context, tables=tables, histories=select_events(events, rows, events.items))
    return Encoder(encoder.schema, encoder.vocabularies, context)


class Asked(NamedTuple):
    ids: pa.Array  # as texts
    times: Floats  # NaN where there are none
    columns: dict[str, pa.ChunkedArray]


def read_ids(
    key: str, files: Any, reading: Reading, clock: Clock | None = None, others: Sequence[str] = ()
) -> Asked:
    """The column `key`; and, where the files have them, the `clock`'s and the `others`."""
    sources = open_sources(files, reading, [key])
    others = [name for name in others if all(find_column(name, s.columns) for s in sources)]
    tables, times = [pa.table({key: pa.array([], pa.large_string())})], [np.empty(0)]
    skipped = Skipped()
    for source in sources:
        own = clock if clock and find_column(clock.column, source.columns) else None

        def parse(chunk: Any, clock: Clock | None = own) -> tuple[pa.Table, Floats]:
            columns = {name: chunk.array(name) for name in others}
            columns[key] = chunk.read(key, as_texts).cast(pa.large_string())
            return pa.table(columns), clock.read(chunk) if clock else np.full(len(chunk), np.nan)

        names = [key, *others, *([own.column] if own else [])]
        for chunk, (table, moments) in parse_all([source], names, parse, reading):
            tables.append(table)
            times.append(moments)
            skipped += chunk.skipped
    for note in (*sources.notes(), *skipped.notes()):
        logging.getLogger("serrate").warning(note)
    try:
        whole = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise SerrateError(f"the files differ in a column's type: {error}. Give one.") from None
    columns = dict(zip(whole.column_names, whole.columns, strict=True))
    return Asked(columns.pop(key).combine_chunks(), np.concatenate(times), columns)
