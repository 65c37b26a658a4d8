"""From a log to an encoder that holds it, and the choice of the events that validate."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from serrate.checkpoint.files import read_tensors, write_tensors
from serrate.data.drift import SAMPLED_ROWS, Categories, Numbers, Observed
from serrate.data.encoder import Encoder
from serrate.data.events.context import Context
from serrate.data.events.histories import Histories
from serrate.data.events.planning import no_events, open_events
from serrate.data.preparation import Prepared, digest_encoder, prepare
from serrate.data.settings import DataSettings, FeatureSettings
from serrate.data.sources import find_jobs, open_sources, unite
from serrate.data.summary import ColumnSummary, Summary, describe_files
from serrate.data.values.chunks import find_column
from serrate.errors import SerrateError
from serrate.objectives.retrieval.reading import read_events, read_table, with_tables
from serrate.objectives.retrieval.sequences import Mask, Sequences, context_of
from serrate.recipe import Recipe
from serrate.storage import atomic, read_record, write_record

_VERSION = 1
_HELD_USERS = 10_000  # More would slow each epoch, and tell no more.
_BASKET = 4  # A user's events of one moment are a basket, in a log where they average so many.
_FOR_RANKERS: dict[str, Any] = {
    "data": {"positive", "task", "loss", "group", "history_length", "history_labels"},
    "model": {"numeric_bins"},
    "training": {"masks"},
}


@dataclass(frozen=True)
class PreparedEvents(Prepared):
    """In `train`, an event that an earlier run has learnt weighs nothing."""

    train: Any  # Sequences
    valid: Any  # Which events are held out, in the order that they came; None if none are.
    whole: Sequences | None = None

    @classmethod
    def open(cls, folder: Path) -> "PreparedEvents":
        record = read_record(folder / "dataset.json", "dataset", _VERSION)
        encoder, summary = Encoder.load(folder), Summary.from_json(record["summary"])
        held = read_tensors(folder / "split.safetensors", "numpy")["held"]
        events, order = Sequences.of(stored := context_of(encoder)[1]), stored.timeline.sorted.rows
        events = replace(events, weights=events.weights * (order >= record["earlier"]))
        train, valid = events.keep(~held[order]), held if held.any() else None
        whole = events if record["learnt"] and held.any() else None
        return cls(encoder, train, valid, summary, folder, whole=whole)

    def only_held(self) -> Sequences:
        """The `whole`, in which the other events weigh nothing."""
        assert self.whole
        order = context_of(self.encoder)[1].timeline.sorted.rows
        return replace(self.whole, weights=self.whole.weights * self.valid[order])

    def observe(self) -> dict[str, Observed]:
        """The columns of the events that are to be learnt."""
        (context, stored), events = context_of(self.encoder), self.train
        new = np.flatnonzero(events.weights > 0)
        new = new[:: len(new) // SAMPLED_ROWS + 1]
        ids = {"user": (events.rows, stored.timeline.ids), "item": (events.items, stored.items)}
        found: dict[str, Observed] = {
            context.keys[key]: Categories(codes[new], len(known), known.texts)
            for key, (codes, known) in ids.items()
        }
        return found | ({context.label: Numbers(events.weights[new])} if context.label else {})


def prepare_events(
    recipe: Recipe, train: Any, valid: Any, base: Encoder | None, tables: Mapping[str, Any]
) -> PreparedEvents:
    data, notes = recipe.data, list[str]()
    for section in recipe.model_dump(include=_FOR_RANKERS, exclude_defaults=True).values():
        for key in section:
            raise SerrateError(f"`{key}` is for a ranker. Leave it out, or name a --label.")
    if data.weights and not data.weight:
        raise SerrateError("--weights needs --weight, to name the column that has those values.")
    needed = [name for name in (data.user, data.item, data.time, data.weight) if name]
    sources = open_sources(train, data, needed)
    unite(sources, needed)
    checks = open_sources(valid, data, needed) if valid else []
    find_jobs([*sources, *checks], needed)
    context = open_events(sources, {}, data, {})[0]
    context = replace(context, histories=no_events(), label=data.weight, weights=data.weights)
    if base:
        context = replace(context_of(base)[0], tables={})
    trained = read_events(context, sources, data, notes)
    later = read_events(context, checks, data, notes)
    if checks and not later:
        raise SerrateError(f"{checks[0].name} has no events. Check the step that wrote it.")
    new = trained.followed_by(later)
    events = context_of(base)[1].followed_by(new) if base else new
    events, earlier = replace(events, unlearnt=len(later)), len(events) - len(new)
    held = np.arange(len(events)) >= len(events) - len(later)
    if not checks:
        held = _hold_out(events, earlier, data, recipe.training.seed)

    columns = sources[0].columns
    fitted = _fit(context, trained, recipe, columns, base, tables)
    encoder = _with_events(fitted.encoder, replace(context, histories=events), base)
    if "items" in tables:  # The columns that are no features still serve filters.
        others = read_table(encoder, "items", tables["items"], data, notes, read=False)
        encoder = with_tables(encoder, {"items": others})
    users, items = len(events.timeline.ids), len(context_of(encoder)[1].items)
    roles = {data.user: "user", data.time: "time", data.weight: "weight"}
    described = [
        ColumnSummary(name, role, f"{users:,} users" * (role == "user"))
        for name, role in roles.items()
        if name
    ]
    padded = "users" in context_of(encoder)[0].tables  # `_fit` evens out the sides with gaps.
    own = (c for c in fitted.summary.columns if c.name != context.keys["user"])
    described += [replace(c, missing=0.0) if padded else c for c in own]
    used = {columns[at] for name in needed for at in find_column(name, columns)}
    unused = "a recommender reads an event's ids, time and weight"
    described += [ColumnSummary(name, "left out", unused) for name in columns if name not in used]
    notes += [note for note in fitted.summary.notes if " found no row in " not in note]
    summary = Summary(
        [*describe_files([*sources, *checks]), f"{items:,} items can be listed"],
        len(new) - int(held.sum()),
        int(held.sum()),
        described,
        [*sources.notes(), *notes, *_describe_lacking(encoder)],
        list(columns),
    )
    record = {"summary": asdict(summary), "earlier": earlier, "learnt": not checks}
    return PreparedEvents.open(_store(fitted.folder.parent, encoder, held, record))


def _hold_out(events: Histories, earlier: int, data: DataSettings, seed: int) -> Mask:
    """Some users' last events, or with no times a share of them; or all after a moment."""
    random, order, rows = (
        np.random.default_rng(seed),
        events.timeline.sorted.rows,
        Sequences.of(events),
    )
    held = order >= earlier
    if not (data.holdout and held.any()):
        return np.zeros(len(events), np.bool_)
    if data.split_by:
        if not (data.time and find_column(data.split_by, [data.time])):
            raise SerrateError("a recommender's --split-by must be the column of --time.")
        held &= rows.times > np.quantile(rows.times[held], 1 - data.holdout)
    else:
        last = _last_visits(rows) if data.time else rows.ages == 0
        others = rows.lengths - np.bincount(rows.rows[last], minlength=len(rows))
        users = random.permutation(np.unique(rows.rows[held & (others > 1)[rows.rows]]))
        held &= np.isin(rows.rows, users[:_HELD_USERS])
        if data.time:
            held &= last
        else:
            draws = np.lexsort((random.random(len(order)), rows.rows)) - rows.offsets[rows.rows]
            held &= draws < np.ceil(data.holdout * rows.lengths)[rows.rows]
    unsorted = np.empty_like(held)
    unsorted[order] = held
    return unsorted


