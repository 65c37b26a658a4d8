"""A collection's forward in the pipeline: it picks up the work that its mode started early."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from serrate.distributed.tables.collections import ShardedLookup
from serrate.distributed.tables.input_dist import IdsAllToAll, LookupContext
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.errors import SerrateError
from serrate.pipeline.features import Fingerprint, find, fingerprint_of
from serrate.sparse.pytrees import Path, follow

# When each mode works on the next batch's rows: before backward, or after the tables have stepped.
MOMENTS = {
    "copy": None,  # Only the batch arrives early.
    "ids": None,  # Its ids also reach the ranks that hold their rows.
    "rows": "before_backward",  # Those rows are also fetched into their row caches.
    "lookup": "after_tables",  # They are also looked up and sent.
    "stale_lookup": "before_backward",  # The same, but one update too soon.
}
# A subclass's own forward might do anything to its features, so it runs on the spot.
_KNOWN = EmbeddingBagCollection.forward, EmbeddingCollection.forward


@dataclass
class Work:
    """What has been done so far with one collection's features in one batch."""

    features: Any = None
    fingerprint: Fingerprint | None = None  # of the features; None if they were not found
    context: LookupContext | None = None
    ids: IdsAllToAll | None = None
    fetched: bool = False
    lookup: Any = None
    tables: Fingerprint | None = None  # as they were at the end of the batch before


class PipelinedForward:
    def __init__(self, name: str, collection: Any, ahead: str) -> None:
        self.name, self.collection, self.on_the_spot = name, collection, collection.forward
        self.sharded: ShardedLookup | None = collection.sharded_lookup
        self.keys, self.tables = collection.wiring.features, collection.tables()
        self.moment = MOMENTS[ahead]
        # A lookup that admits ids or moves cached rows must not run out of turn, or in vain.
        pure = not any(table.config.dynamic or table.config.cache for table in self.tables)
        pure &= not (self.sharded and any(table.placement.cache_rows for table in self.tables))
        self._looks_up = pure and ahead.endswith("lookup")
        fetches = self.moment and any(table.cache for table in self.tables)
        self.wanted = ahead != "copy" and bool(self.sharded or fetches or self._looks_up)
        self.path: Path | None = None  # from a batch to this collection's features
        self.batch: Any = None
        self.work, self.picked_up = Work(), False

    def begin(self, batch: object) -> Work:
        features = None if self.path is None else follow(batch, self.path)
        work = Work(features, fingerprint_of(features, self.keys))
        if self.sharded:
            work.context = self.sharded.route(
                self.collection, features if work.fingerprint else None
            )
        return work

    def advance(self, work: Work) -> None:
        """Do what is due at this mode's `moment`."""
        if self.sharded:
            if work.ids and self._looks_up:
                work.lookup = self.sharded.look_up(work.ids)
            elif work.ids:
                self.sharded.prefetch(work.ids)
        elif work.fingerprint and not self._looks_up:
            self.collection.prefetch(work.features)
            work.fetched = True
        elif work.fingerprint and self.collection.out_of_range == "raise":
            with suppress(SerrateError):  # If the model asks for it, it will fail again.
                work.lookup = self.on_the_spot(work.features)

    def settle(self, work: Work) -> None:
        """The step is over: any further change to the tables spoils an early lookup."""
        if work.lookup is not None:
            work.tables = self._tables_now()

    def __call__(self, features: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(features)
        if self.path is None:
            self.path = find(self.batch, features, self.keys)
        work, self.work, output = self.work, Work(), None  # A second call works on the spot.
        if work.ids or work.fetched or work.lookup is not None:
            current = work.lookup is None or work.tables == self._tables_now()
            matches = current and work.fingerprint == fingerprint_of(features, self.keys)
            if self.sharded and work.ids:
                output = self.sharded.pick_up(work.ids, work.lookup, matches)
            elif matches:
                output = self.on_the_spot(features) if work.lookup is None else work.lookup
        self.picked_up |= output is not None
        return self.on_the_spot(features) if output is None else output

    def _tables_now(self) -> Fingerprint:
        weights = [table.weight for table in self.tables]
        return Fingerprint(torch.is_grad_enabled(), *weights, *[w.requires_grad for w in weights])


def forwards_for(model: nn.Module, ahead: str) -> list[PipelinedForward]:
    known = [(name, part) for name, part in model.named_modules() if type(part).forward in _KNOWN]
    forwards = [PipelinedForward(name, collection, ahead) for name, collection in known]
    return [forward for forward in forwards if forward.wanted]


@contextmanager
def picking_up(works: Mapping[PipelinedForward, Work], batch: object) -> Iterator[None]:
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
