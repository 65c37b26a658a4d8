"""ReLU with dropout in one pass, and its gradient in another. No mask is stored.

Tensors are contiguous float32 matrices.
"""

import math

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.launcher import Job, job, job_type, run
from serrate.kernels.cpu.simd import VECTOR, VLEN, load, splat, store
from serrate.kernels.intrinsics import I64, Builder, Value, llvm_function, pointer, record
from serrate.kernels.memory import addresses, new_floats

GROUP = 32  # rows whose gradients are summed together
FORWARD = job_type("values rows columns block threshold seed")
BACKWARD = job_type("gradient out gated sums rows columns block threshold")
u32 = np.uint32


def relu_dropout(x: Tensor, dropout: float) -> Tensor:
    out = x.clone(memory_format=torch.contiguous_format)
    run([relu_dropout_job(out, dropout)])
    return out


def relu_gradient(gradient: Tensor, out: Tensor, dropout: float) -> Tensor:
    gated = new_floats(*out.shape)
    step, _sums = relu_gradient_job(gradient, out, dropout, gated)  # Kept until it has run.
    run([step])
    return gated


def relu_dropout_job(x: Tensor, dropout: float, block: int = 0) -> Job:
    """In place. The mask is a hash of each value's position under one draw from torch's generator.

    Whatever restores that generator therefore repeats it.
    """
    (rows, columns), block = x.shape, block or GROUP
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    fields = *addresses(x), rows, columns, block, int(dropout * 2**32), seed
    return job(_forward, math.ceil(rows / block), *fields)


def relu_gradient_job(
    gradient: Tensor, out: Tensor, dropout: float, gated: Tensor, block: int = 0
) -> tuple[Job, Tensor]:
    """Write the gradient before ReLU and dropout, given their output. `gated` may be `gradient`.

    The tensor gets the sum of each group of rows, which does not depend on the thread count.
    """
    (rows, columns), block = out.shape, block or GROUP
    sums = new_floats(math.ceil(rows / GROUP), columns)
    fields = *addresses(gradient, out, gated, sums), rows, columns, block, int(dropout * 2**32)
    return job(_backward, math.ceil(rows / block), *fields), sums


def _forward(address: int, part: int, _: int) -> int:
    job = record(address, FORWARD)
    values, scale = pointer(job.values, np.float32), _scale(job.threshold)
    start, key, threshold = u32(job.seed), u32(job.seed >> 32), u32(job.threshold)
    top, bottom = part * job.block, min((part + 1) * job.block, job.rows)
    for i in range(top * job.columns, bottom * job.columns):
        # MurmurHash3's mixing steps. Numba widens each result; the casts keep it to 32 bits.
        bits = u32(u32(u32(start + i) * u32(0x9E3779B1)) ^ key)
        bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
        bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
        value = values[i] * scale
        values[i] = np.float32(0) if (value < 0) | (bits < threshold) else value
    return 0


def _backward(address: int, part: int, _: int) -> int:
    job = record(address, BACKWARD)
    columns, scale = job.columns, _scale(job.threshold)
    for row in range(part * job.block, min((part + 1) * job.block, job.rows)):
        offset, sums = 4 * row * columns, job.sums + 4 * (row // GROUP) * columns
        for j in range(0, columns, VLEN):
            starts = job.gradient + offset, job.out + offset, job.gated + offset, sums
            _backward_vector(starts, 4 * j, columns - j, row % GROUP, scale)
    return 0


@llvm_function()
def _backward_vector(
    builder: Builder, starts: list[Value], at: Value, count: Value, summed: Value, scale: Value
) -> None:
    """LLVM would not vectorise a loop whose input and output are one array."""
    gradient, out, gated, sums = (builder.add(start, at) for start in starts)
    dead = builder.fcmp_ordered("<=", load(builder, out, count), VECTOR(None))
    value = builder.fmul(load(builder, gradient, count), splat(builder, scale))
    value = builder.select(dead, VECTOR(None), value)
    store(builder, value, gated, count)
    kept = builder.select(builder.icmp_signed(">", summed, I64(0)), count, summed)
    store(builder, builder.fadd(load(builder, sums, kept), value), sums, count)


@register_jitable(error_model="numpy")
def _scale(threshold: int) -> np.float32:
    return np.float32(2**32 / (2**32 - threshold))
