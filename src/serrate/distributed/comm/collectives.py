"""The collectives of a training step. Each starts at once, and is waited for when it is needed.

Three channels keep them from queueing behind each other: splits and votes travel between hosts'
CPUs, ids for later batches have a group of their own, and rows and gradients use the default group.
Between the CPUs of one host, shared memory carries the same bytes in place of these groups.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.comm.shared_memory import Link, link_ranks
from serrate.torch_private import timeout_of

Channel = Literal["control", "ids", "rows"] | tuple[int, ...]
_CHANNELS: list[Channel] = ["control", "ids", "rows"]

_groups: "WeakKeyDictionary[Any, dict[Channel, Any]]" = WeakKeyDictionary()
_links: "WeakKeyDictionary[Any, Link | None]" = WeakKeyDictionary()


def group(channel: Channel) -> "dist.ProcessGroup":
    """A channel's group, or that of some ranks. Every rank must make the first call for each."""
    world: Any = dist.group.WORLD
    known = _groups.setdefault(world, {"rows": None})
    if channel not in known:
        timeout = timeout_of(world)  # A new group would not inherit it.
        if channel == "control":
            known[channel] = ranks.new_gloo_group(timeout)
        else:
            members = channel if isinstance(channel, tuple) else None
            known[channel] = dist.new_group(members, timeout=timeout)
    found: dist.ProcessGroup = known[channel] or world
    return found


def link() -> Link | None:
    """The shared memory of the ranks, if they can have any. Every rank must make the first call."""
    if (world := dist.group.WORLD) not in _links:
        _links[world] = link_ranks()
    return _links[world]


class AllToAll:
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
            self._sent, self._received = flat, flat.new_empty(sum(receiving))
            self._work: Any = dist.all_to_all_single(
                self._received, flat, list(receiving), list(sending), group(channel), async_op=True
            )

    def wait(self) -> Tensor:
        """What each rank sent, end to end."""
        if self._link:
            return torch.cat(self.parts())
        self._work.wait()
        if self._received.is_cuda:
            # Only this stream has waited for NCCL. The one that made them must not reuse them yet.
            for tensor in (self._sent, self._received):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return self._received

    def parts(self) -> list[Tensor]:
        """The same as one tensor a rank, which spares shared memory a copy."""
        if not self._link:
            return list(self.wait().split_with_sizes(self._receiving))
        return _finish(self._link, self._channel, self._parts, self._receiving)


def _finish(link: Link, channel: int, parts: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    link.finish(channel, parts, timeout_of(dist.group.WORLD).total_seconds())
    if [part.shape[0] for part in parts] != list(sizes):
        raise ranks.RankFailed(
            "the ranks are no longer in step, after an earlier error. Start them again."
        )
    return parts


class RowAllToAll:
    """An all-to-all of looked-up rows, whose backward pass sends their gradients back.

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
        self.gradients = GradientAllToAll(receiving, sending, gradient_dtype, gradient_scale, meet)
        self._all_to_all = AllToAll(flat.detach().to(dtype), sending, receiving, "rows")

    def wait(self) -> Tensor:
        rows: Tensor = _Received.apply(self.sent, [self._all_to_all.wait()], self.gradients)
        return rows

    def parts(self) -> list[Tensor]:
        """Each rank's rows, outside autograd. Send their gradients through `gradients`."""
        return self._all_to_all.parts()


class GradientAllToAll(NamedTuple):
    """The backward pass of a RowAllToAll. Gradients leave times `scale`, once `meet` has returned.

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
        return AllToAll(scaled, self.sending, self.receiving, "rows").wait().float()

    def send_written(self, write: Callable[[Sequence[Tensor]], None]) -> Tensor:
        """The same for the scaled float32 that `write` puts in a host tensor for each rank."""
        self.meet()
        if not (shared := link()):
            flat = torch.empty(sum(self.sending), dtype=torch.float32, device="cpu")
            write(flat.split_with_sizes(self.sending))
            return AllToAll(flat, self.sending, self.receiving, "rows").wait()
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
    def forward(
        ctx: Any, sent: Tensor, received: list[Tensor], gradients: GradientAllToAll
    ) -> Tensor:
        ctx.gradients = gradients
        return received[0].float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradients.send(gradient), None, None


class MeanAllReduce:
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
        dist.broadcast(staged.view(-1).view(torch.uint8), 0, group("control"))
        tensor.detach().copy_(staged)
    return tensor
