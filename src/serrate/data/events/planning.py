"""From --user, --item, --time and the side tables to a schema and its context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.encoder import Encoder
from serrate.data.events.context import SIDES, Clock, Context
from serrate.data.events.histories import Histories
from serrate.data.events.reading import RawTable, joined, open_table, read_histories, read_rows
from serrate.data.events.tables import vectors_at
from serrate.data.events.timeline import Numbering, State, Timeline, values_of_ids
from serrate.data.features.category import Category
from serrate.data.features.feature import ArrayFeature, Observed
from serrate.data.features.history import History
from serrate.data.features.number import Number
from serrate.data.features.plan import Plan
from serrate.data.features.sample import Sample
from serrate.data.features.timestamp import Timestamp
from serrate.data.features.vector import Vector
from serrate.data.features.vocabulary import Ints
from serrate.data.planning import continue_schema, guess_role, plan_schema
from serrate.data.schema import Schema
from serrate.data.settings import LISTED_ROLES, DataSettings, FeatureSettings
from serrate.data.sources import Source
from serrate.data.sources.source import date_form, read_head, title_of
from serrate.data.survey import Features, checking_roles
from serrate.data.values.cells import show
from serrate.data.values.chunks import Chunk, find_column, fold, locate
from serrate.data.values.columns import as_texts
from serrate.errors import SerrateError

_SAMPLED_NUMBERS = 1 << 22  # Of a column's vectors, to scale them by.


def plan_events(
    sources: Sequence[Source],
    valid: Sequence[Source],
    tables: Mapping[str, Any],
    data: DataSettings,
    features: Features,
    base: Encoder | None,
) -> tuple[Schema, Plan, Context | None]:
    """Plan the sources with their side `tables` joined on, and read the histories.

    A run that continues a `base` keeps its features. Its side tables gain the rows of `tables`,
    and its histories the new events.
    """
    if base:
        return _continue(sources, valid, tables, data, base)
    if data.history_labels and not (data.user and data.item and data.time and data.history_length):
        raise SerrateError("history_labels needs histories. Give --user, --item and --time.")
    if not (tables or data.user or data.item or data.time):
        return *plan_schema(sources, data, features), None
    context, raws = open_events(sources, tables, data, features)
    features = _with_roles(context, data, features)
    schema, plan = plan_schema(joined(sources, context, data), data, features)
    if context.clock and not context.clock.dated and context.clock.column in plan.left_out:
        plan.left_out[context.clock.column] = "orders the events"
    with checking_roles(plan):
        settled = {side: raw.settled(schema, plan.notes) for side, raw in raws.items()}
    context = replace(context, tables=settled)
    if len(context.keys) == 2 and context.clock and data.history_length:
        context = _plan_history(context, schema, plan, data)
    return schema, plan, _read_log(context, schema, plan, raws, [*sources, *valid], data)


def _continue(
    sources: Sequence[Source],
    valid: Sequence[Source],
    tables: Mapping[str, Any],
    data: DataSettings,
    base: Encoder,
) -> tuple[Schema, Plan, Context | None]:
    context = base.context or Context({})
    raws = {side: read_rows(context, side, files, data) for side, files in tables.items()}
    schema, plan = continue_schema(joined(sources, context, data), base.schema)
    rows = {side: raw.settled(schema, plan.notes) for side, raw in raws.items()}
    context = context.updated(rows)
    return schema, plan, _read_log(context, schema, plan, raws, [*sources, *valid], data)


def open_events(
    events: Sequence[Source], tables: Mapping[str, Any], data: DataSettings, features: Features
) -> tuple[Context, dict[str, RawTable]]:
    given = {"user": data.user, "item": data.item, "time": data.time}
    first = events[0]
    keys = {
        key: first.columns[locate([name], first.columns, title_of(first))[name]]
        for key, name in given.items()
        if name
    }
    if len(set(keys.values())) < len(keys):
        raise SerrateError("--user, --item and --time name the same column. Give each its own.")
    clock = _plan_clock(events, keys.pop("time"), data, features) if data.time else None
    opened, own, optional = {}, {}, {}
    for side, files in tables.items():
        if not (key := keys.get(SIDES[side])):
            raise SerrateError(
                f"--{side} is joined by a key. Name its column with --{SIDES[side]}."
            )
        opened[side], optional[side] = open_table(files, side, key, data)
        skipped = {fold(key), fold(clock.column) if clock else None}
        own[side] = [name for name in opened[side][0].columns if fold(name) not in skipped]
        if not own[side]:
            raise SerrateError(f"{opened[side][0].name} has only its key. Leave out --{side}.")
    raws, in_events = {}, {name for source in events for name in source.columns}
    for side, names in own.items():
        others = in_events.union(*(own[other] for other in own if other != side))
        taken = set(map(fold, others))
        written = {f"{side}.{name}" if fold(name) in taken else name: name for name in names}
        raws[side] = RawTable.read(opened[side], keys[SIDES[side]], clock, written, data)
        _compare_keys(events, keys[SIDES[side]], raws[side])
    written_tables = {side: raw.as_written() for side, raw in raws.items()}
    return Context(keys, clock, written_tables, optional=optional), raws


def _plan_clock(
    events: Sequence[Source], name: str, data: DataSettings, features: Features
) -> Clock:
    parts = [chunk.columns[name] for chunk in read_head(events, [name])]
    if not parts:
        raise SerrateError(f"{events[0].name} has no rows. Check the step that wrote it.")
    own = features.get(_section_of(name, features)) or FeatureSettings()
    form = own.format or data.date_format
    sample = Sample(name, parts, None, form, settle=partial(date_form, events, name))
    guess = Timestamp.by_type(sample) or guess_role(sample)
    if guess.role != Timestamp.role:
        guess = Timestamp.assume(sample)
        told = own.format or own.role == Timestamp.role
        if not (told or guess.settings or sample.nested or sample.numbers is None):
            return Clock(name, dated=False)
    return Clock(name, True, own.format or guess.settings.get("format"))


def _section_of(column: str, features: Features) -> str:
    return next((name for name in features if find_column(name, [column])), column)


def _with_roles(
    context: Context, data: DataSettings, features: Features
) -> dict[str, FeatureSettings]:
    """Ids are categories whatever they look like. A number that only orders events is no feature:
    later rows would always lie outside what training saw. The user's own choices come first."""
    roles = dict.fromkeys(context.keys.values(), Category.role)
    if context.clock:
        roles[context.clock.column] = Timestamp.role if context.clock.dated else "ignore"
    features, listed = dict(features), [n for role in LISTED_ROLES for n in getattr(data, role)]
    for column, role in roles.items():
        name = _section_of(column, features)
        own = features.get(name)
        if not find_column(column, listed) and not (own and (own.role or role == "ignore")):
            features[name] = (own or FeatureSettings()).model_copy(update={"role": role})
    return features


