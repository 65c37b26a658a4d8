"""Batches of windows of users' events to train on, and of users to validate on."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serrate.data.features.vocabulary import UNKNOWN
from serrate.data.loader import Loader
from serrate.data.values.columns import Floats
from serrate.data.values.keys import Longs
from serrate.models import Histories
from serrate.objectives.retrieval.judging import USERS_AT_ONCE, Split, Trial
from serrate.objectives.retrieval.lists.neighbours import Counts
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
_RIVALS = 512  # items, in the validation loss
_REMEMBERED = 2000  # events before a window, whose items are no negatives for its user


class Negatives:
    """`count` items for a whole batch, with chances in proportion to `shares`, but at most 1."""

    def __init__(self, shares: Floats, count: int) -> None:
        chances = (shares > 0).astype(np.float64)
        self._count = min(count, int(chances.sum()))
        if self._count < chances.sum():
            ranked = np.sort(shares)[::-1]
            rest = ranked[::-1].cumsum()[::-1][: self._count]  # without the first 0, 1, ... items
            chances = (shares * (np.arange(self._count, 0, -1) / rest).max()).clip(max=1)
        self._bounds = chances.cumsum()
        self.log_q = torch.from_numpy(np.log(np.where(chances, chances, 1))).float()

    def draw(self, random: np.random.Generator) -> Tensor | None:
        """One from each stretch of the catalogue whose chances add up to 1. None stands for all."""
        if self._count == len(self._bounds):
            return None
        points = np.arange(self._count) + random.random(self._count)
        return torch.from_numpy(np.searchsorted(self._bounds[:-1], points, "right"))


class Batches:
    """One rank's. What is random in a batch follows from the seed, the epoch and its rows."""

    def __init__(self, recipe: Recipe, prepared: PreparedEvents, rank: int, ranks: int) -> None:
        self._share = rank, ranks
        self._training, self._settings = recipe.training, Settings.of(recipe.model.options)
        self._context, self._stored = context_of(encoder := prepared.encoder)
        self._catalogue = describe_ids(encoder, "items", self._stored.items.texts)
        self._users = describe_users(encoder, self._stored.timeline.ids.texts)
        self._featured = has_features(encoder)

    def training(self, events: Sequences) -> Loader:
        starts, ends = windows_of(events, self._settings)
        size, seed = self._training.batch_size, self._training.seed
        assert size
        counts = np.bincount(events.items, minlength=len(self._catalogue))
        shares = (counts + 1.0) ** self._settings.popularity
        # An item with no events is no negative if its features are to find it.
        shares *= counts > 0 if self._featured else 1
        negatives = Negatives(shares, self._settings.negatives or len(shares))

        def take(rows: Longs, epoch: int) -> Any:
            random = np.random.default_rng([seed, epoch, *rows[:4]])
            users = np.searchsorted(events.offsets, starts[rows], "right") - 1
            first = np.maximum(events.offsets[users], starts[rows] - _REMEMBERED)
            last = starts[rows] if self._context.clock else ends[rows]
            spans, earlier = events.cut(starts[rows], ends[rows]), events.cut(first, last)
            return self._histories(spans, earlier, users, negatives, random)

        return Loader(take, len(starts), size, seed, *self._share)

    def _histories(
        self,
        spans: Sequences,
        earlier: Sequences,
        users: Longs,
        negatives: Negatives,
        random: np.random.Generator,
    ) -> Histories:
        """Each event is predicted from those before it: with no times, in a random order."""
        if not self._context.clock:
            order = np.argsort(spans.rows + random.random(len(spans.items)) / 2)
            spans = spans.gather(order, spans.offsets)
        history = spans.cut(spans.offsets[:-1], spans.offsets[1:] - 1)
        later = spans.cut(spans.offsets[:-1] + 1, spans.offsets[1:])
        scale = len(later.weights) / (later.weights.sum() or 1)
        rest = history.times, later.times, (later.weights * scale).astype(np.float32)
        times, target_times, weights = map(torch.from_numpy, rest)
        if (drawn := negatives.draw(random)) is not None:
            earlier = earlier.keep(np.isin(earlier.items, drawn.numpy()))
        batch = Histories.of(
            self._catalogue,
            history.jagged(),
            torch.from_numpy(later.items),
            drawn,
            negatives.log_q,
            None if self._settings.repeats else earlier.jagged(),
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


def validation(
    prepared: PreparedEvents, repeats: bool, rank: int, ranks: int, most: int | None = None
) -> Loader | None:
    """Of all the users who have events to find, or of at `most` so many."""
    if prepared.valid is None:
        return None
    encoder, random = prepared.encoder, np.random.default_rng(0)
    context, stored = context_of(encoder)
    split, size = Split(encoder, stored, prepared.valid, bool(context.clock)), len(stored.items)
    counts = Counts(prepared.train, size, split.timed, repeats)
    rivals = Negatives(np.ones(size), _RIVALS).draw(random)
    shared = describe_ids(encoder, "items", stored.items.texts), counts, rivals
    chosen = np.sort(random.permutation(len(split.users))[:most])

    def take(places: Longs, epoch: int) -> Any:
        return Trial(split, chosen[places], *shared)

    at_once = min(max(USERS_AT_ONCE, len(chosen) // _VALIDATIONS), _MOST_USERS)
    return Loader(take, len(chosen), at_once, None, rank, ranks)
