"""The forward and backward passes of consecutive layers, as jobs for the kernels.

A block of rows goes through all the layers on one thread. The weights' gradients sum over all
rows, so they follow in a launch of their own. Tensors are contiguous and float32.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from serrate.kernels.cpu.dense.activation import GROUP, relu_dropout_job, relu_gradient_job
from serrate.kernels.cpu.dense.gemm import ROWS, SCRATCH, gemm_job
from serrate.kernels.cpu.launcher import Job, address, job, job_table, job_type, run
from serrate.kernels.intrinsics import call, pointer, record
from serrate.kernels.memory import new_floats
from serrate.kernels.request import Layer

CHAIN = job_type("jobs count size")


def forward(x: Tensor, layers: Sequence[Layer], bf16: bool) -> list[Tensor]:
    """Each layer's output."""
    jobs, outs, rows = [], [], x.shape[0]
    block = _block_rows(rows)
    for weight, bias, relu, dropout in layers:
        step, x = gemm_job(x, weight.T, bias, relu, bf16, block)
        jobs += [step, relu_dropout_job(x, dropout, block)] if relu and dropout else [step]
        outs.append(x)
    _run_chain(jobs, rows, block)
    return outs


def backward(
    gradient: Tensor,
    values: Sequence[Tensor],
    layers: Sequence[Layer],
    wanted: Sequence[bool],
    bf16: bool,
) -> list[Tensor | None]:
    """The `wanted` gradients among those of the input, and then of each weight and bias.

    `values` are the input and each layer's output.
    """
    found: list[Tensor | None] = [None] * len(wanted)
    chain: list[Job] = []
    rest: list[Job] = []
    alive: list[Tensor] = []  # A job holds only addresses.
    given, rows = gradient, gradient.shape[0]
    block = _block_rows(rows)
    for i in reversed(range(len(layers))):
        weight, _, relu, dropout = layers[i]
        sums = gradient
        if relu:
            gated = new_floats(*given.shape) if gradient is given else gradient
            step, sums = relu_gradient_job(gradient, values[i + 1], dropout, gated, block)
            chain.append(step)
            gradient = gated
        ones = _ones(sums.shape[0])
        alive += gradient, sums, ones
        if wanted[2 * i + 1]:
            step, found[2 * i + 1] = gemm_job(gradient.T, values[i], bf16=bf16)
            rest.append(step)
        if wanted[2 * i + 2]:
            step, total = gemm_job(ones, sums)
            found[2 * i + 2] = total[0]
            rest.append(step)
        if not any(wanted[: 2 * i + 1]):
            break
        step, gradient = gemm_job(gradient, weight, bf16=bf16, block=block)
        chain.append(step)
    else:
        found[0] = gradient
    _run_chain(chain, rows, block)
    run(rest, SCRATCH)
    return found


def _block_rows(rows: int) -> int:
    """Whole groups of rows, such that threads get as many blocks each; 0 if rows are too few.

    Every block copies all the weights, which a few rows would not repay.
    """
    threads = torch.get_num_threads()
    if rows < 2 * GROUP * threads:
        return 0
    blocks = math.ceil(rows / ROWS / threads) * threads
    return math.ceil(rows / blocks / GROUP) * GROUP


def _run_chain(jobs: Sequence[Job], rows: int, block: int) -> None:
    """Run jobs in order, each of which reads only the same rows of what the earlier ones wrote.

    With a `block` their parts must go by blocks of that many rows. One thread then takes a block
    through all the jobs, while it is in the cache.
    """
    if not block:
        for step in jobs:
            run([step], SCRATCH)
    elif jobs:
        table = job_table(jobs)
        chain = job(_chain, math.ceil(rows / block), address(table), len(jobs), table.strides[0])
        run([chain], SCRATCH)


def _chain(address: int, block: int, scratch: int) -> int:
    chain = record(address, CHAIN)
    for step in range(chain.jobs, chain.jobs + chain.count * chain.size, chain.size):
        header = pointer(step, np.int64)
        parts = header[1] // chain.parts
        for part in range(block * parts, (block + 1) * parts):
            call(header[0], step, part, scratch)
    return 0


@lru_cache(maxsize=8)
def _ones(count: int) -> Tensor:
    return torch.ones(1, count, dtype=torch.float32, device="cpu")
