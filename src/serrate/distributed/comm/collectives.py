"""The collectives of a training step. Each starts at once, and is waited for when it is needed.

Three channels keep them from queueing behind each other: sizes and votes travel between hosts'
CPUs, ids for later batches have a group of their own, and rows and gradients use the default group.
Between the CPUs of one host, shared memory carries the same bytes in place of these groups.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, reduce
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.comm.shared_memory import Link, link_ranks

Channel = Literal["notes", "ids", "rows"] | tuple[int, ...]
_CHANNELS: list[Channel] = ["notes", "ids", "rows"]

_groups: "WeakKeyDictionary[Any, dict[Channel, Any]]" = WeakKeyDictionary()
_links: "WeakKeyDictionary[Any, Link | None]" = WeakKeyDictionary()


class SharedError(ranks.RankFailed):
    """Raised on every rank at once, so there is nobody left to tell."""


def group(channel: Channel) -> "dist.ProcessGroup":
    """A channel's group, or that of some ranks. Every rank must make the first call for each."""
    world: Any = dist.group.WORLD
    known = _groups.setdefault(world, {"rows": None})
    if channel not in known:
        known[channel] = dist.new_group(
            channel if isinstance(channel, tuple) else None,
            timeout=_timeout(),
            backend="gloo" if channel == "notes" else None,
        )
    found: dist.ProcessGroup = known[channel] or world
    return found


def link() -> Link | None:
    """The shared memory of the ranks, if they can have any. Every rank must make the first call."""
    if (world := dist.group.WORLD) not in _links:
        _links[world] = link_ranks()
    return _links[world]


def _timeout() -> timedelta:
    """The user's limit on waiting for a stalled rank, which a new group would not inherit."""
    world: Any = dist.group.WORLD
    limit: timedelta = world._get_backend(world._device_types[0]).options._timeout
    return limit


class Transfer:
    """An all-to-all under way: rank `r` is sent the `r`th run of `flat`, of `sending[r]` values.

    `flat` must not change until what was received has been used.
    """

    def __init__(
        self, flat: Tensor, sending: Sequence[int], receiving: Sequence[int], channel: Channel
    ) -> None:
        self._receiving, self._link = receiving, link() if flat.is_cpu else None
        if self._link:
            self._channel = _CHANNELS.index(channel)
            self._parts = self._link.start(self._channel, flat.split_with_sizes(sending))
        else:
            self._received = flat.new_empty(sum(receiving))
            self._work: Any = dist.all_to_all_single(
                self._received, flat, list(receiving), list(sending), group(channel), async_op=True
            )

    def wait(self) -> Tensor:
        """What each rank sent, end to end."""
        if self._link:
            return torch.cat(self.parts())
        self._work.wait()
        if self._received.is_cuda:
            self._received.record_stream(torch.cuda.current_stream(self._received.device))
        return self._received

    def parts(self) -> list[Tensor]:
        """The same as one tensor a rank, which spares shared memory a copy."""
        if not self._link:
            return list(self.wait().split_with_sizes(self._receiving))
        return _finish(self._link, self._channel, self._parts, self._receiving)


