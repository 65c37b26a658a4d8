"""The batches in flight. While batch `i` computes, the ids of `i + 1` and the sizes of `i + 2` are
on their way. Only the training thread starts collectives, so all ranks start them in one order.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from serrate.distributed.comm.collectives import Notes
from serrate.distributed.comm.uneven_inputs import Turnout, answer_for
from serrate.distributed.tables.input_dist import Sizes
from serrate.pipeline.forwards import CopyForward, Work
from serrate.pipeline.loader import Loaded, Loader, Side, stage
from serrate.sparse.pytrees import count_rows


@dataclass
class Ticket:
    """One batch, or the end of them, with the work that is done for it."""

    loaded: Loaded
    batch: Any  # what was loaded; or, after this rank's last batch, an empty one
    rows: int  # on this rank, and with `global_rows` on all
    global_rows: int
    is_batch: bool
    works: dict[CopyForward, Work]
    sizes: Sizes | None = None  # until they have arrived
    routed: torch.Event | None = None

    def advance(self, moment: str) -> None:
        for forward, work in self.works.items():
            if forward.moment == moment and self.is_batch:
                with stage("look_up_early"):
                    forward.advance(work)


class Window:
    def __init__(
        self, loader: Loader, forwards: list[CopyForward], notes: Notes | None, device: torch.device
    ) -> None:
        self._loader, self._forwards, self._notes = loader, forwards, notes
        self._side, self._ahead, self.waited = Side(device), deque[Ticket](), 0.0
        self._turnout = Turnout(device)
        loader.resume()

    def __iter__(self) -> Iterator[Ticket]:
        started = False
        while (ticket := self.upcoming(prepare=False)).is_batch:
            self._ahead.popleft()
            if started and self._notes:  # The first forward shows where a batch keeps its features.
                self.upcoming()
            yield self.claim(ticket)
            started = True
        if self._notes:
            self._notes.send("the end of the batches").wait()
        self._turnout.raise_failure(ticket.loaded.error)

    def upcoming(self, prepare: bool = True) -> Ticket:
        """The next ticket, with its ids sent, and if `prepare` the sizes of the one after it."""
        if not self._ahead:
            self._announce()
        ticket = self._ahead[0]
        if ticket.sizes:
            with stage("send_ids"), self._side.use():
                (by_rank, sent), ticket.sizes = ticket.sizes.send_ids(), None
                ticket.is_batch, ticket.global_rows = self._turnout.count(by_rank, ticket.batch)
            for work in (work for work in ticket.works.values() if work.outbox):
                work.ids = sent.pop(0)
            ticket.batch = self._turnout.stand_in() if ticket.batch is None else ticket.batch
        if prepare and self._notes and len(self._ahead) == 1 and ticket.is_batch:
            self._announce()
        return ticket

    def claim(self, ticket: Ticket) -> Ticket:
        """Make the ticket's tensors safe to use on the stream that computes."""
        if self._side.stream:
            outboxes = [work.outbox.tensors() for work in ticket.works.values() if work.outbox]
            self._side.receive([ticket.batch, outboxes], ticket.routed)
        return ticket

    def close(self) -> None:
        # Exchanges under way need no wait: every rank has started the same ones.
        self._loader.pause([ticket.loaded for ticket in self._ahead])

    def _announce(self) -> None:
        start = time.perf_counter()
        with stage("wait_for_batch"):
            batch, copied, error = loaded = self._loader.take()
        self.waited += time.perf_counter() - start
        batch, rows = (self._turnout.stand_in(), 0) if error else (batch, count_rows(batch))
        self._ahead.append(ticket := Ticket(loaded, batch, rows, rows, not error, {}))
        if self._forwards or copied:
            with stage("route"), self._side.use():
                self._side.receive(batch, copied)
                ticket.works = {forward: forward.begin(batch) for forward in self._forwards}
                ticket.routed = self._side.mark()
        if self._notes:
            outboxes = [work.outbox for work in ticket.works.values() if work.outbox]
            ticket.sizes = Sizes(self._notes, outboxes, answer_for(rows, error))
