"""What ranks tell each other between steps. Without a process group, there is one rank."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from serrate.distributed.rendezvous import choose_gloo_interface
from serrate.errors import SerrateError

T = TypeVar("T")

PATIENCE = timedelta(days=1)  # for a rank that is encoding data or writing files

_patient_groups: "WeakKeyDictionary[Any, dist.ProcessGroup]" = WeakKeyDictionary()


class RankFailed(SerrateError):
    """Another rank met an error, or is gone."""


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if in_group() else 0


def world_size() -> int:
    return dist.get_world_size() if in_group() else 1


def add_up(tensor: Tensor) -> Tensor:
    """The sum of every rank's tensor."""
    if world_size() == 1:
        return tensor
    total = tensor.detach().to("cpu", copy=True)
    dist.all_reduce(total, group=_patient_group())
    return total.to(tensor.device)


def gather_tensors(tensor: Tensor) -> list[Tensor]:
    """Every rank's tensor, in rank order. They may differ in their first dimension."""
    if world_size() == 1:
        return [tensor]
    counts = torch.zeros(world_size(), dtype=torch.int64)
    counts[rank()] = len(tensor)
    counts = add_up(counts)
    padded = torch.zeros(max(1, int(counts.max())), *tensor.shape[1:], dtype=tensor.dtype)
    padded[: len(tensor)] = tensor.detach()
    parts = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(parts, padded, group=_patient_group())
    return [part[:count].to(tensor.device) for part, count in zip(parts, counts, strict=True)]


def gather(value: Any) -> list[Any]:
    """Every rank's value, in rank order, as JSON gives it back."""
    if world_size() == 1:
        return [json.loads(json.dumps(value))]
    encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(part.numpy().tobytes()) for part in gather_tensors(encoded)]


@contextmanager
def together() -> Iterator[None]:
    """Wait for every rank at the end of the block, and fail on all of them if one failed.

    The block itself must hold no collective, which a rank that had failed would never reach.
    """
    try:
        yield
    except Exception as error:
        gather(str(error) or type(error).__name__)
        raise
    for other, message in enumerate(gather(None)):
        if message is not None:
            raise RankFailed(f"rank {other} failed: {message}")


def on_first_rank(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, and return its result, which must suit JSON, on all."""
    with together():
        result = function() if rank() == 0 else None
    first: T = gather(result)[0]
    return first


def new_gloo_group(timeout: timedelta) -> dist.ProcessGroup:
    """A group of all ranks for tensors in host memory, whatever the default group runs on."""
    world: Any = dist.group.WORLD
    if "gloo" not in dist.get_backend_config():
        choose_gloo_interface(world.get_group_store(), rank(), world_size())
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    return group


def _patient_group() -> dist.ProcessGroup:
    """It still fails at once when a process dies, because that closes its connections."""
    if dist.group.WORLD not in _patient_groups:
        _patient_groups[dist.group.WORLD] = new_gloo_group(PATIENCE)
    return _patient_groups[dist.group.WORLD]
