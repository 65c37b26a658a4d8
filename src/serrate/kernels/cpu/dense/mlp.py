"""The forward and backward passes of consecutive layers, as jobs for the kernels.

A block of rows goes through all the layers on one thread. The weights' gradients sum over all
rows, so they follow in a launch of their own. Tensors are contiguous and float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from serrate.kernels.cpu.dense.activation import GROUP, relu_dropout_job, relu_gradient_job
from serrate.kernels.cpu.dense.gemm import ROWS, SCRATCH, gemm_job
from serrate.kernels.cpu.launcher import Job, address, job, job_table, job_type, run
from serrate.kernels.dispatch import torch_multiplies_as_fast
from serrate.kernels.intrinsics import call, pointer, record
from serrate.kernels.memory import new_floats
from serrate.kernels.request import Layer

CHAIN = job_type("jobs count size")
Step = Job | Callable[[], object]
_WIDE = 1 << 19  # values in a weight from which torch's product, at its best, is ahead of ours


def forward(x: Tensor, layers: Sequence[Layer], bf16: bool) -> list[Tensor]:
    """Each layer's output."""
    jobs: list[Step] = []
    outs, rows, wide = [], x.shape[0], _left_to_torch(layers, bf16)
    block = 0 if any(wide) else _block_rows(rows)
    for i, (weight, bias, relu, dropout) in enumerate(layers):
        multiply = _torch_step if wide[i] else gemm_job
        step, x = multiply(x, weight.T, bias, relu, bf16, block, i > 0 and layers[i - 1].relu)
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
    chain: list[Step] = []
    rest: list[Step] = []
    step: Step
    alive: list[Tensor] = []  # A job holds only addresses.
    given, rows, wide = gradient, gradient.shape[0], _left_to_torch(layers, bf16)
    block = 0 if any(wide) else _block_rows(rows)
    for i in reversed(range(len(layers))):
        weight, _, relu, dropout = layers[i]
        sums, multiply = gradient, _torch_step if wide[i] else gemm_job
        if relu:
            gated = new_floats(*given.shape) if gradient is given else gradient
            step, sums = relu_gradient_job(gradient, values[i + 1], dropout, gated, block)
            chain.append(step)
            gradient = gated
        ones = _ones(sums.shape[0])
        alive += gradient, sums, ones
        if wanted[2 * i + 1]:
            step, found[2 * i + 1] = multiply(gradient.T, values[i], None, False, bf16, 0, relu)
            rest.append(step)
        if wanted[2 * i + 2]:
            step, total = gemm_job(ones, sums)
            found[2 * i + 2] = total[0]
            rest.append(step)
        if not any(wanted[: 2 * i + 1]):
            break
        step, gradient = multiply(gradient, weight, None, False, bf16, block, relu)
        chain.append(step)
    else:
        found[0] = gradient
    _run_chain(chain, rows, block)
    _run_together(rest)
    return found


def _left_to_torch(layers: Sequence[Layer], bf16: bool) -> list[bool]:
    fast = not bf16 and torch_multiplies_as_fast()
    return [fast and layer.weight.numel() >= _WIDE for layer in layers]


def _torch_step(
    left: Tensor, right: Tensor, bias: Tensor | None = None, relu: bool = False, *_: int
) -> tuple[Step, Tensor]:
    out = new_floats(len(left), right.shape[1])

    def step() -> None:
        torch.addmm(out if bias is None else bias, left, right, beta=int(bias is not None), out=out)
        if relu:
            out.relu_()

    return step, out


def _run_together(steps: Sequence[Step]) -> None:
    run([step for step in steps if not callable(step)], SCRATCH)
    for step in steps:
        if callable(step):
            step()


def _block_rows(rows: int) -> int:
    """Whole groups of rows, such that threads get as many blocks each; 0 if rows are too few.

    Every block copies all the weights, which a few rows would not repay.
    """
    threads = torch.get_num_threads()
    if rows < 2 * GROUP * threads:
        return 0
    blocks = math.ceil(rows / ROWS / threads) * threads
    return math.ceil(rows / blocks / GROUP) * GROUP


def _run_chain(jobs: Sequence[Step], rows: int, block: int) -> None:
    """Run jobs in order, each of which reads only the same rows of what the earlier ones wrote.

    With a `block` their parts must go by blocks of that many rows. One thread then takes a block
    through all the jobs, while it is in the cache.
    """
    if not block:
        for step in jobs:
            _run_together([step])
    elif jobs:
        table = job_table([step for step in jobs if not callable(step)])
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
