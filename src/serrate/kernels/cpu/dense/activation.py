"""ReLU with dropout in one pass, and its gradient in another. No mask is stored.

Tensors are contiguous float32 matrices.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.jobs import GROUP, Job, job
from serrate.kernels.cpu.launcher import job_type
from serrate.kernels.cpu.simd import I64, LANES, VECTOR, Value, load, store
from serrate.kernels.cpu.vectors import splat
from serrate.kernels.intrinsics import pointer, record
from serrate.kernels.memory import new_floats

DROP = job_type("values rows columns block threshold seed")
GATE = job_type("gradient out gated sums rows columns block threshold")
u32 = np.uint32


def relu_dropout_job(x: Tensor, dropout: float, block: int = 0) -> Job:
    """In place. The mask is a hash of each value's position under one draw from torch's generator.

    Whatever restores that generator therefore repeats it.
    """
    (rows, columns), block = x.shape, block or GROUP
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    fields = x.data_ptr(), rows, columns, block, int(dropout * 2**32), seed
    return job(_drop, math.ceil(rows / block), *fields)


def gate_job(
    gradient: Tensor, out: Tensor, dropout: float, gated: Tensor, block: int = 0
) -> tuple[Job, Tensor]:
    """Write the gradient before ReLU and dropout, given their output. `gated` may be `gradient`.

    The tensor gets the sum of each group of rows, which does not depend on the thread count.
    """
    (rows, columns), block = out.shape, block or GROUP
    sums = new_floats(math.ceil(rows / GROUP), columns)
    addresses = gradient.data_ptr(), out.data_ptr(), gated.data_ptr(), sums.data_ptr()
    fields = *addresses, rows, columns, block, int(dropout * 2**32)
    return job(_gate, math.ceil(rows / block), *fields), sums


def _drop(address: int, part: int, _: int) -> int:
    job = record(address, DROP)
    values, scale = pointer(job.values, np.float32), _scale(job.threshold)
    start, key, threshold = u32(job.seed), u32(job.seed >> 32), u32(job.threshold)
    top, bottom = part * job.block, min((part + 1) * job.block, job.rows)
    for i in range(top * job.columns, bottom * job.columns):
        # MurmurHash3's mixing steps. Numba widens each result; the casts keep the lanes narrow.
        bits = u32(u32(u32(start + i) * u32(0x9E3779B1)) ^ key)
        bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
        bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
        value = values[i] * scale
        values[i] = np.float32(0) if (value < 0) | (bits < threshold) else value
    return 0


def _gate(address: int, part: int, _: int) -> int:
    job = record(address, GATE)
    columns, scale = job.columns, _scale(job.threshold)
    for row in range(part * job.block, min((part + 1) * job.block, job.rows)):
        offset, sums = 4 * row * columns, job.sums + 4 * (row // GROUP) * columns
        for j in range(0, columns, LANES):
            addresses = job.gradient + offset, job.out + offset, job.gated + offset, sums
            _gate_vector(addresses, 4 * j, columns - j, row % GROUP, scale)
    return 0


@intrinsic
def _gate_vector(
    _: Any, addresses: Value, offset: Value, count: Value, summed: Value, scale: Value
) -> Any:
    """LLVM would not vectorise a loop whose input and output are one array."""

    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        addresses, offset, count, summed, scale = arguments
        starts = cgutils.unpack_tuple(builder, addresses)
        gradient, out, gated, sums = (builder.add(start, offset) for start in starts)
        dead = builder.fcmp_ordered("<=", load(builder, out, count), VECTOR(None))
        value = builder.fmul(load(builder, gradient, count), splat(builder, scale, LANES))
        value = builder.select(dead, VECTOR(None), value)
        store(builder, value, gated, count)
        before = load(
            builder, sums, builder.select(builder.icmp_signed(">", summed, I64(0)), count, summed)
        )
        store(builder, builder.fadd(before, value), sums, count)

    return types.void(addresses, types.int64, types.int64, types.int64, types.float32), emit


@register_jitable(error_model="numpy")
def _scale(threshold: int) -> np.float32:
    return np.float32(2**32 / (2**32 - threshold))
