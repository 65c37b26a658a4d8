"""A ranker's metrics with their intervals, on all the rows and on slices of them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from serrate.data.cache.dataset import Dataset
from serrate.data.encoder import Encoder
from serrate.data.events.timeline import values_of_ids
from serrate.data.features.category import Category
from serrate.data.features.vocabulary import MISSING, RESERVED
from serrate.data.loader import Loader
from serrate.data.scan import Scan
from serrate.data.settings import Reading
from serrate.data.targets import Label, meaning_of
from serrate.data.values.chunks import fold
from serrate.data.values.keys import Longs
from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.metrics import Metrics, Scored
from serrate.metrics.intervals import Folds, folds_of
from serrate.objectives.base import Bars, Objective, Score
from serrate.objectives.evaluation import Cuts, Evaluation, Slice, Slicing, single_values
from serrate.objectives.routes import Runner
from serrate.sparse import Batch

_USUAL_NAMES = {
    "user": r"(u|user|customer|visitor|member|shopper|client|account)(id)?",
    "item": r"(item|product|sku|movie|video|article|ad|song|track|book)(id)?",
}
_SLICED = "auc", "log_loss", "calibration", "rmse"
_DEALT_ROWS = _EXACT_ROWS = 1 << 17
_DRAWN_ROWS, _DRAWN_SLICES = 1 << 15, 14  # in the report


class Slices:
    """Deals rows to a meter for each value, many batches at a time."""

    def __init__(self, column: str, values: Sequence[str], whole: Metrics) -> None:
        self._column, self._values, self._rows = column, values, Counter[int]()
        names = [name for name in whole.names if name in _SLICED]
        self._meters = [Metrics(names, whole.tasks) for _ in values]
        for tally in (each for meter in self._meters for each in meter.tallies.values()):
            tally.sorted_rows = _EXACT_ROWS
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
        names = {key: id_column(encoder, key) for key in _USUAL_NAMES}
        names["user"] = names["user"] or user
        self._slices = {
            name: Slices(f"{key}s", ["known", "new"], whole)
            for key, name in names.items()
            if name and _categories(encoder).get(name) in encoder.vocabularies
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
    found = [name for name in _categories(encoder) if re.fullmatch(_USUAL_NAMES[key], fold(name))]
    return min(found, key=lambda name: not fold(name).endswith("id"), default=None)


def slice_rows(
    encoder: Encoder, sources: object, reading: Reading, user: str | None, by: str | None
) -> Slicing:
    if user is None:
        name = id_column(encoder, "user")  # The files need not hold one that the model ignores.
        user = name if name and _can_keep(encoder, sources, reading, name) else encoder.group
    if by is None:
        return Slicing(user, None)
    scan = Scan(encoder, sources, reading, keep=[by])
    return Slicing(user, Cuts.fit(by, (_column(kept, by) for *_, kept in scan.arrays())))


def evaluate_rows(
    objective: Objective, model: Runner, sources: object, reading: Reading, slicing: Slicing
) -> Evaluation:
    encoder, user, by = model.encoder, slicing.user, slicing.by
    if by and not _can_keep(encoder, sources, reading, by.column):
        by = None  # An old model may lack the side table that it is from.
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


def exhibit_slices(valid: Dataset, score: Score) -> list[Bars]:
    """The first label's, for new and known ids and for a few categories of few values."""
    encoder, (arrays, targets) = valid.encoder, valid.sample(_DRAWN_ROWS)
    batch, label = arrays.to_batch(encoder.keys, targets), encoder.labels[0]
    batch.groups = torch.arange(len(batch))

    def take(rows: Longs, epoch: int) -> Batch:
        return batch.select_rows(torch.from_numpy(rows))

    # A grouped metric keeps every rank's rows, each beside its group: here, its number.
    held = Metrics(["ndcg"], {each.name: each.kind for each in encoder.labels})
    score(Loader(take, len(batch), 4096, None, ranks.rank(), ranks.world_size()), held)
    rows, *columns = held.tallies[label.name].rows.columns()
    batch, scored = take(rows, 0), Scored(*map(torch.tensor, columns))
    ids = {name: batch.sparse_features[name].values().numpy() for name in _categories(encoder)}
    users = ids.get(id_column(encoder, "user") or "", rows)
    folds = folds_of(np.where(users < RESERVED, -1 - rows, users))

    names = {"auc": 0.5, "calibration": 1.0} if label.kind == "binary" else {"rmse": 0.0}
    whole = Metrics(list(names))
    (novelty := Novelty(encoder, whole)).update(batch, scored, folds)
    (everything := Slices("all", ["rows"], whole)).update(scored, folds, 0 * rows)
    found, room = everything.result() + novelty.result(), _DRAWN_SLICES
    sizes = {table.name: table.rows for table in encoder.tables}
    for name, table in _categories(encoder).items():
        if table in encoder.vocabularies and RESERVED + 2 <= sizes[table] <= room:
            values = [text_at(encoder, table, row) for row in range(sizes[table])]
            (slices := Slices(name, values, whole)).update(scored, folds, ids[name])
            found, room = found + slices.result(), room - len(values) + RESERVED
    basis = f"{len(rows):,} validation rows; 95% intervals"
    return [
        Bars("Slices", f"{name}: {label.name}", basis, bars, origin)
        for name, origin in names.items()
        if (bars := [each.bar(name) for each in found])
    ]


def text_at(encoder: Encoder, table: str, row: int) -> str:
    """The value that has this row of a table with a vocabulary."""
    (data, ends), at = encoder.vocabularies[table], row - RESERVED
    if at < 0:
        return "(missing)" if row == MISSING else "(unknown)"
    return data[ends[at] : ends[at + 1]].tobytes().decode(errors="replace")


def _can_keep(encoder: Encoder, sources: object, reading: Reading, name: str) -> bool:
    with suppress(SerrateError):
        return bool(Scan(encoder, sources, reading, keep=[name]))
    return False


def _categories(encoder: Encoder) -> dict[str, str]:
    """The table of each."""
    return {feature.name: feature.table for feature in encoder.schema.of(Category)}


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
