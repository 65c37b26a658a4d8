"""The modes. Each is a collection's forward that picks up more of its work from earlier."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from serrate.distributed.tables.collections import ShardedCollection
from serrate.distributed.tables.input_dist import Ids, Outbox
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.errors import SerrateError
from serrate.pipeline.features import Stamp, find, stamp_features
from serrate.sparse.pytrees import Path, follow

# A subclass's own forward might do anything to its features, so it runs on the spot.
_KNOWN = [kind.forward for kind in (EmbeddingBagCollection, EmbeddingCollection, ShardedCollection)]


@dataclass
class Work:
    """What has been done so far with one collection's features in one batch."""

    features: Any = None
    stamp: Stamp | None = None  # of the features; None if they were not found
    outbox: Outbox | None = None
    ids: Ids | None = None
    fetched: bool = False
    lookup: Any = None
    tables: Stamp | None = None  # as they were at the end of the batch before


class CopyForward:
    """`copy`: only the batch arrives early. The other modes build on this one."""

    # When `advance` works on the next batch: "before_backward", or "after_tables" have stepped.
    moment: ClassVar[str | None] = None

    def __init__(self, name: str, collection: Any) -> None:
        self.name, self.collection, self.on_the_spot = name, collection, collection.forward
        self.sharded = isinstance(collection, ShardedCollection)
        self.keys, self.tables = collection.wiring.features, collection.tables()
        # A lookup that admits ids or moves cached rows must not run out of turn, or in vain.
        self.pure = not any(table.config.dynamic or table.config.cache for table in self.tables)
        self.pure &= not (self.sharded and any(t.placement.cache_rows for t in self.tables))
        self.path: Path | None = None  # from a batch to this collection's features
        self.batch: Any = None
        self.work, self.picked_up = Work(), False

    def wanted(self) -> bool:
        return False  # True where the mode has anything to do early for this collection.

    def begin(self, batch: object) -> Work:
        features = None if self.path is None else follow(batch, self.path)
        work = Work(features, stamp_features(features, self.keys))
        if self.sharded:
            work.outbox = self.collection.route(features if work.stamp else None)
        return work

    def advance(self, work: Work) -> None:
        """Do what is due at this mode's `moment`."""

    def settle(self, work: Work) -> None:
        """The step is over: any further change to the tables spoils an early lookup."""
        if work.lookup is not None:
            work.tables = self._stamp_tables()

    def __call__(self, features: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(features)
        if self.path is None:
            self.path = find(self.batch, features, self.keys)
        work, self.work, output = self.work, Work(), None  # A second call works on the spot.
        if work.ids or work.fetched or work.lookup is not None:
            current = work.lookup is None or work.tables == self._stamp_tables()
            matches = current and work.stamp == stamp_features(features, self.keys)
            if self.sharded:
                output = self.collection.pick_up(work.ids, work.lookup, matches)
            elif matches:
                output = self.on_the_spot(features) if work.lookup is None else work.lookup
        self.picked_up |= output is not None
        return self.on_the_spot(features) if output is None else output

    def _stamp_tables(self) -> Stamp:
        weights = [table.weight for table in self.tables]
        return Stamp(torch.is_grad_enabled(), *weights, *[w.requires_grad for w in weights])


class IdsForward(CopyForward):
    """`ids`: the ids have already reached the ranks that hold their rows."""

    def wanted(self) -> bool:
        return self.sharded


class RowsForward(IdsForward):
    """`rows`: the rows that the ids name have also been fetched into their row caches."""

    moment: ClassVar[str | None] = "before_backward"

    def wanted(self) -> bool:
        return self.sharded or any(table.cache for table in self.tables)

    def advance(self, work: Work) -> None:
        if work.ids or (work.stamp and not self.sharded):
            self.collection.prefetch(work.ids or work.features)
            work.fetched = True


class LookupForward(RowsForward):
    """`lookup`: the rows were looked up and sent as soon as the tables had taken their step."""

    moment = "after_tables"

    def wanted(self) -> bool:
        return self.pure or super().wanted()

    def advance(self, work: Work) -> None:
        if not self.pure:
            super().advance(work)
        elif work.ids:
            work.lookup = self.collection.look_up(work.ids)
        elif work.stamp and not self.sharded and self.collection.out_of_range == "raise":
            with suppress(SerrateError):  # If the model asks for it, it will fail again.
                work.lookup = self.on_the_spot(work.features)


class StaleLookupForward(LookupForward):
    """`stale_lookup`: the rows were looked up before the last batch's backward pass and step."""

    moment = "before_backward"


FORWARDS = {
    "copy": CopyForward,
    "ids": IdsForward,
    "rows": RowsForward,
    "lookup": LookupForward,
    "stale_lookup": StaleLookupForward,
}


def forwards_for(model: nn.Module, ahead: str) -> list[CopyForward]:
    known = [(name, part) for name, part in model.named_modules() if type(part).forward in _KNOWN]
    forwards = [FORWARDS[ahead](name, collection) for name, collection in known]
    return [forward for forward in forwards if forward.wanted()]


@contextmanager
def picking_up(works: Mapping[CopyForward, Work], batch: object) -> Iterator[None]:
    """For the length of one forward pass, put the mode's forward in each collection's place."""
    own = {forward: vars(forward.collection).get("forward") for forward in works}
    for forward, work in works.items():
        forward.batch, forward.work, forward.picked_up = batch, work, False
        forward.collection.forward = forward
    try:
        yield
    finally:
        for forward, replaced in own.items():
            del forward.collection.forward
            if replaced:
                forward.collection.forward = replaced