def _plan_history(context: Context, schema: Schema, plan: Plan, data: DataSettings) -> Context:
    taken = {fold(name.partition(".")[0]) for name in [*plan.columns, *plan.settings]}
    names = (f"history{number or ''}" for number in range(len(taken) + 1))
    label = schema.labels[0] if data.history_labels and schema.labels else None
    context = replace(
        context,
        histories=no_events(),
        name=next(name for name in names if name not in taken),
        label=label.name if label else None,
    )
    for item in (f for f in schema.of(Category) if f.name == context.keys["item"]):
        for name in context.spans[: 2 if label and label.kind == "binary" else 1]:
            schema.add([History(name, 2, item.table, data.history_length, name != context.name)])
    for name in context.derived[len(context.spans) :]:
        schema.add(Number.plan(name, {}, plan))
    return context


def no_events() -> Histories:
    nobody = Timeline(Numbering().ids(), np.empty(0, np.int32), np.empty(0))
    return Histories(nobody, nobody.ids, nobody.codes, np.empty(0, np.float32))


def _read_log(
    context: Context,
    schema: Schema,
    plan: Plan,
    raws: Mapping[str, RawTable],
    events: Sequence[Source],
    data: DataSettings,
) -> Context | None:
    if not context.needed:
        return None
    histories, log = read_histories(context, schema, events, data)
    for side, raw in raws.items():
        if log.rows and log.unmatched[side] == log.rows:
            raise _no_match(events, context.key_of(side), side, raw)
    plan.notes += log.notes()
    context = _for_staging(context, schema, events)
    if (earlier := context.histories) is None:
        return context
    return replace(context, histories=earlier.followed_by(histories) if earlier else histories)


