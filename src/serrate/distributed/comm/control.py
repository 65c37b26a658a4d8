"""The control channel: splits and votes, which also show that the ranks are still in step."""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from serrate.distributed.comm.collectives import AllToAll
from serrate.distributed.ranks import RankFailed

_HEAD = 3  # numbers before a message's own: its topic's code, and a `Poll`'s two votes


class SharedError(RankFailed):
    """Raised on every rank at once, so there is nobody left to tell."""


@dataclass
class Poll:
    """What this rank asks for between steps, and whether any rank had when this step began.

    It travels with a batch's splits, and so costs no collective of its own.
    """

    asks_to_stop: bool = False
    asks_to_meet: bool = False
    stopped: bool = False
    meeting: bool = False


class ControlChannel:
    """Short lists of numbers, from every rank to every rank.

    All messages have one size and name their topic. So ranks that have gone different ways still
    meet here, and raise, where they would otherwise wait for each other in different collectives.
    """

    def __init__(self, size: int) -> None:
        self.size, self.ranks = size, dist.get_world_size()
        self._unread: deque[ControlMessage] = deque()
        self._votes = False, False
        self._latest: ControlMessage | None = None

    def send_each(self, topic: str, by_rank: Sequence[Sequence[float]]) -> "ControlMessage":
        code = zlib.crc32(topic.encode())
        padded = np.zeros((self.ranks, _HEAD + self.size))
        for row, numbers in zip(padded, by_rank, strict=True):
            row[: _HEAD + len(numbers)] = code, *self._votes, *numbers
        splits = [_HEAD + self.size] * self.ranks
        all_to_all = AllToAll(torch.from_numpy(padded.ravel()), splits, splits, "control")
        self._latest = ControlMessage(self, topic, code, all_to_all)
        self._unread.append(self._latest)
        return self._latest

    def send(self, topic: str, number: float = 0) -> "ControlMessage":
        return self.send_each(topic, [[number]] * self.ranks)

    @contextmanager
    def polling(self, poll: Poll) -> Iterator[None]:
        """Fill in the poll from a message that is sent in this block, if there is one."""
        self._votes, self._latest = (poll.asks_to_stop, poll.asks_to_meet), None
        yield
        message = self._latest or self.send("a poll")
        message.wait()
        poll.stopped, poll.meeting = (bool(votes.any()) for votes in message.received.T[1:_HEAD])

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """After an error in the block, the other ranks raise at their next message."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SharedError):
                with suppress(RuntimeError):  # They may be gone.
                    self.send("an error")
                self._unread.clear()
            raise

    def read_until(self, last: "ControlMessage") -> None:
        """In order, for a rank that has raised at one message never sends the next."""
        while last in self._unread:
            message = self._unread.popleft()
            for rank, code in enumerate(message.received[:, 0].tolist()):
                if code != message.code:
                    self._unread.clear()
                    raise SharedError(
                        f"rank {dist.get_rank()} reached {message.topic}, but rank {rank} failed or"
                        " went another way. Every rank must call the same collections in the same"
                        " order, and use their outputs in its loss."
                    )


@dataclass(eq=False)
class ControlMessage:
    channel: ControlChannel
    topic: str
    code: int
    all_to_all: AllToAll

    @cached_property
    def received(self) -> NDArray[np.float64]:
        return self.all_to_all.wait().numpy().reshape(self.channel.ranks, -1)

    def wait(self) -> NDArray[np.float64]:
        """Each rank's numbers, as a row."""
        self.channel.read_until(self)
        return self.received[:, _HEAD:]

    def total(self) -> float:
        return float(self.wait()[:, 0].sum())
