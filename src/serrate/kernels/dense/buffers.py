"""Activations in memory that is used again from step to step.

The C library hands blocks of this size back to the system when they are freed, so that each step
would otherwise fault in every page of every activation anew.
"""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST, _LARGEST = 1 << 15, 1 << 24  # values in a block worth keeping
_KEPT = 1 << 24  # values kept in the free blocks of each size

_free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)


def new_floats(*shape: int) -> Tensor:
    """An uninitialised float32 tensor, whose memory comes back once its last view is gone."""
    count = math.prod(shape)
    if not _SMALLEST < count <= _LARGEST:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    size = 1 << (count - 1).bit_length()  # Few sizes; pages past `count` stay untouched.
    try:
        block = _free[size].pop()
    except IndexError:
        block = np.empty(size + 16, np.float32)
    start = -block.__array_interface__["data"][0] % 64 // 4
    view = block[start : start + count].reshape(shape)
    weakref.finalize(view, _release, size, block).atexit = False
    return torch.from_numpy(view)


def _release(size: int, block: NDArray[np.float32]) -> None:
    if len(_free[size]) * size < _KEPT:
        _free[size].append(block)
