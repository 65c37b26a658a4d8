"""The batches in flight. While batch `i` computes, the ids of `i + 1` and the sizes of `i + 2` are
on their way. Only the training thread starts collectives, so all ranks start them in one order.
"""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from serrate.distributed.exchange import Notes
from serrate.distributed.messages import Sizes
from serrate.errors import SerrateError
from serrate.pipeline.forwards import CopyForward, Work
from serrate.pipeline.loader import Loaded, Loader, Side, stage
from serrate.sparse.pytrees import count_rows

_ENDED, _FAILED = -1, -2  # Told to the other ranks in place of a number of rows.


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
        if ticket.rows == _FAILED and ticket.loaded.error:
            raise ticket.loaded.error
        if _FAILED in ticket.rows_by_rank:
            raise SerrateError(f"rank {ticket.rows_by_rank.index(_FAILED)} could not load a batch.")
        if max(ticket.rows_by_rank) >= 0:
            raise SerrateError(
                f"rank {ticket.rows_by_rank.index(_ENDED)} ran out of batches before the others."
                " Give every rank the same number of them, with empty batches if need be."
            )

    def upcoming(self, prepare: bool = True) -> Ticket:
        """The next ticket, with its ids sent, and if `prepare` the sizes of the one after it."""
        if not self._ahead:
            self._announce()
        ticket = self._ahead[0]
        if ticket.sizes:
            self._send(ticket, ticket.sizes)
        if prepare and self._notes and len(self._ahead) == 1 and ticket.is_batch:
            self._announce()
        return ticket

    def claim(self, ticket: Ticket) -> Ticket:
        """Make the ticket's tensors safe to use on the stream that computes."""
        self._side.receive(ticket.loaded.batch, ticket.loaded.copied)
        outboxes = [work.outbox.tensors() for work in ticket.works.values() if work.outbox]
        self._side.receive(outboxes, ticket.routed)
        return ticket

    def close(self) -> None:
        # Exchanges under way need no wait: every rank has started the same ones.
        self._loader.pause([ticket.loaded for ticket in self._ahead])

    def _announce(self) -> None:
        start = time.perf_counter()
        with stage("wait_for_batch"):
            loaded = self._loader.take()
        self.waited += time.perf_counter() - start
        rows = _ENDED if isinstance(loaded.error, StopIteration) else _FAILED
        rows = rows if loaded.error else count_rows(loaded.batch)
        self._ahead.append(ticket := Ticket(loaded, rows, [rows]))
        with stage("route"), self._side.use():
            if self._notes:
                self._side.receive(loaded.batch, loaded.copied)
            ticket.works = {forward: forward.begin(loaded.batch) for forward in self._forwards}
            ticket.routed = self._side.mark()
        if self._notes:
            outboxes = [work.outbox for work in ticket.works.values() if work.outbox]
            ticket.sizes = Sizes(self._notes, outboxes, rows)

    def _send(self, ticket: Ticket, sizes: Sizes) -> None:
        with stage("send_ids"), self._side.use():
            ticket.sizes, (ticket.rows_by_rank, sent) = None, sizes.send_ids()
            works = [work for work in ticket.works.values() if work.outbox]
            for work, ids in zip(works, sent, strict=True):
                work.ids = ids
