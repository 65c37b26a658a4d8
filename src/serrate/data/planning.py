"""From the user's settings and the first rows to a schema that is ready to be fitted."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from serrate.data.features.guessing import (
    Guess,
    commonest,
    guess_role,
    guess_separator,
    guess_timestamp,
    join_texts,
)
from serrate.data.schema import Category, Cross, Label, List, Number, Part, Schema, Vocabulary
from serrate.data.settings import DataSettings, FeatureSettings, Role
from serrate.data.sources import Source, natural_order, title_of
from serrate.data.sources.sampling import HEAD_ROWS, count_labels, read_filled, read_head
from serrate.data.sources.threads import in_order
from serrate.data.targets import as_labels, fit_label, meaning_of
from serrate.data.values.chunks import Chunk, find_column, locate
from serrate.data.values.columns import BadCells, Floats
from serrate.errors import SerrateError

_CROSS_ROWS = 100_000
_RAW_IDS = 1 << 62
_PARTS: list[Part] = ["time", "hour", "weekday"]
_VOCABULARY_KEYS = ("min_count", "max_values", "hash", "dynamic", "eviction")
_LIST_KEYS = ("separator", "ordered", "max_length", "weights", "weight_separator")
_KEYS = {
    "categorical": {"table", *_VOCABULARY_KEYS},
    "list": {"table", *_VOCABULARY_KEYS, *_LIST_KEYS},
    "numeric": {"scaling", "buckets"},
    "timestamp": {"format", "parts", "scaling", "buckets"},
    "label": {"positive", "task"},
    "cross": {"cross", "hash"},
}


@dataclass
class Plan:
    """A schema before fitting, with what the fitting needs to know of the user's wishes."""

    schema: Schema
    columns: list[str]
    required: set[str] = field(default_factory=set)  # Features kept even if they tell nothing.
    buckets: dict[str, int | None] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def plan_features(
    sources: Sequence[Source], data: DataSettings, features: Mapping[str, FeatureSettings]
) -> Plan:
    return _Planner(sources, data, features).plan


def order_column(sources: Sequence[Source], data: DataSettings, schema: Schema) -> Number:
    """How to read the column that the data is split by: as timestamps, or else as numbers."""
    name = str(data.split_by)
    for number in schema.numbers:
        if number.part and find_column(name, [number.column]):
            return number
    parts = [chunk.columns[name] for chunk in read_head(sources, [name])]
    guess = guess_role(name, parts, None, data.date_format) if parts else Guess("numeric")
    return Number(name, name, "time" if guess.role == "timestamp" else None, guess.format)


