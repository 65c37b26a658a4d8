"""The forward and backward passes of consecutive layers, as jobs for the kernels.

A block of rows goes through all the layers on one thread. The weights' gradients sum over all
rows, so they follow in a launch of their own. Tensors are contiguous and float32.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from serrate.kernels.cpu.dense.activation import gate_job, relu_dropout_job
from serrate.kernels.cpu.dense.gemm import SCRATCH, product_job
from serrate.kernels.cpu.dense.jobs import Job, block_rows, run, run_chain
from serrate.kernels.memory import new_floats
from serrate.kernels.request import Layer


def forward(x: Tensor, layers: Sequence[Layer], narrow: bool) -> list[Tensor]:
    """Each layer's output."""
    jobs, outs, rows = [], [], x.shape[0]
    block = block_rows(rows)
    for weight, bias, relu, dropout in layers:
        job, x = product_job(x, weight.T, bias, relu, narrow, block)
        jobs += [job, relu_dropout_job(x, dropout, block)] if relu and dropout else [job]
        outs.append(x)
    run_chain(jobs, rows, block, SCRATCH)
    return outs


def backward(
    gradient: Tensor,
    values: Sequence[Tensor],
    layers: Sequence[Layer],
    wanted: Sequence[bool],
    narrow: bool,
) -> list[Tensor | None]:
    """The `wanted` gradients among those of the input, and then of each weight and bias.

    `values` are the input and each layer's output.
    """
    found: list[Tensor | None] = [None] * len(wanted)
    chain: list[Job] = []
    rest: list[Job] = []
    alive: list[Tensor] = []  # A job holds only addresses.
    given, rows = gradient, gradient.shape[0]
    block = block_rows(rows)
    for i in reversed(range(len(layers))):
        weight, _, relu, dropout = layers[i]
        sums = gradient
        if relu:
            gated = new_floats(*given.shape) if gradient is given else gradient
            job, sums = gate_job(gradient, values[i + 1], dropout, gated, block)
            chain.append(job)
            gradient = gated
        ones = _ones(sums.shape[0])
        alive += gradient, sums, ones
        if wanted[2 * i + 1]:
            job, found[2 * i + 1] = product_job(gradient.T, values[i], narrow=narrow)
            rest.append(job)
        if wanted[2 * i + 2]:
            job, total = product_job(ones, sums)
            found[2 * i + 2] = total[0]
            rest.append(job)
        if not any(wanted[: 2 * i + 1]):
            break
        job, gradient = product_job(gradient, weight, narrow=narrow, block=block)
        chain.append(job)
    else:
        found[0] = gradient
    run_chain(chain, rows, block, SCRATCH)
    run(rest, SCRATCH)
    return found


@lru_cache(maxsize=8)
def _ones(count: int) -> Tensor:
    return torch.ones(1, count, dtype=torch.float32, device="cpu")
