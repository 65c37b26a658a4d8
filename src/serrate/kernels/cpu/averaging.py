"""The moving average's update of float32 rows in host memory, in one pass."""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.caching import cached_jit
from serrate.kernels.cpu.launcher import compiled
from serrate.kernels.cpu.summing import AHEAD, OWED, TABLE, prefetch_row
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import FLOAT32, addresses
from serrate.kernels.request import Average


def arguments(weight: Tensor, average: Average) -> list[int]:
    """A `TABLE`'s last four: the kernel that its step calls first, and that one's tensors."""
    values, clocks, now = average
    if (values.shape, clocks.shape, now.shape) != (weight.shape, weight.shape[:1], ()):
        raise SerrateError("a table was resized while its weights were averaged. Fit it anew.")
    floats = addresses(weight, values, of=FLOAT32)
    return [compiled(_before_step), floats[1], *addresses(clocks, now, of=[torch.float64])]


def _before_step(address: int, count: int, scratch: int) -> int:
    table, owed = record(address, TABLE), record(scratch, OWED)
    keys, shift, width, given = (
        pointer(owed.keys, np.int64),
        owed.shift,
        table.width,
        table.arguments,
    )
    weights, values, clocks, now = given[0], given[6], given[7], pointer(given[8], np.float64)[0]
    lead, size = min(AHEAD, count), 4 * width
    for at in range(-lead, count):
        coming = keys[min(at + lead, count - 1)] >> shift
        prefetch(clocks + 8 * coming, 8)
        prefetch_row(weights + coming * size, width)
        prefetch_row(values + coming * size, width)
        if at >= 0:
            row = keys[at] >> shift
            _blend(weights + row * size, values + row * size, clocks + 8 * row, width, now)
    return 0


@cached_jit(nogil=True)
def catch_up(weights: Any, average: Any, clocks: Any, rows: Any, now: float) -> None:
    """The same for rows that have been gathered, as a cache's are."""
    for at, row in enumerate(rows):
        weight, value = np.int64(weights[at].ctypes.data), np.int64(average[row].ctypes.data)
        _blend(weight, value, np.int64(clocks[row:].ctypes.data), weights.shape[1], now)


@register_jitable(forceinline=True)
def _blend(weight: int, value: int, clock: int, width: int, now: float) -> None:
    weights, values = pointer(weight, np.float32), pointer(value, np.float32)
    elapsed, pointer(clock, np.float64)[0] = now - pointer(clock, np.float64)[0], now
    if elapsed:
        kept = np.float32(math.exp(elapsed))
        for column in range(width):
            values[column] = weights[column] + kept * (values[column] - weights[column])
