"""What counting alone can tell: which items are popular, and which go together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from serrate.data.features.vocabulary import Ints
from serrate.data.values.columns import Singles
from serrate.data.values.keys import Longs
from serrate.kernels.caching import cached_jit
from serrate.objectives.retrieval.sequences import Sequences

_CELLS, _LEAST, _MOST = 1 << 24, 10, 100  # in the table of neighbours, and for each item
_SIGHTINGS = 1000  # An item's neighbours come from no more of its events than this.
_NEAR = 200  # items for each user
_ORDERED_REACH, _REACH = 20, 500  # events on either side of one, with times and without
_DECAY, _REPEAT_DECAY = 0.7, 0.995  # of an event's say, with each later one
_DAMPING = 0.3  # A neighbour's score is divided by this power of its popularity.


@dataclass(frozen=True, eq=False)
class Counts:
    """Two items are neighbours if users took both; if events are `ordered`, soon after each other.

    With `repeats`, a user's own items are near too.
    """

    events: Sequences
    size: int  # of the catalogue
    ordered: bool
    repeats: bool
    counted: tuple[Ints, Singles] | None = None  # the `table`, perhaps of fewer items

    @cached_property
    def sightings(self) -> Longs:
        return np.bincount(self.events.items, minlength=self.size)

    @cached_property
    def popularity(self) -> Tensor:
        """`[size, 1]`: the logarithm of each item's smoothed share of the events."""
        shares = (self.sightings + 1) / (len(self.events.items) + self.size)
        return torch.from_numpy(np.log(shares)).float()[:, None]

    def near(self, history: Sequences) -> tuple[Tensor, Tensor]:
        """Scores of at most 1 and ids, `[B, N]` in no order, with 0 and -1 in an empty place."""
        history, scores = history.last(_SIGHTINGS), np.zeros((len(history), _NEAR), np.float32)
        ids = np.full(scores.shape, -1, np.int32)
        says = (_DECAY if self.ordered else 1.0) ** history.ages
        own = _REPEAT_DECAY**history.ages if self.repeats else np.empty(0)
        weights = says.astype(np.float32), own.astype(np.float32)
        _spread(history.offsets, history.items, *weights, *self.table, ids, scores)
        scores /= scores.max(1, initial=1e-30, keepdims=True)
        return torch.from_numpy(scores), torch.from_numpy(ids).long()

    @cached_property
    def table(self) -> tuple[Ints, Singles]:
        """Each item's neighbours, and their shares."""
        if self.counted:
            (ids, scores), more = self.counted, ((0, self.size - len(self.counted[0])), (0, 0))
            padded = len(ids) < self.size
            return (
                (np.pad(ids, more, constant_values=-1), np.pad(scores, more))
                if padded
                else self.counted
            )
        events, reach = self.events, _ORDERED_REACH if self.ordered else _REACH
        gaps = np.arange(-reach, reach + 1)
        closeness = np.where(gaps < 0, 0.5, 1) / np.maximum(abs(gaps), 1) ** self.ordered
        shape = self.size, min(max(_CELLS // self.size, _LEAST), _MOST)
        ids, scores = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        by_item = events.items.argsort(kind="stable"), np.append(0, self.sightings.cumsum())
        scales = closeness.astype(np.float32), (self.sightings.clip(1) ** -_DAMPING).astype("f4")
        _count(events.offsets, events.rows, events.items, *by_item, *scales, ids, scores)
        scores /= scores.sum(1, keepdims=True).clip(1e-30)
        return ids, scores


@cached_jit(nogil=True)  # type: ignore[untyped-decorator]
def _count(
    offsets: Longs,
    users: Longs,
    items: Longs,
    order: Longs,
    bounds: Longs,
    closeness: Singles,
    damping: Singles,
    ids: Ints,
    scores: Singles,
) -> None:
    """A walk from each item to its users, and on to their other items."""
    sums, touched = np.zeros(len(ids), np.float32), np.empty(len(ids), np.int32)
    reach = len(closeness) // 2
    for item in range(len(ids)):
        count, first, last = 0, bounds[item], bounds[item + 1]
        for at in order[first : last : (last - first) // _SIGHTINGS + 1]:
            low, high = max(offsets[users[at]], at - reach), min(offsets[users[at] + 1], at + reach)
            share = np.float32(1 / (high - low))
            for other in range(low, high):
                near = items[other]
                if near != item:
                    if not sums[near]:
                        touched[count], count = near, count + 1
                    sums[near] += share * closeness[other - at + reach] * damping[near]
        _move_best(sums, touched[:count], ids[item], scores[item])


@cached_jit(nogil=True)  # type: ignore[untyped-decorator]
def _spread(
    offsets: Longs,
    items: Longs,
    says: Singles,
    own: Singles,
    neighbours: Ints,
    shares: Singles,
    ids: Ints,
    scores: Singles,
) -> None:
    """Sum the neighbours of each row's items. The items themselves get their `own`, or nothing."""
    sums, touched = np.zeros(len(shares), np.float32), np.empty(len(shares), np.int32)
    for row in range(len(ids)):
        count, first, last = 0, offsets[row], offsets[row + 1]
        for at in range(first, last):
            for place in range(shares.shape[1] if says[at] > 1e-6 else 0):
                near = neighbours[items[at], place]
                if near >= 0:
                    if not sums[near]:
                        touched[count], count = near, count + 1
                    sums[near] += says[at] * shares[items[at], place]
        scale = says[first:last].sum() / max(own[first:last].sum(), 1)
        for at in range(first, last):
            if len(own) and not sums[items[at]]:
                touched[count], count = items[at], count + 1
            sums[items[at]] = sums[items[at]] + scale * own[at] if len(own) else 0
        _move_best(sums, touched[:count], ids[row], scores[row])


@cached_jit(nogil=True)  # type: ignore[untyped-decorator]
def _move_best(sums: Singles, touched: Ints, ids: Ints, scores: Singles) -> None:
    """Keep the highest of the `touched` sums in a heap, and clear them all."""
    for item in touched:
        score, sums[item], at = sums[item], 0, 0
        if score > scores[0]:
            while 2 * at + 1 < len(ids):
                child = 2 * at + 1
                child += child + 1 < len(ids) and scores[child + 1] < scores[child]
                if scores[child] >= score:
                    break
                ids[at], scores[at], at = ids[child], scores[child], child
            ids[at], scores[at] = item, score