@dataclass
class _StandIn(ArrayFeature):
    """In the cache, a side table's vector is the number of its row there, and -1 if it has none."""

    vector: Vector
    column: pa.Array

    role, section, dtype = Vector.role, Vector.section, "int32"

    def parse(self, chunk: Chunk) -> Ints:
        return np.array(chunk.array(self.name).fill_null(-1), np.int32)[:, None]

    def fit(self, observed: Observed, plan: Plan) -> None:
        rows = observed.sample[:: len(observed.sample) * self.vector.width // _SAMPLED_NUMBERS + 1]
        self.vector.fit(replace(observed, sample=vectors_at(self.column, rows[:, 0])), plan)

    def state(self) -> tuple[dict[str, Any], State]:
        """Without the column, which may be larger than memory."""
        return {"stands for": self.vector.state()[0]}, {}


def _for_staging(context: Context, schema: Schema, events: Sequence[Source]) -> Context:
    """Also puts a stand-in for each stored vector that no file of events overrides."""
    stored = dict(context.columns)
    for source in events:
        stored = {n: stored[n] for n in context.lacking(source.columns, source.name) if n in stored}
    schema.features = [
        _StandIn(f.name, 1, f, stored[f.name]) if isinstance(f, Vector) and f.name in stored else f
        for f in schema.features
    ]
    return replace(context, staged=[f.name for f in (*schema.of(_StandIn), *schema.of(Category))])


def with_context(encoder: Encoder, context: Context) -> Encoder:
    """The fitted encoder with its context, which keeps only the columns that are in use."""
    features = [f.vector if isinstance(f, _StandIn) else f for f in encoder.schema.features]
    schema = replace(encoder.schema, features=features)
    used = [*schema.inputs(), *schema.targets()]
    tables = {side: table.keeping(used) for side, table in context.tables.items()}
    return Encoder(schema, encoder.vocabularies, replace(context, tables=tables, staged=()))


def _first_keys(events: Sequence[Source], key: str) -> list[tuple[Chunk, pa.Array]]:
    """The first chunks, each with its keys as texts."""
    return [c.attempt(lambda c: c.read(key, as_texts), False) for c in read_head(events, [key])]


def _compare_keys(events: Sequence[Source], key: str, table: RawTable) -> None:
    """Refuse ids that lost their leading zeros on one side, as some of them would still match."""
    ids = table.timeline.ids
    bare = pc.utf8_ltrim(ids.texts, "0")
    for chunk, texts in _first_keys(events, key):
        if _has_zeros(texts) == _has_zeros(ids.texts):
            continue
        alike = pc.index_in(pc.utf8_ltrim(texts, "0").cast(bare.type), bare).fill_null(-1)
        codes, found = alike.to_numpy(), ids.find(values_of_ids(texts).keys)
        for at in np.flatnonzero((found < 0) & (codes >= 0))[:1]:
            row = int(np.argmax(table.timeline.codes == codes[at]))
            raise SerrateError(
                f"The keys in {key!r} are of different types: {chunk.place or 'row'}"
                f" {chunk.positions[at]} has {show(texts[at].as_py())}, and {table.place(row)} has"
                f" {show(ids.texts[codes[at]].as_py())}. Write both as text, with the zeros."
            )


def _has_zeros(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, r"^0\d+$")).as_py())


def _no_match(events: Sequence[Source], key: str, side: str, table: RawTable) -> SerrateError:
    (chunk, texts), ids = _first_keys(events, key)[0], table.timeline.ids
    fix = "Write the keys with the same type and spelling in both"
    if (ids.find(values_of_ids(texts).keys) >= 0).any():
        fix = "A row holds from its time on, and these are all later than their events. Mend them"
    return SerrateError(
        f"No event finds a row of --{side} by {key!r}: {chunk.place or 'row'} {chunk.positions[0]}"
        f" has {show(texts[0].as_py())} ({chunk.array(key).type}), and {table.place(0)} has"
        f" {show(ids.texts[0].as_py())} ({ids.type}). {fix}."
    )
