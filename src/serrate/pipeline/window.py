"""The batches in flight. While batch `i` computes, the ids of `i + 1` and the splits of `i + 2` are
on their way. Only the training thread starts collectives, so all ranks start them in one order.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from serrate.distributed.comm.control import ControlChannel, Poll
from serrate.distributed.comm.uneven_inputs import UnevenInputs, status_of
from serrate.distributed.tables.input_dist import SplitsAllToAll
from serrate.pipeline.forwards import PipelinedForward, Work
from serrate.pipeline.loader import AS_IT_IS, Loaded, Loader, SideStream, stage
from serrate.sparse.pytrees import count_rows


@dataclass
class PendingBatch:
    """One batch, or the end of them, with the work that is done for it."""

    loaded: Loaded
    batch: Any  # what was loaded; or, after this rank's last batch, an empty one
    rows: int  # on this rank, and with `global_rows` on all
    global_rows: int
    is_batch: bool
    works: dict[PipelinedForward, Work]
    splits: SplitsAllToAll | None = None  # until they have arrived
    routed: torch.Event | None = None

    def advance(self, moment: str) -> None:
        for forward, work in self.works.items():
            if forward.moment == moment and self.is_batch:
                with stage("look_up_early"):
                    forward.advance(work)


class Window:
    def __init__(
        self,
        loader: Loader,
        forwards: list[PipelinedForward],
        control: ControlChannel | None,
        device: torch.device,
        poll: Poll | None = None,
    ) -> None:
        self._loader, self._forwards, self._control = loader, forwards, control
        self._side, self._ahead, self.waited = SideStream(device), deque[PendingBatch](), 0.0
        self._uneven, self._poll = UnevenInputs(device), poll
        loader.resume()

    def __iter__(self) -> Iterator[PendingBatch]:
        started = False
        while (pending := self.upcoming(prepare=False)).is_batch:
            self._ahead.popleft()
            if started and self._control:  # The first forward shows where the features are.
                with self._control.polling(self._poll) if self._poll else AS_IT_IS:
                    self.upcoming()
                if self._poll and self._poll.stopped:
                    self._ahead.appendleft(pending)
                    return
            yield self.claim(pending)
            started = True
        if self._control:
            self._control.send("the end of the batches").wait()
        self._uneven.raise_failure(pending.loaded.error)

    def upcoming(self, prepare: bool = True) -> PendingBatch:
        """The next batch, with its ids sent, and if `prepare` the splits of the one after it."""
        if not self._ahead:
            self._announce()
        pending = self._ahead[0]
        if pending.splits:
            with stage("send_ids"), self._side.use():
                (by_rank, sent), pending.splits = pending.splits.send_ids(), None
                pending.is_batch, pending.global_rows = self._uneven.count(by_rank, pending.batch)
            for work in (work for work in pending.works.values() if work.context):
                work.ids = sent.pop(0)
            pending.batch = self._uneven.empty_batch() if pending.batch is None else pending.batch
        if prepare and self._control and len(self._ahead) == 1 and pending.is_batch:
            self._announce()
        return pending

    def claim(self, pending: PendingBatch) -> PendingBatch:
        """Make the batch's tensors safe to use on the stream that computes."""
        if self._side.stream:
            contexts = [work.context.tensors() for work in pending.works.values() if work.context]
            self._side.receive([pending.batch, contexts], pending.routed)
        return pending

    def close(self) -> None:
        # Exchanges under way need no wait: every rank has started the same ones.
        self._loader.pause([pending.loaded for pending in self._ahead])

    def _announce(self) -> None:
        start = time.perf_counter()
        with stage("wait_for_batch"):
            batch, copied, error = loaded = self._loader.take()
        self.waited += time.perf_counter() - start
        batch, rows = (self._uneven.empty_batch(), 0) if error else (batch, count_rows(batch))
        self._ahead.append(pending := PendingBatch(loaded, batch, rows, rows, not error, {}))
        if self._forwards or copied:
            with stage("route"), self._side.use():
                self._side.receive(batch, copied)
                pending.works = {forward: forward.begin(batch) for forward in self._forwards}
                pending.routed = self._side.mark()
        if self._control:
            contexts = [work.context for work in pending.works.values() if work.context]
            pending.splits = SplitsAllToAll(self._control, contexts, status_of(rows, error))
