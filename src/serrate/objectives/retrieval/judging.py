"""Lists for users whose later events are known, and their metrics beside the baselines'."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.data.encoder import Encoder
from serrate.data.events.histories import Histories
from serrate.data.values.keys import Longs
from serrate.metrics import Meter, RetrievalMetrics, Retrieved
from serrate.models import WithSoftmaxLoss
from serrate.objectives.base import Listing
from serrate.objectives.retrieval.lists.blend import Blend
from serrate.objectives.retrieval.lists.neighbours import Counts
from serrate.objectives.retrieval.lists.search import Search, queries_of
from serrate.objectives.retrieval.sequences import Mask, Sequences, context_of, describe_users
from serrate.ops import softmax_loss
from serrate.sparse import Batch

if TYPE_CHECKING:
    from serrate.objectives.retrieval.spec import RetrieverSpec

MAIN = "ndcg@10"
COMPARED = "hit_rate@10", MAIN, "recall@20", "coverage@10"
REPORTED = *COMPARED, "recall@10", "mrr@10", "ndcg@20"
BASELINES = "popularity", "neighbours"
USERS_AT_ONCE = 512

_GROUPS = "known_users", "new_users"
_REPEATS = "Users take items again, so these lists are made with --include-seen."
_EXAMPLES, _SHOWN = 5, 5  # users, and items of each kind


class Split:
    """The `held` events of `histories`, in the order that they came, are to be found.

    Each user gets one list, at the time of their first such event, from all their others.
    """

    def __init__(self, encoder: Encoder, histories: Histories, held: Mask, timed: bool) -> None:
        self.encoder, self.ids, self.timed = encoder, histories.timeline.ids, timed
        events, held = Sequences.of(histories), held[histories.timeline.sorted.rows]
        self.targets, self.items = events.keep(held), histories.items
        self.users = np.flatnonzero(self.targets.lengths)
        self.times = np.full(len(events), -np.inf)
        self.times[self.users] = self.targets.times[self.targets.offsets[self.users]]
        self.history = events.keep(~held)


class Trial:
    """Some of a split's users. In training it also brings what a stored model has by itself."""

    def __init__(self, split: Split, places: Longs, *training: Any) -> None:
        users = split.users[places]
        targets = split.targets.take(users)
        self.targets, self.history, self.items = targets, split.history.take(users), split.items
        self.times = split.times[users] if split.timed else np.full(len(users), np.nan)
        self.ids = split.ids.texts.take(users)
        self.users = describe_users(split.encoder, self.ids)
        self.training: tuple[Batch, Counts, Tensor | None] = training

    def __len__(self) -> int:
        return len(self.targets.items)


class Answer(NamedTuple):
    trial: Trial
    search: Search
    blend: Blend


class WithLists(WithSoftmaxLoss):
    """A `Trial` gives the loss on its targets, and an `Answer` for the metrics."""

    def __init__(self, model: Any, spec: RetrieverSpec) -> None:
        super().__init__(model)
        self.spec = spec

    def forward(self, batch: Any) -> tuple[Tensor, Any]:
        if not isinstance(batch, Trial):
            return super().forward(batch)
        model, spec, device = self.model, self.spec, next(self.parameters()).device
        catalogue, counts, negatives = batch.training
        catalogue, history = catalogue.to(device), batch.history.last(spec.max_length)
        vectors = model.items(catalogue.dense_features, catalogue.sparse_features)
        queries = queries_of(model, vectors, history, batch.times, batch.users).float()
        keys, rows = model.keys(vectors).float(), torch.from_numpy(batch.targets.rows)
        drawn = None if negatives is None else negatives.to(device)
        wanted = torch.from_numpy(batch.targets.items).to(device)
        loss = softmax_loss(queries[rows], keys, wanted, negatives=drawn)
        search = Search(queries, keys, batch.history, counts, spec.repeats)
        return loss, Answer(batch, search, spec.blend_of(model).crossed())


