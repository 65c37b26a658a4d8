"""Batches of windows of users' events to train on, and of users to validate on."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serrate.data.features.vocabulary import UNKNOWN
from serrate.data.loader import Loader
from serrate.data.values.keys import Longs
from serrate.models import Histories
from serrate.objectives.retrieval.judging import USERS_AT_ONCE, Split, Trial
from serrate.objectives.retrieval.neighbours import Counts
from serrate.objectives.retrieval.preparation import PreparedEvents
from serrate.objectives.retrieval.reading import has_features
from serrate.objectives.retrieval.sequences import (
    Sequences,
    context_of,
    describe_ids,
    describe_users,
)
from serrate.objectives.retrieval.settings import Settings, windows_of
from serrate.recipe import Recipe

_VALIDATIONS = 20  # batches at most, if users are many: each computes every item's vector
_MOST_USERS = 4096


class Batches:
    """One rank's. What is random in a batch follows from the seed, the epoch and its rows."""

    def __init__(self, recipe: Recipe, prepared: PreparedEvents, rank: int, ranks: int) -> None:
        self._prepared, self._share = prepared, (rank, ranks)
        self._training, self._settings = recipe.training, Settings.of(recipe.model.options)
        self._context, self._stored = context_of(encoder := prepared.encoder)
        self._catalogue = describe_ids(encoder, "items", self._stored.items.texts)
        self._users = describe_users(encoder, self._stored.timeline.ids.texts)
        # An item with no events is no negative if its features are to find it.
        self._rivals = np.arange(len(self._catalogue))
        if has_features(encoder):
            self._rivals = np.unique((prepared.whole or prepared.train).items)

    def training(self, events: Sequences) -> Loader:
        starts, ends = windows_of(events, self._settings)
        size, seed = self._training.batch_size, self._training.seed
        assert size

        def take(rows: Longs, epoch: int) -> Any:
            random = np.random.default_rng([seed, epoch, *rows[:4]])
            users = np.searchsorted(events.offsets, starts[rows], "right") - 1
            return self._histories(events.cut(starts[rows], ends[rows]), users, random)

        return Loader(take, len(starts), size, seed, *self._share)

    def validation(self) -> Loader | None:
        prepared, timed = self._prepared, bool(self._context.clock)
        if prepared.valid is None:
            return None
        split = Split(prepared.encoder, self._stored, prepared.valid, timed)
        counts = Counts(prepared.train, len(self._catalogue), timed, self._settings.repeats)
        shared = self._catalogue, counts, self._negatives(np.random.default_rng(0))

        def take(places: Longs, epoch: int) -> Any:
            return Trial(split, places, *shared)

        size = min(max(USERS_AT_ONCE, len(split.users) // _VALIDATIONS), _MOST_USERS)
        return Loader(take, len(split.users), size, None, *self._share)

    def _histories(self, spans: Sequences, users: Longs, random: np.random.Generator) -> Histories:
        """Each event is predicted from those before it: with no times, in a random order."""
        if not self._context.clock:
            order = np.argsort(spans.rows + random.random(len(spans.items)) / 2)
            spans = spans.gather(order, spans.offsets)
        history = spans.cut(spans.offsets[:-1], spans.offsets[1:] - 1)
        later = spans.cut(spans.offsets[:-1] + 1, spans.offsets[1:])
        scale = len(later.weights) / (later.weights.sum() or 1)
        rest = history.times, later.times, (later.weights * scale).astype(np.float32)
        times, target_times, weights = map(torch.from_numpy, rest)
        batch = Histories.of(
            self._catalogue,
            history.jagged(),
            torch.from_numpy(later.items),
            self._negatives(random),
            times=times,
            target_times=target_times,
            weights=weights,
        )
        if self._users is not None:
            own = self._users.select_rows(torch.from_numpy(users))
            batch.user_dense, batch.user_sparse = own.dense_features, own.sparse_features
        if share := self._settings.id_dropout:  # So that features alone place an item.
            batch = replace(batch, sparse_features=batch.sparse_features.clone())
            ids = batch.sparse_features[self._context.keys["item"]].values()
            ids[torch.from_numpy(random.random(len(ids)) < share)] = UNKNOWN
        return batch

    def _negatives(self, random: np.random.Generator) -> Tensor | None:
        """One uniform draw serves a whole batch."""
        count = min(self._settings.negatives or len(self._rivals), len(self._rivals))
        if count == len(self._catalogue):
            return None
        return torch.from_numpy(random.choice(self._rivals, count, replace=False))
