"""The modes. Each is a collection's forward that picks up more of its work from earlier."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from serrate.distributed.collections import ShardedCollection
from serrate.distributed.messages import Ids, Outbox
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.errors import SerrateError
from serrate.pipeline.features import Path, Stamp, find, follow, stamp_features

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
        self.keys = collection.wiring.features
        # A lookup that admits ids or moves cached rows must not run out of turn, or in vain.
        self.pure = not any(t.config.dynamic or t.cache for t in collection.tables())
        self.path: Path | None = None  # from a batch to this collection's features
        self.batch: Any = None
        self.work, self.picked_up = Work(), False

    def wanted(self) -> bool:
        """Whether this mode has anything to do early for the collection."""
        return False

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
            return torch.compiler.disable(self._forward)(features)
        return self._forward(features)

    def _forward(self, features: Any) -> Any:
        if self.path is None:
            self.path = find(self.batch, features, self.keys)
        work, self.work = self.work, Work()  # A second call does its work on the spot.
        if work.ids or work.fetched or work.lookup is not None:
            current = work.lookup is None or work.tables == self._stamp_tables()
            matches = current and work.stamp == stamp_features(features, self.keys)
            if (output := self._pick_up(work, matches)) is not None:
                self.picked_up = True
                return output
        return self.on_the_spot(features)

    def _pick_up(self, work: Work, matches: bool) -> Any:
        """Finish the early work, or return None unless it is of use on every rank."""
        if not self.sharded:
            if matches and work.lookup is None:
                return self.on_the_spot(work.features)
            return work.lookup if matches else None
        topic = f"a lookup in collection {self.collection.number} that was started early"
        misses, lookup = self.collection.replicas.notes.send(topic, not matches), work.lookup
        if lookup is None and (self.pure or not misses.total()):
            lookup = self.collection.look_up(work.ids)  # The vote travels meanwhile.
        return None if misses.total() else self.collection.finish(lookup)

    def _stamp_tables(self) -> Stamp:
        weights = [table.weight for table in self.collection.tables()]
        return Stamp(torch.is_grad_enabled(), *weights, *[w.requires_grad for w in weights])


class IdsForward(CopyForward):
    """`ids`: the ids have already reached the ranks that hold their rows."""

    def wanted(self) -> bool:
        return self.sharded


class RowsForward(IdsForward):
    """`rows`: the rows that the ids name have also been fetched into their row caches."""

    moment: ClassVar[str | None] = "before_backward"

    def wanted(self) -> bool:
        return self.sharded or any(table.cache for table in self.collection.tables())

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
