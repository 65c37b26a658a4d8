"""Between a batch's lengths and its offsets, in one pass. With short bags, torch's several passes
would take a tenth of a step."""

from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.caching import cached_jit
from serrate.kernels.intrinsics import pointer
from serrate.kernels.memory import addresses, new_integers

INTEGERS = frozenset([torch.int32, torch.int64])


def offsets_of(lengths: Tensor) -> Tensor:
    offsets = new_integers(lengths.numel() + 1, lengths.dtype)
    _sum(*addresses(lengths, offsets, of=INTEGERS), lengths.numel(), lengths.itemsize == 8)
    return offsets


def agree(lengths: Tensor, offsets: Tensor) -> bool:
    """Whether the lengths are the offsets' differences."""
    places, count = addresses(lengths, offsets, of=INTEGERS), lengths.numel()
    wide = lengths.itemsize == 8, offsets.itemsize == 8
    return offsets.numel() == count + 1 and not _differ(*places, count, *wide)


@cached_jit(nogil=True)
def _sum(lengths: int, offsets: int, count: int, wide: bool) -> None:
    if wide:
        _sum_into(pointer(lengths, np.int64), pointer(offsets, np.int64), count)
    else:
        _sum_into(pointer(lengths, np.int32), pointer(offsets, np.int32), count)


@register_jitable
def _sum_into(lengths: Any, offsets: Any, count: int) -> None:
    total = offsets[0] = 0
    for bag in range(count):
        total = offsets[bag + 1] = total + lengths[bag]


@cached_jit(nogil=True)
def _differ(lengths: int, offsets: int, count: int, wide_lengths: bool, wide_offsets: bool) -> int:
    bits = 0
    for bag in range(count):
        length = _read(offsets, bag + 1, wide_offsets) - _read(offsets, bag, wide_offsets)
        bits |= length ^ _read(lengths, bag, wide_lengths)
    return bits


@register_jitable(forceinline=True)
def _read(address: int, at: int, wide: bool) -> Any:
    return pointer(address, np.int64)[at] if wide else np.int64(pointer(address, np.int32)[at])
