"""The batches in flight. While batch `i` computes, the ids of `i + 1` and the sizes of `i + 2` are
on their way. Only the training thread starts collectives, so all ranks start them in one order.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from serrate.distributed.exchange import Notes
from serrate.distributed.messages import ENDED, FAILED, Sizes, require_same_end
from serrate.pipeline.forwards import CopyForward, Work
from serrate.pipeline.loader import Loaded, Loader, Side, stage
from serrate.sparse.pytrees import count_rows


@dataclass
class Ticket:
    """One batch, or the end of them, with the work that is done for it."""

    loaded: Loaded
    rows: int
    rows_by_rank: list[int]
    works: dict[CopyForward, Work] = field(default_factory=dict)
    sizes: Sizes | None = None  # until they have arrived
    routed: torch.Event | None = None

    @property
    def is_batch(self) -> bool:
        return min(self.rows_by_rank) >= 0


class Window:
    def __init__(
        self, loader: Loader, forwards: list[CopyForward], notes: Notes | None, device: torch.device
    ) -> None:
        self._loader, self._forwards, self._notes = loader, forwards, notes
        self._side, self._ahead, self.waited = Side(device), deque[Ticket](), 0.0
        loader.resume()

    def __iter__(self) -> Iterator[Ticket]:
        started = False
        while (ticket := self.upcoming(prepare=False)).is_batch:
            self._ahead.popleft()
            if started:  # The first forward shows where a batch keeps its features.
                self.upcoming()
            yield self.claim(ticket)
            started = True
        if self._notes:
            self._notes.send("the end of the batches").wait()
        if ticket.rows == FAILED and ticket.loaded.error:
            raise ticket.loaded.error
        require_same_end(ticket.rows_by_rank)

    def upcoming(self, prepare: bool = True) -> Ticket:
        """The next ticket, with its ids sent, and if `prepare` the sizes of the one after it."""
        if not self._ahead:
            self._announce()
        ticket = self._ahead[0]
        if ticket.sizes:
            with stage("send_ids"), self._side.use():
                (ticket.rows_by_rank, sent), ticket.sizes = ticket.sizes.send_ids(), None
            for work in (work for work in ticket.works.values() if work.outbox):
                work.ids = sent.pop(0)
        if prepare and self._notes and len(self._ahead) == 1 and ticket.is_batch:
            self._announce()
        return ticket

    def claim(self, ticket: Ticket) -> Ticket:
        """Make the ticket's tensors safe to use on the stream that computes."""
        if self._side.stream:
            outboxes = [work.outbox.tensors() for work in ticket.works.values() if work.outbox]
            self._side.receive([ticket.loaded.batch, outboxes], ticket.routed)
        return ticket

    def close(self) -> None:
        # Exchanges under way need no wait: every rank has started the same ones.
        self._loader.pause([ticket.loaded for ticket in self._ahead])

    def _announce(self) -> None:
        start = time.perf_counter()
        with stage("wait_for_batch"):
            loaded = self._loader.take()
        self.waited += time.perf_counter() - start
        rows = ENDED if isinstance(loaded.error, StopIteration) else FAILED
        rows = rows if loaded.error else count_rows(loaded.batch)
        self._ahead.append(ticket := Ticket(loaded, rows, [rows]))
        with stage("route"), self._side.use():
            self._side.receive(loaded.batch, loaded.copied)
            ticket.works = {forward: forward.begin(loaded.batch) for forward in self._forwards}
            ticket.routed = self._side.mark()
        if self._notes:
            outboxes = [work.outbox for work in ticket.works.values() if work.outbox]
            ticket.sizes = Sizes(self._notes, outboxes, rows)
