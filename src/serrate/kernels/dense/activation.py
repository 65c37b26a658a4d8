"""ReLU with dropout in one pass, and its gradient in another. No mask is stored.

Tensors are contiguous float32 matrices.
"""

import math

import numpy as np
import torch
from torch import Tensor

from serrate.kernels.cpu.launcher import job_type
from serrate.kernels.cpu.pointers import pointer, record
from serrate.kernels.dense.buffers import new_floats
from serrate.kernels.dense.jobs import run

VALUES, ROWS = 1 << 14, 128  # in a part; fixed, so that sums do not depend on the thread count
DROP = job_type("values count seed threshold", "scale")
GATE = job_type("gradient out gated sums rows columns", "scale")
u32 = np.uint32


def relu_dropout_(x: Tensor, dropout: float) -> Tensor:
    """The mask is a hash of each value's position under one draw from torch's generator.

    Whatever restores that generator therefore repeats it.
    """
    seed, count = int(torch.randint(1 << 62, (), device="cpu")), x.numel()
    fields = x.data_ptr(), count, seed, int(dropout * 2**32), 1 / (1 - dropout)
    run(_drop, DROP, math.ceil(count / VALUES), *fields)
    return x


def gate(gradient: Tensor, out: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    """The gradient before `relu_dropout_`, given its output, and that gradient's sum over rows."""
    rows, columns = out.shape
    gated, sums = new_floats(rows, columns), out.new_zeros(math.ceil(rows / ROWS), columns)
    addresses = (tensor.data_ptr() for tensor in (gradient, out, gated, sums))
    run(_gate, GATE, len(sums), *addresses, rows, columns, 1 / (1 - dropout))
    return gated, sums.sum(0)


def _drop(address: int, part: int, _: int) -> int:
    job = record(address, DROP)
    values, scale = pointer(job.values, np.float32), np.float32(job.scale)
    start, key, threshold = u32(job.seed), u32(job.seed >> 32), u32(job.threshold)
    for i in range(part * VALUES, min((part + 1) * VALUES, job.count)):
        # MurmurHash3's mixing steps. Numba widens each result; the casts keep the lanes narrow.
        bits = u32(u32(u32(start + i) * u32(0x9E3779B1)) ^ key)
        bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
        bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
        value = values[i] * scale
        values[i] = np.float32(0) if (value < 0) | (bits < threshold) else value
    return 0


def _gate(address: int, part: int, _: int) -> int:
    job = record(address, GATE)
    gradient, out = pointer(job.gradient, np.float32), pointer(job.out, np.float32)
    gated, columns, scale = pointer(job.gated, np.float32), job.columns, np.float32(job.scale)
    sums = pointer(job.sums + 4 * part * columns, np.float32)
    for row in range(part * ROWS, min((part + 1) * ROWS, job.rows)):
        for column in range(columns):
            i = row * columns + column
            value = gradient[i] * scale
            value = np.float32(0) if out[i] <= 0 else value
            gated[i] = value
            sums[column] += value
    return 0