class Comparison(Meter):
    """The metrics of each way to make the lists. Between epochs, only of the model's own."""

    def __init__(self, encoder: Encoder, watched: Sequence[str] | None) -> None:
        self._whole = watched is None
        asked = [name for name in watched or () if "@" in name]
        self._names = REPORTED if self._whole else [*dict.fromkeys([*COMPARED[:3], *asked])]
        self._new = partial(RetrievalMetrics, self._names, len(context_of(encoder)[1].items))
        self._k = self._new().k
        self.reset()

    def reset(self) -> None:
        self.notes, self._made = [], list[str]()
        self._meters = defaultdict[str, RetrievalMetrics](self._new)  # by "way/group"
        self._users, self._examples = dict.fromkeys(_GROUPS, 0), list[list[str]]()

    def update(self, output: Answer) -> None:
        (trial, search, blend), k = output, self._k
        lists = {"model": search.model(k)}
        if self._whole:
            lists = {"model": search.blended(lists["model"], blend)}
            lists |= {"popularity": search.popular(k), "neighbours": search.neighbours(k)}
            self._add_examples(trial, lists["model"].ids)
            self._made = [f"The scores are blended with the neighbours', {blend}."] * bool(blend)
            self._made += [_REPEATS] * search.include_seen
        known = trial.history.lengths > 0
        for group, members in zip(_GROUPS, (known, ~known), strict=True):
            rows = np.flatnonzero(members)
            relevant = trial.targets.take(rows).jagged()
            self._users[group] += len(rows)
            for way, each in lists.items():
                self._meters[f"{way}/{group}"].update(Retrieved(each.ids[rows], relevant))

    def state_dict(self) -> dict[str, Any]:
        meters = {name: meter.state_dict() for name, meter in self._meters.items()}
        rest = {"users": dict(self._users), "examples": self._examples, "made": self._made}
        return {"meters": meters, **rest}

    def add_state(self, state: Mapping[str, Any]) -> None:
        for name, own in state["meters"].items():
            self._meters[name].add_state(own)
        self._users = {group: self._users[group] + state["users"][group] for group in _GROUPS}
        self._examples = self._examples or state["examples"]
        self._made = self._made or state["made"]

    def results(self) -> tuple[dict[str, float], list[str]]:
        values, notes = self._of("model"), list(self._made)
        if not self._whole:
            return values, []
        for name in BASELINES:
            theirs = self._of(name)
            values |= {f"{metric}/{name}": theirs[metric] for metric in COMPARED}
            if theirs[MAIN] > values[MAIN]:
                notes.append(
                    f"Warning: the {name} baseline beats the model, with {MAIN} {theirs[MAIN]:.4f}"
                    f" against {values[MAIN]:.4f}. Give it more events or epochs, or try another"
                    " --model."
                )
        values |= {f"{MAIN}/{group}": self._of("model", [group])[MAIN] for group in _GROUPS}
        return values | self._users, notes

    def exhibits(self, part: str) -> Iterator[Listing]:
        rows = [
            [way, f"{self._users[group]:,} {group.replace('_', ' ')}"]
            + [f"{self._of(way, [group])[metric]:.4f}" for metric in COMPARED]
            for group in filter(self._users.get, _GROUPS)
            for way in ("model", *BASELINES)
        ]
        yield Listing(f"Beside the baselines: {part}", ["lists", "for", *COMPARED], rows)
        columns = ["user", "last", "listed", "went on to"]
        yield Listing(f"Example lists: {part}", columns, self._examples)

    def _of(self, way: str, groups: Sequence[str] = _GROUPS) -> dict[str, float]:
        total = self._new()
        for name in self._meters.keys() & {f"{way}/{group}" for group in groups}:
            total.add_state(self._meters[name].state_dict())
        return total.compute(quiet=True)

    def _add_examples(self, trial: Trial, ids: Tensor) -> None:
        def names(items: Any) -> str:
            return ", ".join(trial.items.texts.take(items[items >= 0][:_SHOWN]).to_pylist())

        for row in range(0 if self._examples else min(len(trial.ids), _EXAMPLES)):
            last, later = (each.take(np.array([row])) for each in (trial.history, trial.targets))
            user, before = trial.ids[row].as_py(), names(last.items[-_SHOWN:])
            self._examples.append([user, before, names(ids[row].numpy()), names(later.items)])
