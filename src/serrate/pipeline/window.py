"""The batches in flight. While batch `i` computes, the ids of `i + 1` and the sizes of `i + 2` are
on their way. Only the training thread starts collectives, so all ranks start them in one order.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from serrate.distributed.exchange import Notes
from serrate.distributed.messages import ENDED, FAILED, Sizes
from serrate.distributed.stand_ins import share_stand_in
from serrate.errors import SerrateError
from serrate.pipeline.forwards import CopyForward, Work
from serrate.pipeline.loader import Loaded, Loader, Side, stage
from serrate.sparse.pytrees import clone, count_rows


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


class Window:
    def __init__(
        self, loader: Loader, forwards: list[CopyForward], notes: Notes | None, device: torch.device
    ) -> None:
        self._loader, self._forwards, self._notes, self._device = loader, forwards, notes, device
        self._side, self._ahead, self.waited = Side(device), deque[Ticket](), 0.0
        self._stand_in: Any = None
        self._rows_by_rank: list[int] = []  # of the latest ticket whose sizes have arrived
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
        if not isinstance(error := ticket.loaded.error, StopIteration | None):
            raise error
        if FAILED in self._rows_by_rank:
            raise SerrateError(f"rank {self._rows_by_rank.index(FAILED)} could not load a batch.")

    def upcoming(self, prepare: bool = True) -> Ticket:
        """The next ticket, with its ids sent, and if `prepare` the sizes of the one after it."""
        if not self._ahead:
            self._announce()
        ticket = self._ahead[0]
        if ticket.sizes:
            with stage("send_ids"), self._side.use():
                self._send_ids(ticket, ticket.sizes)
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
        batch, rows = (clone(self._stand_in), 0) if error else (batch, count_rows(batch))
        self._ahead.append(ticket := Ticket(loaded, batch, rows, rows, not error, {}))
        if self._forwards or copied:
            with stage("route"), self._side.use():
                self._side.receive(batch, copied)
                ticket.works = {forward: forward.begin(batch) for forward in self._forwards}
                ticket.routed = self._side.mark()
        if self._notes:
            outboxes = [work.outbox for work in ticket.works.values() if work.outbox]
            end = ENDED if isinstance(error, StopIteration) else FAILED
            ticket.sizes = Sizes(self._notes, outboxes, end if error else rows)

    def _send_ids(self, ticket: Ticket, sizes: Sizes) -> None:
        (by_rank, sent), ticket.sizes = sizes.send_ids(), None
        for work in (work for work in ticket.works.values() if work.outbox):
            work.ids = sent.pop(0)
        self._rows_by_rank, ticket.global_rows = by_rank, sum(max(rows, 0) for rows in by_rank)
        ticket.is_batch = max(by_rank) >= 0 and FAILED not in by_rank
        if ticket.is_batch and ENDED in by_rank and self._stand_in is None:
            self._stand_in = share_stand_in(ticket.batch, by_rank, self._device)
            ticket.batch = clone(self._stand_in) if ticket.loaded.error else ticket.batch
