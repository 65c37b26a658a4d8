"""The collectives of a training step. Each starts at once, and is waited for when it is needed.

Three groups keep them from queueing behind each other: sizes and votes travel between hosts' CPUs,
ids for later batches have a group of their own, and rows and gradients use the default group.
"""

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from serrate.distributed import ranks

Channel = Literal["notes", "ids", "rows"] | tuple[int, ...]

_groups: "WeakKeyDictionary[Any, dict[Channel, Any]]" = WeakKeyDictionary()


class SharedError(ranks.RankFailed):
    """Raised on every rank at once, so there is nobody left to tell."""


def group(channel: Channel) -> "dist.ProcessGroup":
    """A channel's group, or that of some ranks. Every rank must make the first call for each."""
    world: Any = dist.group.WORLD
    known = _groups.setdefault(world, {"rows": None})
    if channel not in known:
        known[channel] = dist.new_group(
            channel if isinstance(channel, tuple) else None,
            # A new group would not inherit the user's limit on waiting for a stalled rank.
            timeout=world._get_backend(world._device_types[0]).options._timeout,
            backend="gloo" if channel == "notes" else None,
        )
    found: dist.ProcessGroup = known[channel] or world
    return found


class Transfer:
    """An all-to-all under way: rank `r` is sent the `r`th run of `flat`, of `sending[r]` values."""

    def __init__(
        self, flat: Tensor, sending: Sequence[int], receiving: Sequence[int], channel: Channel
    ) -> None:
        self.sending, self.receiving = list(sending), list(receiving)
        self._received = flat.new_empty(sum(receiving))
        self._work: Any = dist.all_to_all_single(
            self._received, flat, self.receiving, self.sending, group(channel), async_op=True
        )

    def wait(self) -> Tensor:
        self._work.wait()
        if self._received.is_cuda:
            self._received.record_stream(torch.cuda.current_stream(self._received.device))
        return self._received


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
        padded = torch.zeros(self.ranks, 1 + self.size, dtype=torch.float64, device="cpu")
        for row, note in zip(padded.numpy(), notes, strict=True):
            row[: 1 + len(note)] = code, *note
        sizes = [1 + self.size] * self.ranks
        transfer = Transfer(padded.view(-1), sizes, sizes, "notes")
        self._unread.append(Sent(self, topic, code, transfer))
        return self._unread[-1]

    def send(self, topic: str, number: float = 0) -> "Sent":
        return self.send_each(topic, [[number]] * self.ranks)

    def give_up(self) -> None:
        """Make the other ranks raise at their next note. This one waits for nothing."""
        with suppress(RuntimeError):  # They may be gone.
            self.send("an error")
        self._unread.clear()

    def read_until(self, last: "Sent") -> None:
        """In order, for a rank that has raised at one note never sends the next."""
        while last in self._unread:
            sent = self._unread.popleft()
            for rank, code in enumerate(sent.received()[:, 0].tolist()):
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

    def received(self) -> NDArray[np.float64]:
        return self.transfer.wait().numpy().reshape(self.notes.ranks, -1)

    def wait(self) -> NDArray[np.float64]:
        """Each rank's note, as a row."""
        self.notes.read_until(self)
        return self.received()[:, 1:]

    def total(self) -> float:
        return float(self.wait()[:, 0].sum())


class RowTransfer:
    """An all-to-all of looked-up rows, whose backward pass sends their gradients home.

    With a 16-bit `dtype`, gradients travel as bfloat16: most of them would underflow float16.
    They are multiplied by `gradient_scale` on the way.
    """

    def __init__(
        self,
        flat: Tensor,
        sending: Sequence[int],
        receiving: Sequence[int],
        dtype: torch.dtype,
        gradient_scale: float = 1.0,
    ) -> None:
        self._flat, self._gradient_scale = flat, gradient_scale
        self._transfer = Transfer(flat.detach().to(dtype), sending, receiving, "rows")

    def wait(self) -> Tensor:
        sending, receiving = self._transfer.sending, self._transfer.receiving
        received, scale = self._transfer.wait(), self._gradient_scale
        dtype = torch.float32 if received.dtype == torch.float32 else torch.bfloat16

        def send_home(gradient: Tensor) -> Tensor:
            home = Transfer(gradient.to(dtype).contiguous(), receiving, sending, "rows")
            return home.wait().float().mul_(scale)

        rows: Tensor = _Received.apply(self._flat, [received], send_home)
        return rows


class _Received(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, sent: Tensor, received: list[Tensor], send_home: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.send_home = send_home
        return received[0].float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.send_home(gradient), None, None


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
