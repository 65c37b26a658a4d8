"""Storage for tables and their optimizer state."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CACHE_LINE = 64
HUGE = 4 << 20  # from this size up, NumPy asks Linux for huge pages


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but on huge pages, where reading a random row seldom misses the TLB."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < HUGE:
        return torch.empty(shape, dtype=dtype, device=device)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    aligned = raw[-raw.ctypes.data % CACHE_LINE :][:size]
    return torch.frombuffer(aligned, dtype=dtype).view(tuple(shape)).detach()


def plain_floats(tensor: Tensor) -> bool:
    """Whether a kernel may take its address as that of float32 values, side by side."""
    return tensor.dtype is torch.float32 and tensor.is_contiguous()


def addressable(gradient: Tensor) -> Tensor:
    """Contiguous, and in memory: the gradient of a step such as `sgn` is zeros that have none."""
    return (gradient.clone() if gradient._is_zerotensor() else gradient).contiguous()
