"""Every user's events, each stored once. A row's history is a span of them, cut when it is used."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags
from serrate.data.events.timeline import (
    Ids,
    State,
    Timeline,
    checked_codes,
    load_texts,
    store_texts,
)
from serrate.data.features.vocabulary import Ints
from serrate.data.values.columns import Floats, Singles
from serrate.data.values.compiling import kernel, prefetch_item
from serrate.data.values.keys import Keys, Longs, mixed

REACH = 1000  # How many of a user's last events are searched for an item, or for their labels.
NUMBERS = ("count", "recency", "repeats", "repeat_recency", "mean_label")  # The last needs labels.

_AHEAD = 8


@dataclass(frozen=True, eq=False)
class Histories:
    """A user's items, in stable order of time, are a span of `sorted_items`."""

    timeline: Timeline  # Of the users.
    items: Ids
    item_codes: Ints
    values: Singles  # Each event's label, which is NaN if it is not known. Empty if none is kept.
    unlearnt: int = 0  # So many of the last events are a recommender's `--valid`.

    def __len__(self) -> int:
        return len(self.timeline)

    @cached_property
    def latest(self) -> float:
        return float(self.timeline.times.max(initial=-np.inf))

    @cached_property
    def sorted_items(self) -> Ints:
        return self.item_codes[self.timeline.sorted.rows]

    @cached_property
    def sorted_values(self) -> Singles:
        return self.values[self.timeline.sorted.rows] if len(self.values) else self.values

    def recall(self, users: Keys, items: Keys, times: Floats) -> tuple[Ints, Floats]:
        """Each row's span of strictly earlier events, and its `NUMBERS`, as [N, B].

        A row with no time comes just after the latest event of all.
        """
        spans = self.timeline.before(users, times)
        numbers = np.full((len(NUMBERS), len(spans)), np.nan)
        now = np.where(np.isnan(times), self.latest, times)
        events = self.sorted_items, self.timeline.sorted.times, self.sorted_values
        _summarise(*events, spans, self.items.find(items).astype(np.int32), now, numbers)
        return spans, numbers

    def bags(self, spans: Ints, length: int, positive: bool, rows: Longs) -> Bags:
        """The table `rows` of each span's last items, or of its last `positive` ones."""
        room = int(np.minimum(spans[:, 1] - spans[:, 0], length).sum())
        ids, lengths = np.empty(room, np.int64), np.empty(len(spans), np.int64)
        events = self.sorted_items, self.sorted_values, not positive
        return Bags(ids[_cut(*events, spans, length, rows, ids, lengths) :], lengths, None)

    def followed_by(self, later: Self) -> Self:
        """Both logs' events. Where they overlap, an event that both hold counts once."""
        kept = self.timeline.times < later.timeline.times.min(initial=np.inf)
        if len(doubtful := np.flatnonzero(~kept)):
            overlapping = np.flatnonzero(later.timeline.times <= self.latest)
            ours, theirs = self._digests(doubtful), later._digests(overlapping)
            kept[doubtful] = ~np.isin(ours, theirs, kind="sort")
        items, codes = self.items.including(later.items)
        return type(self)(
            self.timeline.select(kept).followed_by(later.timeline),
            items,
            np.concatenate([self.item_codes[kept], codes.astype(np.int32)[later.item_codes]]),
            np.concatenate([self.values[kept[: len(self.values)]], later.values]),
        )

    def state(self, name: str) -> tuple[dict[str, Any], State]:
        state = self.timeline.state(name) | store_texts(f"{name}.item_ids", self.items.texts)
        state |= {f"{name}.items": self.item_codes, f"{name}.values": self.values}
        record: dict[str, Any] = {"user_type": self.timeline.ids.type, "item_type": self.items.type}
        return record | ({"unlearnt": self.unlearnt} if self.unlearnt else {}), state

    @classmethod
    def from_state(cls, name: str, record: dict[str, Any], state: State) -> Self:
        timeline = Timeline.from_state(name, record["user_type"], state)
        items = Ids(load_texts(f"{name}.item_ids", state), record["item_type"])
        codes = checked_codes(state[f"{name}.items"], items, timeline.codes.shape)
        if len(values := state[f"{name}.values"]) not in (0, len(codes)):
            raise ValueError("the stored events and their labels differ in length")
        return cls(timeline, items, codes, values, record.get("unlearnt", 0))

    def _digests(self, events: NDArray[np.integer]) -> Keys:
        users = self.timeline.ids.keys()[self.timeline.codes[events]]
        pairs = mixed(users) + self.items.keys()[self.item_codes[events]]
        digests: Keys = mixed(pairs) + self.timeline.times[events].view(np.uint64)
        return digests


@kernel
def _summarise(
    items: Ints, times: Floats, values: Singles, spans: Ints, own: Ints, now: Floats, out: Floats
) -> None:
    for row in range(len(spans)):
        coming = spans[min(row + _AHEAD, len(spans) - 1), 1]
        prefetch_item(times, coming - 1)
        for back in range(1, 64, 16):
            prefetch_item(items, coming - back)
        start, end = np.int64(spans[row, 0]), np.int64(spans[row, 1])
        first, repeats, item = max(start, end - REACH), 0, own[row]
        for at in range(first, end):
            repeats += items[np.uint64(at)] == item
        out[0, row], out[2, row] = end - start, repeats
        if start < end:
            out[1, row] = now[row] - times[end - 1]
        if repeats:
            last = end - 1
            while items[last] != item:
                last -= 1
            out[3, row] = now[row] - times[last]
        total, known = 0.0, 0
        for at in range(first, end if len(values) else first):
            if not np.isnan(values[at]):
                total, known = total + values[at], known + 1
        if known:
            out[4, row] = total / known


@kernel
def _cut(
    items: Ints,
    values: Singles,
    every: bool,
    spans: Ints,
    length: int,
    rows: Longs,
    ids: Longs,
    lengths: Longs,
) -> int:
    """Fill `ids` from its end, as a bag is found from its end. Gives where the first bag starts."""
    place = len(ids)
    for row in range(len(spans) - 1, -1, -1):
        for back in range(1, 64, 16):
            prefetch_item(items, spans[max(row - _AHEAD, 0), 1] - back)
        end, at = place, np.int64(spans[row, 1])
        first = max(spans[row, 0], at - (length if every else max(length, REACH)))
        while at > first and end - place < length:
            at -= 1
            if every or values[np.uint64(at)] > 0:
                place -= 1
                ids[np.uint64(place)] = rows[np.uint64(items[np.uint64(at)])]
        lengths[row] = end - place
    return place


_summarise.or_plainly(lambda items, times, values, spans, *_: 2 * REACH * len(spans))
_cut.or_plainly(lambda items, values, every, spans, length, *_: max(length, REACH) * len(spans))