def _last_visits(rows: Sequences) -> Mask:
    """Each user's last event; or their last basket, since to finish one is not to foresee one."""
    ends = (rows.ages == 0) | (rows.times != np.roll(rows.times, -1))
    returning = np.count_nonzero(np.bincount(rows.rows[ends]) > 1)
    if len(ends) < _BASKET * np.count_nonzero(ends) or not returning:
        return np.equal(rows.ages, 0)
    return np.equal(rows.times, rows.times[rows.offsets[rows.rows + 1] - 1])


def _fit(
    context: Context,
    events: Histories,
    recipe: Recipe,
    columns: list[str],
    base: Encoder | None,
    tables: Mapping[str, Any],
) -> Prepared:
    """An encoder of the items, and of any users' features, as of a table that has each once."""
    data, user, item = recipe.data, context.keys["user"], context.keys["item"]
    if not events:
        raise SerrateError("there are no events to train on. Check the step that wrote them.")
    for side, files in tables.items():
        first = open_sources(files, data, [context.key_of(side)])[0]
        if context.clock and find_column(context.clock.column, first.columns):
            raise SerrateError(
                f"{first.name} has the column of --time, but a recommender keeps one row for each"
                " key. Keep the latest rows, and drop or rename that column."
            )
    kept = {side: t.keeping(base.schema.inputs()) for side, t in _tables(base).items() if base}
    kept = {side: table for side, table in kept.items() if table.columns}
    ids = {item: events.items.texts}
    if "users" in {*tables, *kept}:
        ids[user] = events.timeline.ids.texts
    size = max(map(len, ids.values()))
    ids = {n: pa.concat_arrays([t, pa.nulls(size - len(t), t.type)]) for n, t in ids.items()}
    ignored = [name for name in data.ignore if not find_column(name, columns)]
    settings: dict[str, Any] = dict.fromkeys(["time", "weight", "split_by"])
    settings |= {"holdout": 0, "label": []}
    settings |= {"user": user if user in ids else None, "ignore": ignored + [user] * (user in ids)}
    features = dict(recipe.features)
    own = features.pop(next((n for n in features if find_column(n, [item])), item), None)
    own = own or FeatureSettings()
    if (own.min_count or 1) > 1 or own.max_values or own.role not in (None, "categorical"):
        raise SerrateError(
            f"every {item!r} needs a row. To bound their table, use hash or dynamic."
        )
    if not own.hash:
        most = None if own.dynamic or not data.max_values else size
        own = own.model_copy(update={"min_count": 1, "max_values": most})
    if base:
        base = Encoder(base.schema, base.vocabularies, Context(context.keys, tables=kept))
        tables = {side: files for side, files in tables.items() if side in kept}
    data = data.model_copy(update=settings)
    return prepare(pa.table(ids), data=data, features=features | {item: own}, base=base, **tables)


