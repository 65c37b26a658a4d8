"""A ranker's metrics with their intervals, on all the rows and on slices of them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from serrate.data.encoder import Encoder
from serrate.data.events.timeline import values_of_ids
from serrate.data.features.category import Category
from serrate.data.features.vocabulary import RESERVED
from serrate.data.scan import Scan
from serrate.data.settings import Reading
from serrate.data.targets import Label, meaning_of
from serrate.data.values.chunks import fold
from serrate.data.values.keys import Longs
from serrate.errors import SerrateError
from serrate.metrics import Metrics, Scored
from serrate.metrics.intervals import Folds, folds_of
from serrate.objectives.base import Objective
from serrate.objectives.evaluation import Cuts, Evaluation, Slice, Slicing, single_values
from serrate.objectives.routes import Runner
from serrate.sparse import Batch

_USUAL_NAMES = {
    "user": r"(u|user|customer|visitor|member|shopper|client|account)(id)?",
    "item": r"(item|product|sku|movie|video|article|ad|song|track|book)(id)?",
}
_SLICED = "auc", "log_loss", "calibration", "rmse"
_DEALT_ROWS = _EXACT_ROWS = 1 << 17


class Slices:
    """Deals rows to a meter for each value, many batches at a time."""

    def __init__(self, column: str, values: Sequence[str], whole: Metrics) -> None:
        self._column, self._values, self._rows = column, values, Counter[int]()
        names = [name for name in whole.names if name in _SLICED]
        self._meters = [Metrics(names, whole.tasks, exact_rows=_EXACT_ROWS) for _ in values]
        self._waiting: list[list[torch.Tensor]] = []

    def update(self, scored: Scored, folds: Folds, codes: Longs) -> None:
        weights = torch.ones(len(codes)) if scored.weights is None else scored.weights
        self._waiting.append([*map(torch.from_numpy, (codes, folds)), *scored[:2], weights])
        if sum(len(each[0]) for each in self._waiting) >= _DEALT_ROWS:
            self._deal()

    def result(self) -> list[Slice]:
        self._deal()
        return [
            Slice(self._column, self._values[code], rows, self._meters[code].estimates())
            for code, rows in sorted(self._rows.items())
        ]

    def _deal(self) -> None:
        if self._waiting:
            codes, folds, *scored = (torch.cat(part) for part in zip(*self._waiting, strict=True))
            for code in np.flatnonzero(np.bincount(codes)).tolist():
                rows = torch.from_numpy(np.flatnonzero(codes.numpy() == code))
                self._meters[code].update(Scored(*(x[rows] for x in scored)), folds[rows].numpy())
                self._rows[code] += len(rows)
            self._waiting.clear()


class Novelty:
    """Slices of the users and items that the model has a row for, and of the others."""

    def __init__(self, encoder: Encoder, whole: Metrics, user: str | None = None) -> None:
        """A hashed table has a row for any id, so it cannot tell."""
        tables = {feature.name: feature.table for feature in encoder.schema.of(Category)}
        names = {key: id_column(encoder, key) for key in _USUAL_NAMES}
        names["user"] = names["user"] or user
        self._slices = {
            name: Slices(f"{key}s", ["known", "new"], whole)
            for key, name in names.items()
            if name and tables.get(name) in encoder.vocabularies
        }

    def update(self, batch: Batch, scored: Scored, folds: Folds) -> None:
        for name, slices in self._slices.items():
            new = batch.sparse_features[name].values() < RESERVED
            slices.update(scored, folds, new.long().numpy())

    def result(self) -> list[Slice]:
        return [each for slices in self._slices.values() for each in slices.result()]


def id_column(encoder: Encoder, key: str) -> str | None:
    """That of the "user" or the "item": as named in training, or else a category so called."""
    if encoder.context and key in encoder.context.keys:
        return encoder.context.keys[key]
    names = [feature.name for feature in encoder.schema.of(Category)]
    found = [name for name in names if re.fullmatch(_USUAL_NAMES[key], fold(name))]
    return min(found, key=lambda name: not fold(name).endswith("id"), default=None)


def slice_rows(
    encoder: Encoder, sources: object, reading: Reading, user: str | None, by: str | None
) -> Slicing:
    if user is None:
        user = encoder.group
        with suppress(SerrateError):  # The files need not hold a column that the model ignores.
            if name := id_column(encoder, "user"):
                Scan(encoder, sources, reading, keep=[name])
                user = name
    if by is None:
        return Slicing(user, None)
    scan = Scan(encoder, sources, reading, keep=[by])
    return Slicing(user, Cuts.fit(by, (_column(kept, by) for *_, kept in scan.arrays())))


def evaluate_rows(
    objective: Objective, model: Runner, sources: object, reading: Reading, slicing: Slicing
) -> Evaluation:
    encoder, user, by = model.encoder, slicing.user, slicing.by
    keep = [name for name in (user, by and by.column) if name]
    scan, rows = Scan(encoder, sources, reading, labels=True, keep=keep), 0
    whole = objective.metrics(encoder)
    assert isinstance(whole, Metrics)
    novelty, slices = Novelty(encoder, whole, user), by and Slices(by.column, by.names, whole)
    for batch, kept in scan:
        if not len(batch):
            continue
        units = np.arange(rows, rows := rows + len(batch), dtype=np.uint64)
        if user:  # Rows with no id are not one user's.
            keys = values_of_ids(_column(kept, user)).keys
            units = np.where(keys == 0, units, keys)
        scored, folds = objective.judge(model, batch), folds_of(units)
        whole.update(scored, folds)
        novelty.update(batch, scored, folds)
        if by and slices:
            slices.update(scored, folds, by.codes(_column(kept, by.column)))
    found = whole.estimates(), novelty.result(), slices.result() if slices else []
    return Evaluation(whole, rows, scan.notes, *found)


def with_targets(old: Encoder, new: Encoder) -> Encoder:
    """Both then weigh and group the rows alike."""

    def meaning(label: Label) -> tuple[object, ...]:
        return fold(label.name), label.kind, meaning_of(label.positive)

    def listed(labels: list[Label]) -> str:
        return ", ".join(f"{y.name!r} ({y.positive or y.kind})" for y in labels)

    theirs = {meaning(label): label for label in new.labels}
    if theirs.keys() != set(map(meaning, old.labels)):
        raise SerrateError(
            f"the old model predicts {listed(old.labels)}, and the new one {listed(new.labels)}."
            " Compare models of the same labels."
        )
    labels = [theirs[meaning(label)] for label in old.labels]
    schema = replace(old.schema, labels=labels, weight=new.weight, group=new.group)
    return Encoder(schema, old.vocabularies, old.context)


def _column(kept: pa.Table, name: str) -> pa.Array:
    return single_values(name, kept[name].combine_chunks())
