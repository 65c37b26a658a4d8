"""Users' best items: by the model, by its baselines, and by a blend."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.data.values.columns import Floats
from serrate.objectives.retrieval.lists.approximate import Approximate
from serrate.objectives.retrieval.lists.blend import Blend, Near
from serrate.objectives.retrieval.lists.neighbours import Counts
from serrate.objectives.retrieval.sequences import Sequences, among
from serrate.ops.search import TopK, top_k
from serrate.sparse import Batch, JaggedTensor


def queries_of(
    model: Any, vectors: Tensor, history: Sequences, times: Floats, users: Batch | None
) -> Tensor:
    """From all the items' `vectors`, for requests at these `times`, which are NaN if unknown."""
    parts = history.items, history.offsets, history.times, times
    items, offsets, *moments = (torch.from_numpy(part).to(vectors.device) for part in parts)
    users = None if users is None else users.to(vectors.device)
    known = () if users is None else (users.dense_features, users.sparse_features)
    events = JaggedTensor(vectors.index_select(0, items), offsets=offsets)
    queries: Tensor = model(events, *moments, *known)
    return queries


@dataclass(frozen=True, eq=False)
class Search:
    """For B users, among the `allowed` items. Those of their `history` need `include_seen`."""

    queries: Tensor
    keys: Tensor
    history: Sequences
    counts: Counts
    include_seen: bool
    allowed: Tensor | None = None
    approximate: Approximate | None = None

    def row(self, at: int) -> "Search":
        history = self.history.take(np.array([at]))
        return replace(self, queries=self.queries[at : at + 1], history=history)

    def model(self, k: int) -> TopK:
        """A user with no history gets the popular items."""
        blank = self.history.lengths == 0
        if blank.all():
            return self.popular(k)
        if self.approximate and len(blank) > 1:
            rows = [self.row(at).model(k) for at in range(len(blank))]
            return TopK(*map(torch.cat, zip(*rows, strict=True)))
        seen, index = self.history.items[: 0 if self.include_seen else None], self.approximate
        found = index.search(self.queries, self.keys, k, seen, self.allowed) if index else None
        found = found or self._best(self.queries, self.keys, k)
        if blank.any():
            pairs, rows_B1 = (
                zip(self.popular(k), found, strict=True),
                torch.from_numpy(blank)[:, None],
            )
            found = TopK(*(popular.where(rows_B1, own) for popular, own in pairs))
        return found

    def popular(self, k: int) -> TopK:
        return self._best(torch.ones(len(self.history), 1), self.counts.popularity, k)

    def neighbours(self, k: int) -> TopK:
        """Popular items, whose scores are negative, fill a list that is short."""
        return self._with_near(self.popular(k), self.near.shares[..., 0])

    def blended(self, found: TopK, blend: Blend | None) -> TopK:
        """The `model`'s lists, had each near item a bonus. None but those can enter them."""
        return self._with_near(found, self.near.scores + blend(self.near)) if blend else found

    @cached_property
    def near(self) -> Near:
        """Whatever the filters, so that those change no score."""
        ids, signals = self.counts.near(self.history)
        places, sightings = torch.from_numpy(ids), self.counts.sightings[ids]
        keys = F.embedding(places.clamp(min=0).to(self.keys.device), self.keys)
        scores = keys.mul_(self.queries[:, None]).sum(2).cpu().masked_fill_(places < 0, -torch.inf)
        counts = (torch.from_numpy(each).float() for each in (sightings, self.history.lengths))
        return Near(places, signals, scores, *counts)

    def scores(self, items: Tensor, blend: Blend | None) -> Tensor:
        """`[B, N]`: what `blended` gives these N items, for users with a history."""
        scores = (self.queries @ self.keys[items.to(self.keys.device)].T).cpu()
        if blend:
            same = self.near.ids[:, None] == items[:, None]
            scores += (same * blend(self.near)[:, None]).sum(2)
        return scores

    def _best(self, queries: Tensor, keys: Tensor, k: int) -> TopK:
        seen = None if self.include_seen else self.history.jagged().to(keys.device)
        allowed = None if self.allowed is None else self.allowed.to(keys.device)
        return TopK(
            *(part.cpu() for part in top_k(queries, keys, k, exclude=seen, allowed=allowed))
        )

    def _with_near(self, found: TopK, scores: Tensor) -> TopK:
        """In NumPy, as for one user the cost is that of the calls."""
        (theirs, ids), near = (part.numpy() for part in found), self.near.ids.numpy()
        barred = near < 0 if self.allowed is None else (near < 0) | ~self.allowed.numpy()[near]
        if not self.include_seen:
            barred |= among(near, self.history.items, self.history.rows)
        theirs = np.where(among(ids, near), -np.inf, theirs)
        every = np.hstack([theirs, np.where(barred, -np.inf, scores.numpy())])
        ids, rows = np.hstack([ids, near]), np.arange(len(ids))[:, None]
        best = rows, np.lexsort((ids, -every))[:, : theirs.shape[1]]
        ids = np.where(every[best] == -np.inf, -1, ids[best])
        return TopK(torch.from_numpy(every[best]), torch.from_numpy(ids))
