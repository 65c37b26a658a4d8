"""Which columns move a ranker's scores: overall by shuffling, and in a row by Shapley values."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from serrate.data.cache.dataset import Dataset
from serrate.data.features.feature import Lookup
from serrate.data.features.number import Number
from serrate.data.features.vocabulary import MISSING, RESERVED
from serrate.data.scan import Scan
from serrate.data.settings import Reading
from serrate.data.values.columns import Floats
from serrate.errors import SerrateError
from serrate.objectives.evaluation import sampler
from serrate.objectives.explanation import (
    EXAMPLES,
    SHOWN,
    Example,
    Explanation,
    Mixer,
    Write,
    columns_of,
    ranked,
)
from serrate.objectives.ranking.evaluation import text_at
from serrate.objectives.routes import CHUNK_ROWS, Runner
from serrate.recipe import suggest
from serrate.sparse import Batch, KeyedJaggedTensor

SAMPLE = 2048  # rows that stand for all
_REFERENCES, _FEWEST = 16, 32  # rows that one is set against, and a sample to choose them from
_VALUES_AT_ONCE, _SHUFFLED_VALUES = 1 << 21, 1 << 24
_OTHERS = "(all others)"


class Explainer:
    """For one label. A row's effects are measured against references from the `sample`."""

    def __init__(self, model: Runner, sample: Batch, label: int) -> None:
        self._model, self._label, self._columns = model, label, columns_of(model.encoder)
        self._sample = self._pool = _inputs(sample)
        if len(sample) < _FEWEST:
            self._pool = _made_up(model, self._sample)
        # Evenly spaced by score, so that their mean is near that of all.
        order = self._outputs(self._pool).argsort(kind="stable")
        middles = (2 * np.arange(_REFERENCES) + 1) * len(order) // (2 * _REFERENCES)
        self._references = self._pool.select_rows(torch.from_numpy(order[middles]))

    def explain(self, rows: Batch, names: Sequence[str], count: int) -> Explanation:
        """Overall, and for these few of the `count` rows."""
        mixer = Mixer(Batch.collate([self._sample, self._pool]), *self._columns)
        size = min(max(_SHUFFLED_VALUES // mixer.values_a_row // len(mixer.columns), 32), SAMPLE)
        random, own = sampler(), len(self._sample)
        pairs = random.integers(own, size=size), own + random.integers(len(self._pool), size=size)
        importance = ranked(mixer.importance(self._outputs, *pairs))
        # The columns that matter least move as one, which bounds the cost in a wide table.
        effects, examples = self.effects(rows, list(importance)[2 * SHOWN :])[1], []
        for row, (name, score) in enumerate(zip(names, self.scores(rows).tolist(), strict=True)):
            shown = ranked({column: own[row] for column, own in effects.items()}, SHOWN)
            values = {self._with_value(column, rows, row): each for column, each in shown.items()}
            examples.append(Example(name, score, values))
        label = self._model.encoder.labels[self._label]
        unit = f"the {'log-odds' if label.kind == 'binary' else 'prediction'} of {label.name}"
        notes = [
            f"With under {_FEWEST} rows to compare, effects are measured against made-up ones. For"
            " effects against real rows, give more."
        ] * (self._pool is not self._sample)
        return Explanation(count, unit, importance, examples, notes)

    def effects(self, rows: Batch, lumped: Sequence[str] = ()) -> tuple[float, dict[str, Floats]]:
        """The references' mean output, and each column's part in how far a row's lies from it.

        Each reference becomes the row a column at a time, in a random order and in its reverse.
        Such a pair shares out an interaction of two columns exactly. Every row gets the same
        orders, so its effects do not depend on its neighbours.
        """
        (dense, named), lump = self._columns, dict.fromkeys(lumped, _OTHERS)
        dense, named = (
            [lump.get(n, n) for n in dense],
            {k: lump.get(n, n) for k, n in named.items()},
        )
        mixer = Mixer(Batch.collate([self._references, _inputs(rows)]), dense, named)
        width, random = len(mixer.columns), sampler()
        turns = random.permuted(np.tile(np.arange(width), (_REFERENCES, 1)), axis=1)
        turns = np.concatenate([turns, width - 1 - turns])  # [walks, columns]
        outputs = np.empty((len(turns), width + 1, len(rows)))
        at_once = min(max(_VALUES_AT_ONCE // mixer.values_a_row, 1), CHUNK_ROWS)
        for start in range(0, outputs.size, at_once):
            places = np.arange(start, min(start + at_once, outputs.size))
            walk, step, row = np.unravel_index(places, outputs.shape)
            taken = np.where(turns.T[:, walk] < step, _REFERENCES + row, walk % _REFERENCES)
            outputs.flat[places] = self._outputs(mixer.mix(taken))
        steps = np.take_along_axis(np.diff(outputs, axis=1), turns[:, :, None], axis=1)
        baseline = float(self._outputs(self._references).mean())
        return baseline, dict(zip(mixer.columns, steps.mean(axis=0), strict=True))

    def scores(self, rows: Batch) -> Any:
        return self._model.outputs(rows)[0][:, self._label].numpy()

    def _outputs(self, rows: Batch) -> Floats:
        return self._model.outputs(rows)[1][:, self._label].double().numpy()

    def _with_value(self, column: str, rows: Batch, row: int) -> str:
        """The column's name, and its value as the model reads it, where that can be told."""
        encoder, sparse = self._model.encoder, rows.sparse_features
        for feature in (f for f in encoder.schema.features if f.main_column() == column):
            ids = (
                sparse[feature.name].to_dense()[row].tolist()
                if feature.name in encoder.keys
                else []
            )
            if ids == [MISSING]:
                return f"{column} missing"
            if isinstance(feature, Lookup) and feature.table in encoder.vocabularies:
                words = [text_at(encoder, feature.table, each) for each in ids[:4]]
                return f"{column} = {', '.join(words) or '(none)'}{', ...' * (len(ids) > 4)}"
            if type(feature) is Number and feature.scaling == "quantile":
                dense = rows.dense_features[row, encoder.dense_names.index(feature.name)].item()
                value = float(np.interp(dense, feature.levels, feature.knots))
                ends = np.isclose(value, [feature.knots[0], feature.knots[-1]])
                return f"{column} {'<=' if ends[0] else '>=' if ends[1] else '='} {value:.4g}"
        return column


def explain_rows(
    model: Runner,
    sources: Any,
    reading: Reading,
    write: Write | None,
    keep: Sequence[str],
    label: str | None,
) -> Explanation:
    labels, columns = [y.name for y in model.encoder.labels], columns_of(model.encoder)[1].values()
    if label is not None and label not in labels:
        raise SerrateError(f"the model has no label {label!r}. {suggest(label, labels)}")
    for name in {*keep} & {"baseline", *(f"effect_{column}" for column in columns)}:
        raise SerrateError(f"the explanations take the name {name!r}. Drop it from --keep.")
    scan = Scan(model.encoder, sources, reading, keep=keep)
    first, sample, count = _sampled(batch for batch, _ in scan)
    explainer = Explainer(model, sample, labels.index(label or labels[0]))
    found = explainer.explain(first, [f"row {row + 1}" for row in range(len(first))], count)
    if label is None and len(labels) > 1:
        found.notes.append(f"This is for {labels[0]!r}. Name another with --label.")
    found.notes += scan.notes
    if write:
        size = min(max(_VALUES_AT_ONCE // _REFERENCES // len({*columns}), 1), CHUNK_ROWS)
        for batch, kept in Scan(model.encoder, sources, reading, keep=keep, batch_size=size):
            baseline, effects = explainer.effects(batch)
            named = {f"effect_{column}": effects[column] for column in found.importance}
            named = {"baseline": np.full(len(batch), baseline), **named}
            own = {name: values.astype(np.float32) for name, values in named.items()}
            write(explainer.scores(batch), pa.table({n: kept[n] for n in kept.column_names} | own))
    return found


def explain_sample(model: Runner, rows: Dataset) -> Explanation:
    """With a high, a middling and a low score as examples."""
    sample = rows.sample(SAMPLE)[0].to_batch(model.encoder.keys)
    explainer = Explainer(model, sample, 0)
    order = explainer.scores(sample).argsort(kind="stable")
    chosen = order[(np.array([0.95, 0.5, 0.05]) * len(order)).astype(int)]
    names = ["one row is high", "one is middling", "one is low"]
    return explainer.explain(sample.select_rows(torch.from_numpy(chosen)), names, len(sample))


def _sampled(batches: Iterable[Batch]) -> tuple[Batch, Batch, int]:
    """The first few rows, a sample of all, and their number."""
    random, count, lots = sampler(), 0, np.empty(0)
    first, kept = list[Batch](), list[Batch]()
    for batch in filter(len, batches):
        first += [batch.select_rows(slice(EXAMPLES - count))] if count < EXAMPLES else []
        count, drawn = count + len(batch), random.random(len(batch))
        enters = drawn < (lots.max() if len(lots) == SAMPLE else 1)
        if enters.any():
            lots = np.append(lots, drawn[enters])
            both = Batch.collate([*kept, batch.select_rows(torch.from_numpy(enters))])
            least = lots.argsort()[:SAMPLE]
            lots, kept = lots[least], [both.select_rows(torch.from_numpy(least))]
    if not count:
        raise SerrateError("there are no rows to explain. Check the step that wrote the data.")
    return Batch.collate(first), kept[0], count


def _inputs(batch: Batch) -> Batch:
    return replace(batch, labels=None, weights=None, groups=None)


def _made_up(model: Runner, like: Batch) -> Batch:
    """Rows with middling numbers and one known id in each feature, a common one more often."""
    encoder, random = model.encoder, sampler()
    sizes = {key: table.rows - RESERVED for table in encoder.tables for key in table.features}
    known = np.array([sizes[key] for key in encoder.keys]).reshape(-1, 1)
    ids = ((known + 1) ** random.random((len(known), SAMPLE))).astype(np.int64) + RESERVED - 1
    values = torch.from_numpy(np.minimum(ids, known + RESERVED - 1).ravel())
    weights = torch.ones(len(values)) if encoder.weighted else None
    sparse = KeyedJaggedTensor(
        encoder.keys, values, weights, torch.ones_like(values), stride=SAMPLE
    )
    rows = like.select_rows(torch.arange(SAMPLE) % len(like))
    return replace(
        rows, dense_features=torch.zeros_like(rows.dense_features), sparse_features=sparse
    )
