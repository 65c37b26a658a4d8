"""A recommender's metrics with their intervals, on all the events and on slices of them.

Each user has one list. In a slice, only their events of that slice are to be found.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from serrate.data.encoder import Encoder
from serrate.data.events.context import SIDES
from serrate.data.events.reading import joined
from serrate.data.events.timeline import values_of_ids
from serrate.data.settings import Reading
from serrate.data.sources import open_sources, parse_all
from serrate.data.values.chunks import Chunk, fold
from serrate.data.values.keys import Keys, mixed
from serrate.errors import SerrateError
from serrate.metrics import RetrievalMetrics, Retrieved
from serrate.metrics.intervals import folds_of
from serrate.objectives.base import Objective
from serrate.objectives.evaluation import Cuts, Evaluation, Slice, Slicing, single_values
from serrate.objectives.retrieval.judging import COMPARED, REPORTED, Answer
from serrate.objectives.retrieval.sequences import Mask, context_of
from serrate.objectives.routes import Runner

_MEANS = [name for name in REPORTED if not name.startswith("coverage")]
_SLICED = [name for name in COMPARED if name in _MEANS]


@dataclass(frozen=True, eq=False)
class EventSlicing(Slicing):
    pairs: dict[str, Keys]  # each slice's pairs of a user and an item, sorted


class Lists:
    """The metrics of the model's own lists. `seen` marks the items that it has had events of."""

    def __init__(self, seen: Mask, slicing: EventSlicing) -> None:
        self._seen, self._slicing, self._rows = seen, slicing, Counter[tuple[str, str]]()
        self._whole = RetrievalMetrics(_MEANS)
        self._slices = defaultdict[tuple[str, str], Any](lambda: RetrievalMetrics(_SLICED))

    def update(self, answer: Answer) -> None:
        (trial, search, blend), targets = answer, answer.trial.targets
        ids, users = (
            search.blended(search.model(self._whole.k), blend).ids,
            values_of_ids(trial.ids),
        )
        folds = folds_of(users.keys)
        self._whole.update(Retrieved(ids, targets.jagged()), folds)
        known = {
            "users": (trial.history.lengths > 0)[targets.rows],
            "items": np.append(self._seen, False).take(targets.items, mode="clip"),
        }
        masks = {(side, "known"): mask for side, mask in known.items()}
        masks |= {(side, "new"): ~mask for side, mask in known.items()}
        items = values_of_ids(trial.items.texts.take(targets.items)).keys
        pairs = mixed(users.keys)[targets.rows] ^ items
        for value, own in self._slicing.pairs.items():
            masks["", value] = own.take(np.searchsorted(own, pairs), mode="clip") == pairs
        for name, mask in masks.items():
            if len(rows := np.unique(targets.rows[mask])):
                relevant = targets.keep(mask).take(rows).jagged()
                self._slices[name].update(Retrieved(ids[rows], relevant), folds[rows])
                self._rows[name] += int(mask.sum())

    def result(self) -> tuple[Any, list[Slice], list[Slice]]:
        def slices(key: str, column: str, values: Any) -> list[Slice]:
            return [
                Slice(column, value, rows, self._slices[key, value].estimates())
                for value in values
                if (rows := self._rows[key, value])
            ]

        by, pairs = self._slicing.by, self._slicing.pairs
        novelty = [each for side in SIDES for each in slices(side, side, ("known", "new"))]
        return self._whole.estimates(), novelty, slices("", by.column, pairs) if by else []


def slice_events(
    encoder: Encoder, files: Any, reading: Reading, user: str | None, by: str | None
) -> EventSlicing:
    """The column `by` is the events' own, or a side table's."""
    context = context_of(encoder)[0]
    names = [context.keys["user"], context.keys["item"]]
    if user and fold(user) != fold(names[0]):
        raise SerrateError(f"a recommender is resampled by {names[0]!r}. Leave out --user.")
    if by is None:
        return EventSlicing(names[0], None, {})

    def parse(chunk: Chunk) -> tuple[Keys, pa.Array]:
        users, items = (chunk.read(name, values_of_ids).keys for name in names)
        return mixed(users) ^ items, single_values(by, chunk.array(by))

    sources = joined(open_sources(files, reading, names), context, reading)
    parts = [part for _, part in parse_all(sources, names, parse, reading, [by])]
    cuts = Cuts.fit(by, (values for _, values in parts))
    pairs = np.concatenate([np.empty(0, np.uint64), *(own for own, _ in parts)])
    codes = np.concatenate([np.empty(0, np.int64), *(cuts.codes(values) for _, values in parts)])
    found = {cuts.names[code]: np.sort(pairs[codes == code]) for code in np.unique(codes)}
    return EventSlicing(names[0], cuts, found)


def evaluate_lists(
    objective: Objective, model: Runner, files: Any, reading: Reading, slicing: EventSlicing
) -> Evaluation:
    stored = context_of(model.stored_encoder)[1]
    lists = Lists(np.bincount(stored.item_codes, minlength=len(stored.items)) > 0, slicing)
    metrics, rows = objective.metrics(model.encoder), 0
    scan = objective.scan(model.encoder, files, reading)
    for trial, _ in scan:
        metrics.update(answer := objective.judge(model, trial))
        lists.update(answer)
        rows += len(trial)
    return Evaluation(metrics, rows, scan.notes, *lists.result())