def _finish(link: Link, channel: int, parts: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    link.finish(channel, parts, _timeout().total_seconds())
    if [part.shape[0] for part in parts] != list(sizes):
        raise ranks.RankFailed(
            "the ranks are no longer in step, after an earlier error. Start them again."
        )
    return parts


class Notes:
    """Short lists of numbers, from every rank to every rank.

    All notes have one size and name their topic. So ranks that have gone different ways still meet
    here, and raise, where they would otherwise wait for each other in different collectives.
    """

    def __init__(self, size: int) -> None:
        self.size, self.ranks = size, dist.get_world_size()
        self._unread: deque[Sent] = deque()

    def send_each(self, topic: str, notes: Sequence[Sequence[float]]) -> "Sent":
        code = zlib.crc32(topic.encode())
        padded = np.zeros((self.ranks, 1 + self.size))
        for row, note in zip(padded, notes, strict=True):
            row[: 1 + len(note)] = code, *note
        sizes = [1 + self.size] * self.ranks
        transfer = Transfer(torch.from_numpy(padded.ravel()), sizes, sizes, "notes")
        self._unread.append(Sent(self, topic, code, transfer))
        return self._unread[-1]

    def send(self, topic: str, number: float = 0) -> "Sent":
        return self.send_each(topic, [[number]] * self.ranks)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """After an error in the block, the other ranks raise at their next note."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, SharedError):
                with suppress(RuntimeError):  # They may be gone.
                    self.send("an error")
                self._unread.clear()
            raise

    def read_until(self, last: "Sent") -> None:
        """In order, for a rank that has raised at one note never sends the next."""
        while last in self._unread:
            sent = self._unread.popleft()
            for rank, code in enumerate(sent.received[:, 0].tolist()):
                if code != sent.code:
                    self._unread.clear()
                    raise SharedError(
                        f"rank {dist.get_rank()} reached {sent.topic}, but rank {rank} failed or"
                        " went another way. Every rank must call the same collections in the same"
                        " order, and use their outputs in its loss."
                    )


@dataclass(eq=False)
class Sent:
    notes: Notes
    topic: str
    code: int
    transfer: Transfer

    @cached_property
    def received(self) -> NDArray[np.float64]:
        return self.transfer.wait().numpy().reshape(self.notes.ranks, -1)

    def wait(self) -> NDArray[np.float64]:
        """Each rank's note, as a row."""
        self.notes.read_until(self)
        return self.received[:, 1:]

    def total(self) -> float:
        return float(self.wait()[:, 0].sum())


class RowTransfer:
    """An all-to-all of looked-up rows, whose backward pass sends their gradients home.

    With a 16-bit `dtype`, gradients travel as bfloat16: most of them would underflow float16.
    """

    def __init__(
        self,
        flat: Tensor,
        sending: Sequence[int],
        receiving: Sequence[int],
        dtype: torch.dtype,
        gradient_scale: float = 1.0,
        meet: Callable[[], object] = lambda: None,
    ) -> None:
        gradient_dtype = dtype if dtype == torch.float32 else torch.bfloat16
        self.sent = flat
        self.way_home = WayHome(receiving, sending, gradient_dtype, gradient_scale, meet)
        self._transfer = Transfer(flat.detach().to(dtype), sending, receiving, "rows")

    def wait(self) -> Tensor:
        rows: Tensor = _Received.apply(self.sent, [self._transfer.wait()], self.way_home)
        return rows

    def parts(self) -> list[Tensor]:
        """Each rank's rows, outside autograd. Their gradients are for `way_home`."""
        return self._transfer.parts()


class WayHome(NamedTuple):
    """For the gradients of received rows, which leave times `scale` once `meet` has returned.

    Autograd holds this for as long as the user keeps a loss, so it must refer to no rows.
    """

    sending: Sequence[int]
    receiving: Sequence[int]
    dtype: torch.dtype
    scale: float
    meet: Callable[[], object]

    def send(self, gradient: Tensor) -> Tensor:
        self.meet()
        scaled = (gradient * self.scale).to(self.dtype)
        return Transfer(scaled, self.sending, self.receiving, "rows").wait().float()

    def send_written(self, write: Callable[[Sequence[Tensor]], None]) -> Tensor:
        """The same for the scaled float32 that `write` puts in a host tensor for each rank."""
        self.meet()
        if not (shared := link()):
            flat = torch.empty(sum(self.sending), dtype=torch.float32, device="cpu")
            write(flat.split_with_sizes(self.sending))
            return Transfer(flat, self.sending, self.receiving, "rows").wait()
        received = torch.empty(sum(self.receiving), dtype=torch.float32, device="cpu")
        places, channel = received.split_with_sizes(self.receiving), _CHANNELS.index("rows")
        parts = [
            peer.room(count, torch.float32) if peer else place
            for peer, count, place in zip(shared.peers, self.sending, places, strict=True)
        ]
        write(parts)
        parts = _finish(shared, channel, shared.start(channel, parts), self.receiving)
        for part, place in zip(parts, places, strict=True):
            if part is not place:
                place.copy_(part)
        return received


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, received: list[Tensor], way_home: WayHome) -> Tensor:
        ctx.way_home = way_home
        return received[0].float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.way_home.send(gradient), None, None


class Mean:
    """The mean over all ranks of a flat tensor, under way. It may overwrite the tensor.

    In shared memory each rank adds up one run and hands it round. Two ranks swap the whole, which
    is no more bytes and one meeting less.
    """

    def __init__(self, flat: Tensor) -> None:
        self._flat, self._world = flat, dist.get_world_size()
        self._link, self._channel = link() if flat.is_cpu else None, _CHANNELS.index("rows")
        if self._link:
            runs = [flat] * 2 if self._world == 2 else flat.tensor_split(self._world)
            self._sizes = [len(run) for run in runs]
            self._parts = self._link.start(self._channel, runs)
        else:
            self._work: Any = dist.all_reduce(flat, async_op=True)

    def wait(self) -> Tensor:
        if not (shared := self._link):
            self._work.wait()
            return self._flat.div_(self._world)
        own = [self._sizes[dist.get_rank()]] * self._world
        mean = reduce(torch.add, _finish(shared, self._channel, self._parts, own)).div_(self._world)
        if self._world <= 2:
            return mean
        means = shared.start(self._channel, [mean] * self._world)
        return torch.cat(_finish(shared, self._channel, means, self._sizes))


def tally(*votes: int) -> list[int]:
    """`ranks.add_up` for what is asked after every step, where a meeting in gloo would show."""
    own = torch.tensor(votes, dtype=torch.int64, device="cpu")
    if not (shared := _links.get(dist.group.WORLD)):
        return ranks.add_up(own).tolist()
    parts = shared.start(len(_CHANNELS), [own] * len(shared.peers))
    shared.finish(len(_CHANNELS), parts, ranks.PATIENCE.total_seconds())
    return list(map(sum, zip(*map(Tensor.tolist, parts), strict=True)))


def sum_over_ranks(tensor: Tensor, channel: Channel = "rows") -> Tensor:
    """The sum of the tensors of all ranks, or of some; each of them must call this."""
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group(channel))
    return total


def copy_from_first_rank(tensor: Tensor) -> Tensor:
    """Overwrite `tensor` with rank 0's. This is for setting up, and goes by way of the host."""
    if ranks.world_size() > 1 and tensor.numel():
        staged = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(staged.view(-1).view(torch.uint8), 0, group("notes"))
        tensor.detach().copy_(staged)
    return tensor