class _Planner:
    def __init__(
        self, sources: Sequence[Source], data: DataSettings, features: Mapping[str, FeatureSettings]
    ) -> None:
        self._sources, self._data = sources, data
        self._tables: dict[tuple[str, str], str] = {}
        self._schema = schema = Schema(respelled=True)
        self.plan = plan = Plan(schema, list(sources[0].columns))
        schema.headerless_width = len(plan.columns) if sources[0].headerless else None
        schema.weight = self._column(data.weight) if data.weight else None
        schema.group = self._column(data.group) if data.group else None
        labels = list(dict.fromkeys(map(self._column, data.label)))
        self._settings = self._gather_settings(features, labels)

        used = self._choose_columns(labels)
        head = read_head(sources, [*labels, *used])
        if not head:
            raise SerrateError(f"{sources[0].name} has no rows. Check the step that wrote it.")
        schema.labels = [self._fit_label(name, head, len(labels)) for name in labels]
        target = _target(head, schema.labels[0]) if labels else None
        samples = {name: [chunk.columns[name] for chunk in head] for name in used}
        empty = [name for name in used if all(p.null_count == len(p) for p in samples[name])]
        if sum(map(len, head)) == HEAD_ROWS:
            samples |= {name: parts for name, parts in read_filled(sources, empty).items() if parts}
        used.sort(key=natural_order)  # So that column order changes nothing.
        jobs = (
            partial(self._choose_role, n, samples[n], None if n in empty else target) for n in used
        )
        for name, guess in zip(used, in_order(jobs), strict=True):
            self._add_column(name, guess)
        self._add_vocabularies()
        for name, settings in features.items():
            if settings.cross:
                self._add_cross(name, settings)

    def _column(self, name: str) -> str:
        first = self._sources[0]
        return first.columns[locate([name], first.columns, title_of(first))[name]]

    def _gather_settings(
        self, features: Mapping[str, FeatureSettings], labels: list[str]
    ) -> dict[str, FeatureSettings]:
        """Each column's settings under its own name. The lists of roles override the sections."""
        gathered = {self._column(name): s for name, s in features.items() if not s.cross}
        listed: dict[str, str] = dict.fromkeys(labels, "label")
        for role in ("categorical", "numeric", "ignore"):
            for name in map(self._column, getattr(self._data, role)):
                if listed.setdefault(name, role) != role:
                    raise SerrateError(
                        f"Column {name!r} is given to both --{listed[name]} and --{role}. Drop one."
                    )
                given = gathered.get(name, FeatureSettings())
                gathered[name] = given.model_copy(update={"role": role})
        if self._schema.weight in labels:
            raise SerrateError(f"Column {self._schema.weight!r} cannot be both label and weight.")
        return gathered

    def _choose_columns(self, labels: list[str]) -> list[str]:
        """The columns that may become features."""
        weights = {self._column(s.weights) for s in self._settings.values() if s.weights}
        used = []
        for name in self.plan.columns:
            role = self._settings[name].role if name in self._settings else None
            if name in labels or name in weights or (name == self._schema.weight and not role):
                continue
            lacking = [s for s in self._sources[1:] if not find_column(name, s.columns)]
            if role == "ignore":
                self.plan.left_out[name] = "ignored on request"
            elif lacking and name not in self._settings:
                self.plan.left_out[name] = f"not in {lacking[0].name}"
            else:
                used.append(name)
        if not used:
            raise SerrateError(
                f"{title_of(self._sources[0])} has no column to learn from. Add some."
            )
        return used

    def _fit_label(self, name: str, head: list[Chunk], labels: int) -> Label:
        settings = self._settings.get(name, FeatureSettings())
        _check_keys(name, settings.model_copy(update={"role": None}), "label")
        counts = count_labels(self._sources, name, head)
        shared = self._data.positive  # Of several labels, it applies to those that have the value.
        if labels > 1 and meaning_of(shared) not in map(meaning_of, counts):
            shared = None
        return fit_label(
            name, counts, settings.positive or shared, settings.task or self._data.task
        )

    def _add_column(self, name: str, guess: Guess) -> None:
        plan, settings = self.plan, self._settings.get(name, FeatureSettings())
        _check_keys(name, settings, guess.role)
        if self._is_shared(name) or name in self._settings:
            plan.required.add(name)
        if guess.role == "ignore":
            plan.left_out[name] = guess.remark
        elif guess.remark:
            plan.notes.append(f"Column {name!r} is read as {guess.role}, but {guess.remark}.")
        if guess.role == "categorical":
            self._schema.categories.append(Category(name, self._table_of(name, settings)))
        elif guess.role == "list":
            self._add_list(name, settings, guess)
        elif guess.role == "numeric":
            self._add_number(Number(name, name), settings)
        elif guess.role == "timestamp":
            for part in dict.fromkeys(settings.parts or _PARTS):
                number = Number(f"{name}.{part}", name, part, settings.format or guess.format)
                if number.name in plan.columns:
                    raise SerrateError(
                        f"Column {number.name!r} is also a part of {name!r}. Rename it."
                    )
                plan.required.update([number.name] if settings.parts else [])
                self._add_number(number, settings)

    def _is_shared(self, name: str) -> bool:
        return any(s.table and find_column(s.table, [name]) for s in self._settings.values())

    def _choose_role(self, name: str, sample: list[pa.Array], target: Floats | None) -> Guess:
        """The role that the settings give or imply, or else the one that the sample suggests."""
        settings, shared = self._settings.get(name, FeatureSettings()), self._is_shared(name)
        keys = set(settings.model_dump(exclude_none=True))
        fitting: list[Role] = [
            r for r in ("categorical", "list", "numeric", "timestamp") if keys <= _KEYS[r]
        ]
        allowed = [settings.role] if settings.role else fitting[:2] if shared else fitting
        date_format = settings.format or self._data.date_format
        if allowed not in (["categorical"], ["numeric"]):
            guess = guess_role(name, sample, target, date_format)
            if guess.role in allowed or not allowed or (name not in self._settings and not shared):
                return guess
        nested = any(pa.types.is_nested(part.type) for part in sample)
        if allowed[0] in ("list", "timestamp") and not nested:
            common = commonest(texts := join_texts(sample))
            if allowed[0] == "list":
                return Guess("list", guess_separator(common) or "|")
            return guess_timestamp(name, texts, common, date_format, True) or Guess("timestamp")
        return Guess(allowed[0])

    def _table_of(self, name: str, settings: FeatureSettings) -> str:
        owner, columns = settings.table or name, self.plan.columns
        found = find_column(owner, columns) if settings.table else None
        return self._table("values", columns[found[0]] if found else owner)

    def _add_list(self, name: str, settings: FeatureSettings, guess: Guess) -> None:
        if settings.weights and settings.weight_separator:
            raise SerrateError(f"[features.{name}] has weights and weight_separator. Drop one.")
        feature = List(name, self._table_of(name, settings), settings.separator or guess.separator)
        feature.ordered, feature.max_length = bool(settings.ordered), settings.max_length
        feature.weights = settings.weights and self._column(settings.weights)
        feature.weight_separator = settings.weight_separator
        self._schema.lists.append(feature)

    def _add_number(self, number: Number, settings: FeatureSettings) -> None:
        if number.part in (None, "time"):
            number.scaling = settings.scaling or "quantile"
        number.table = self._table("buckets", number.name)
        chosen = settings.buckets
        self.plan.buckets[number.name] = self._data.buckets if chosen is None else chosen
        self._schema.numbers.append(number)

    def _add_vocabularies(self) -> None:
        given: dict[str, dict[str, Any]] = {}
        readers: list[Category | List] = [*self._schema.categories, *self._schema.lists]
        for feature in readers:
            values = given.setdefault(feature.table, {})
            settings = self._settings.get(feature.name, FeatureSettings())
            chosen = settings.model_dump(include=set(_VOCABULARY_KEYS), exclude_none=True)
            for key, value in chosen.items():
                if values.setdefault(key, value) != value:
                    raise SerrateError(
                        f"The columns of table {feature.table!r} differ in {key}. Set it once."
                    )
        for table, values in given.items():
            if "hash" in values and len(values) > 1:
                other = min(set(values) - {"hash"})
                raise SerrateError(f"Table {table!r} is hashed, so it has no {other}. Drop one.")
            if ("max_values" if "dynamic" in values else "eviction") in values:
                raise SerrateError(
                    f"Table {table!r} takes either max_values, or dynamic and eviction. Drop one."
                )
            usual = self._data.model_dump(include={"min_count", "max_values"})
            usual |= {"hash": _RAW_IDS} if "dynamic" in values else {}
            self._schema.vocabularies.append(Vocabulary(table, **usual | values))

    def _add_cross(self, name: str, settings: FeatureSettings) -> None:
        _check_keys(name, settings, "cross")
        singles = [c.name for c in self._schema.categories] + [n.name for n in self._schema.numbers]
        if name in [*self.plan.columns, *singles]:
            raise SerrateError(f"The cross {name!r} has the name of a column. Rename it.")
        where = (
            f"The cross {name!r} joins categories, numbers and parts of timestamps, and the data"
        )
        sources = [singles[at] for at in locate(settings.cross or (), singles, where).values()]
        self.plan.required.update(sources)
        table = self._table("cross", name)
        self._schema.crosses.append(Cross(name, table, sources, settings.hash or _CROSS_ROWS))

    def _table(self, kind: str, owner: str) -> str:
        """A table's name goes into state_dict keys and file names, so it is one plain word."""
        if (kind, owner) not in self._tables:
            name = re.sub(r"\W", "_", owner) or "_"
            while name in self._tables.values() or name == "training":  # Every module sets that.
                name += "_"
            self._tables[kind, owner] = name
        return self._tables[kind, owner]


def _check_keys(name: str, settings: FeatureSettings, role: str) -> None:
    given = set(settings.model_dump(exclude_none=True)) - {"role"}
    if stray := sorted(given - _KEYS.get(role, given)):
        raise SerrateError(
            f"[features.{name}] sets {stray[0]}, which its role, {role}, does not have (it has"
            f" {', '.join(sorted(_KEYS[role]))}). Remove it, or change the role."
        )


def _target(head: list[Chunk], label: Label) -> Floats | None:
    with suppress(BadCells):  # A bad label is named, or skipped, when the rows are read.
        return np.concatenate([as_labels(c.columns[label.name], label, c.notation) for c in head])
    return None