def _tables(encoder: Encoder | None) -> dict[str, Any]:
    return encoder.context.tables if encoder and encoder.context else {}


def _with_events(fitted: Encoder, context: Context, base: Encoder | None) -> Encoder:
    context = replace(context, tables=_tables(base))
    encoder = Encoder(fitted.schema, fitted.vocabularies, context)
    return with_tables(encoder, _tables(fitted))


def _describe_lacking(encoder: Encoder) -> list[str]:
    context, events = context_of(encoder)
    ids, notes = {"users": events.timeline.ids, "items": events.items}, []
    for side, table in context.tables.items():
        if count := np.count_nonzero(table.timeline.ids.find(ids[side].keys()) < 0):
            notes.append(f"{count:,} of {len(ids[side]):,} {side} have no row in their table.")
    return notes


def _store(home: Path, encoder: Encoder, held: Mask, record: dict[str, Any]) -> Path:
    """An entry of the cache, from which each rank reads."""
    facts = json.dumps([digest_encoder(encoder), record]).encode() + held.tobytes()
    folder = home / hashlib.sha256(facts).hexdigest()[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic(folder) as draft:
                draft.mkdir()
                encoder.save(draft)
                write_tensors(draft / "split.safetensors", {"held": held})
                write_record(draft / "dataset.json", "dataset", _VERSION, record)
        folder.touch()
    return folder
