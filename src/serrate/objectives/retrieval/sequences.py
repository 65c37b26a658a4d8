"""Users' events as jagged rows, and what the encoder knows of their users and items."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from serrate.data.encoder import Encoder
from serrate.data.events.context import Context
from serrate.data.events.histories import Histories
from serrate.data.events.timeline import Ids
from serrate.data.values.columns import Floats, Singles
from serrate.data.values.keys import Longs
from serrate.sparse import Batch, JaggedTensor

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Sequences:
    """A row for each user, oldest first. An item is its place in the catalogue."""

    offsets: Longs
    items: Longs
    times: Floats
    weights: Singles

    @classmethod
    def of(cls, histories: Histories) -> Self:
        _, times, offsets = histories.timeline.sorted
        values = histories.sorted_values
        weights = values if len(values) else np.ones(len(times), np.float32)
        return cls(
            offsets.astype(np.int64), histories.sorted_items.astype(np.int64), times, weights
        )

    @classmethod
    def learnt(cls, histories: Histories) -> Self:
        events, count = cls.of(histories), len(histories) - histories.unlearnt
        return events.keep(histories.timeline.sorted.rows < count) if histories.unlearnt else events

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> Longs:
        return np.diff(self.offsets)

    @cached_property
    def rows(self) -> Longs:
        """The row of each event."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def ages(self) -> Longs:
        """How many events follow each in its row."""
        return self.offsets[1:][self.rows] - 1 - np.arange(len(self.items))

    def keep(self, mask: Mask) -> Self:
        return self.gather(mask, np.append(0, mask.cumsum())[self.offsets])

    def cut(self, starts: Longs, ends: Longs) -> Self:
        """A row for each span of the events."""
        offsets = np.append(0, (ends - starts).cumsum())
        places = np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1])
        return self.gather(places, offsets)

    def take(self, rows: Longs) -> Self:
        """A negative row gives an empty one."""
        return self.cut(self.offsets[np.maximum(rows, 0)], self.offsets[np.maximum(rows + 1, 0)])

    def last(self, count: int) -> Self:
        return self.cut(np.maximum(self.offsets[:-1], self.offsets[1:] - count), self.offsets[1:])

    def gather(self, events: Longs | Mask, offsets: Longs) -> Self:
        return type(self)(offsets, self.items[events], self.times[events], self.weights[events])

    def jagged(self) -> JaggedTensor:
        return JaggedTensor(torch.from_numpy(self.items), offsets=torch.from_numpy(self.offsets))


def among(ids: Longs, others: Longs, rows: Longs | None = None) -> Mask:
    """Whether each of `ids` [B, N] is among its row's `others`: [B, M], or flat with `rows`."""
    starts = np.arange(len(ids)) << 32
    pairs = ids + starts[:, None]
    known = np.sort(others + (starts[:, None] if rows is None else starts[rows]), None)
    found: Mask = known.searchsorted(pairs) < known.searchsorted(pairs, "right")
    return found


def context_of(encoder: Encoder) -> tuple[Context, Histories]:
    """A recommender's encoder has both. The items of its histories are the catalogue."""
    assert encoder.context and encoder.context.histories is not None
    return encoder.context, encoder.context.histories


def select_events(histories: Histories, kept: Mask, catalogue: Ids | None = None) -> Histories:
    """Those events, with no trace of a user who then has none. Their items are numbered as in a
    `catalogue`, which must hold them, or else afresh."""

    def used(ids: Ids, codes: NDArray[np.int32]) -> tuple[Ids, NDArray[np.int32]]:
        present = np.bincount(codes, minlength=len(ids)) > 0
        places = (present.cumsum() - 1).astype(np.int32)
        return replace(ids, texts=ids.texts.filter(present)), places[codes]

    timeline = histories.timeline.select(kept)
    users, user_codes = used(timeline.ids, timeline.codes)
    items, codes = used(histories.items, histories.item_codes[kept])
    if catalogue is not None:
        items, codes = catalogue, catalogue.find(items.keys()).astype(np.int32)[codes]
    values = histories.values[kept[: len(histories.values)]]
    unlearnt = int(np.count_nonzero(kept[len(kept) - histories.unlearnt :]))
    return Histories(replace(timeline, ids=users, codes=user_codes), items, codes, values, unlearnt)


def user_features(encoder: Encoder) -> tuple[list[str], list[int]]:
    """The sparse features and the dense columns that describe a user. The rest describe an item."""
    table = context_of(encoder)[0].tables.get("users")
    columns = set(table.columns if table else ())
    dense = [not columns.isdisjoint(f.inputs()) for f in encoder.schema.features for _ in f.dense()]
    sparse = [feature.name for feature in encoder.sparse if not columns.isdisjoint(feature.columns)]
    return sparse, np.flatnonzero(dense).tolist()


def describe_ids(encoder: Encoder, side: str, ids: pa.Array) -> Batch:
    """The features of some "users" or "items", from their ids and any side table."""
    context = context_of(encoder)[0]
    given = dict.fromkeys(context.keys.values(), pa.nulls(len(ids), pa.string()))
    batch = encoder.encode(pa.table(given | {context.key_of(side): ids}))
    keys, dense = user_features(encoder)
    if side == "items":
        keys = [key for key in encoder.keys if key not in keys]
        dense = [at for at in range(len(encoder.dense_names)) if at not in dense]
    return Batch(batch.dense_features[:, dense], batch.sparse_features.select_keys(keys))


def describe_users(encoder: Encoder, ids: pa.Array) -> Batch | None:
    return describe_ids(encoder, "users", ids) if user_features(encoder)[0] else None
