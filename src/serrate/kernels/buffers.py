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

from serrate.kernels.memory import CACHE_LINE

_SMALLEST, _LARGEST = 1 << 15, 1 << 24  # values in a block worth keeping
_KEPT = 1 << 24  # values kept in the free blocks of each size
_CPU = torch.device("cpu")

_free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
_lent: dict[int, tuple[NDArray[np.float32], object]] = {}  # by the id of the view's weak reference


def new_floats(*shape: int) -> Tensor:
    """An uninitialised float32 tensor, whose memory comes back once its last view is gone."""
    count = math.prod(shape)
    if not _SMALLEST < count <= _LARGEST:
        return torch.empty(shape, dtype=torch.float32, device=_CPU)
    size = 1 << (count - 1).bit_length()  # Few sizes; pages past `count` stay untouched.
    try:
        block = _free[size].pop()
    except IndexError:
        raw = np.empty(size + 16, np.float32)
        block = raw[-raw.ctypes.data % CACHE_LINE // 4 :][:size]
    view = block[:count].reshape(shape)
    watch = weakref.ref(view, _release)
    _lent[id(watch)] = block, watch
    return torch.from_numpy(view)


def _release(watch: object) -> None:
    block, _ = _lent.pop(id(watch))
    if len(_free[block.size]) * block.size < _KEPT:
        _free[block.size].append(block)
