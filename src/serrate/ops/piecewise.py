"""Piecewise linear functions of each number, on our kernels."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.jobs import Kernel, job, run
from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import job_type
from serrate.kernels.dispatch import differentiates_on_kernels
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import new_floats

ROWS, NUMBERS = 256, 2  # in a part of the forward pass, and of the backward
JOB = job_type("x edges lines values rows numbers pieces")


def piecewise(x: Tensor, edges: Tensor, lines: Tensor) -> Tensor:
    """`[B, N, C]` in float32, for constants `x` [B, N].

    `lines` [N, pieces, 2, C] holds intercepts and slopes, and the sorted `edges` part the pieces.
    """
    values: Tensor = _Piecewise.apply(*(t.float().contiguous() for t in (x, edges, lines)))
    return values


class _Piecewise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edges: Tensor, lines: Tensor) -> Tensor:
        ctx.save_for_backward(x, edges)
        values = new_floats(*x.shape, lines.shape[3])
        _run(_kernels(lines.shape[3])[0], math.ceil(len(x) / ROWS), x, edges, lines, values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        gradient, x, edges = (tensor.contiguous() for tensor in (gradient, *ctx.saved_tensors))
        _, numbers, width = gradient.shape
        lines = x.new_zeros(numbers, len(edges) + 1, 2, width)
        if differentiates_on_kernels(gradient, x, edges):
            _run(_kernels(width)[1], math.ceil(numbers / NUMBERS), x, edges, lines, gradient)
            return None, None, lines
        places = torch.arange(numbers, device="cpu"), torch.bucketize(x, edges, right=True)
        terms = torch.stack([gradient, gradient * x.unsqueeze(2)], dim=2)
        return None, None, lines.index_put(places, terms, accumulate=True)


def _run(kernel: Kernel, parts: int, x: Tensor, edges: Tensor, *others: Tensor) -> None:
    addresses = (tensor.data_ptr() for tensor in (x, edges, *others))
    run([job(kernel, parts, *addresses, *x.shape, len(edges) + 1)])


@cache
def _kernels(width: int) -> tuple[Kernel, Kernel]:
    def forward(address: int, part: int, _: int) -> int:
        job, size = record(address, JOB), 4 * width
        for row in range(part * ROWS, min((part + 1) * ROWS, job.rows)):
            for number in range(job.numbers):
                at = row * job.numbers + number
                x = pointer(job.x, np.float32)[at]
                line = job.lines + 2 * size * (number * job.pieces + _piece(job, x))
                store(job.values + at * size, load(line, width) + load(line + size, width) * x)
        return 0

    def backward(address: int, part: int, _: int) -> int:
        job, size = record(address, JOB), 4 * width
        for row in range(job.rows):
            for number in range(part * NUMBERS, min((part + 1) * NUMBERS, job.numbers)):
                at = row * job.numbers + number
                prefetch(job.values + (at + 16 * job.numbers) * size, 1)
                x, gradient = pointer(job.x, np.float32)[at], load(job.values + at * size, width)
                line = job.lines + 2 * size * (number * job.pieces + _piece(job, x))
                store(line, load(line, width) + gradient)
                store(line + size, load(line + size, width) + gradient * x)
        return 0

    return forward, backward


@register_jitable
def _piece(job: Any, x: np.float32) -> int:
    """How many edges are at most `x`. Counting takes no branch that a search would mispredict."""
    edges, count = pointer(job.edges, np.float32), np.int32(0)
    for i in range(job.pieces - 1):
        count = np.int32(count + (edges[i] <= x))
    return int(count)
