"""Memory for kernels: allocating it, and taking its address."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.kernels import CACHE_LINE

HUGE = 4 << 20  # from this size up, NumPy asks Linux for huge pages
_SMALLEST, _LARGEST = 1 << 15, 1 << 24  # values in a block worth keeping
_KEPT = 1 << 24  # values kept in the free blocks of each size
_CPU = torch.device("cpu")

_free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
_lent: dict[int, tuple[NDArray[np.float32], object]] = {}  # by the id of the view's weak reference


def addresses(*tensors: Tensor | None) -> list[int]:
    """The way by which a tensor's address reaches a kernel; 0 for None.

    The caller keeps the tensors alive until the kernel has run.
    """
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def plain_floats(tensor: Tensor) -> bool:
    """Whether a kernel may take its address as that of float32 values, side by side."""
    return tensor.dtype is torch.float32 and tensor.is_contiguous()


def has_memory(tensor: Tensor) -> bool:
    """A batched or sparse tensor has none, nor do the zeros that are the gradient of `sgn`."""
    try:
        return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        return False


def addressable(gradient: Tensor) -> Tensor:
    """Contiguous, and in memory."""
    return (gradient if has_memory(gradient) else gradient.clone()).contiguous()


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised, and starting on a cache line."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size]


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but on huge pages, where reading a random row seldom misses the TLB."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < HUGE:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(aligned_bytes(size), dtype=dtype).view(tuple(shape)).detach()


def new_floats(*shape: int) -> Tensor:
    """An uninitialised float32 tensor, whose memory comes back once its last view is gone.

    The C library hands blocks of this size back to the system when they are freed, so that each
    step would otherwise fault in every page of every activation anew.
    """
    count = math.prod(shape)
    if not _SMALLEST < count <= _LARGEST:
        return torch.empty(shape, dtype=torch.float32, device=_CPU)
    size = 1 << (count - 1).bit_length()  # Few sizes; pages past `count` stay untouched.
    try:
        block = _free[size].pop()
    except IndexError:
        block = aligned_bytes(4 * size).view(np.float32)
    view = block[:count].reshape(shape)
    watch = weakref.ref(view, _release)
    _lent[id(watch)] = block, watch
    return torch.from_numpy(view)


def _release(watch: object) -> None:
    block, _ = _lent.pop(id(watch))
    if len(_free[block.size]) * block.size < _KEPT:
        _free[block.size].append(block)
