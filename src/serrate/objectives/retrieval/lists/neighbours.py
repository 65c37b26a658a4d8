"""What counting alone can tell: which items are popular, and which go together."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from serrate.data.values.keys import Longs
from serrate.objectives.retrieval.lists.walks import (
    SIGNALS,
    Graph,
    walk_in_any_order,
    walk_in_order,
)
from serrate.objectives.retrieval.sequences import Sequences

_HISTORY = 1000  # of a user's last events, which are read
_NEAR_IN_ORDER, _NEAR = 100, 200  # items for each user
_PART = 32  # users, whom one thread takes at a time
_DAMPING = 0.3  # A neighbour's score is divided by this power of its popularity.
_SEASONS = 300  # in the log's span of time


@dataclass(frozen=True, eq=False)
class Counts:
    """Two items are neighbours if users took both; if events are `ordered`, soon after each other.

    With `repeats`, a user's own items are near too.
    """

    events: Sequences
    size: int  # of the catalogue
    ordered: bool
    repeats: bool

    @cached_property
    def sightings(self) -> Longs:
        return np.bincount(self.events.items, minlength=self.size)

    @cached_property
    def popularity(self) -> Tensor:
        """`[size, 1]`: the logarithm of each item's smoothed share of the events."""
        shares = (self.sightings + 1) / (len(self.events.items) + self.size)
        return torch.from_numpy(np.log(shares)).float()[:, None]

    def near(self, history: Sequences) -> tuple[Longs, Tensor]:
        """Ids `[B, N]`, with -1 in an empty place, and their signals: see `walks`."""
        history, graph = history.last(_HISTORY), self._graph
        ids = np.full((len(history), _NEAR_IN_ORDER if self.ordered else _NEAR), -1)
        signals = np.zeros((*ids.shape, SIGNALS), np.float32)

        def walk(start: int) -> None:
            rows, offsets = slice(start, start + _PART), history.offsets[start : start + _PART + 1]
            rest = self.repeats, ids[rows], signals[rows]
            if self.ordered:
                now = history.times[offsets[1:] - 1]
                now = np.where(np.isfinite(now), now, self._latest)
                walk_in_order(graph, offsets, history.items, now, *rest)
            else:
                walk_in_any_order(graph, offsets, history.items, *rest)

        if len(history.items) and len(history) <= _PART:
            walk(0)
        elif len(history.items):
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(walk, range(0, len(history), _PART)))
        signals[..., 0] += signals[..., -1]
        return ids, torch.from_numpy(signals)

    @cached_property
    def _latest(self) -> float:
        return float(self.events.times.max(initial=-np.inf))

    @cached_property
    def _graph(self) -> Graph:
        events = self.events
        by_item = events.items.argsort(kind="stable"), np.append(0, self.sightings.cumsum())
        damping = (self.sightings.clip(1) ** -_DAMPING).astype(np.float32)
        span = float(np.ptp(events.times)) if self.ordered and len(events.times) else 0.0
        own = events.offsets, events.rows, events.items, events.times
        return Graph(*own, *by_item, damping, span / _SEASONS or 1.0)
