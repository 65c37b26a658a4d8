"""Piecewise linear functions of each number, and the gradient of their lines."""

import math
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import Kernel, job, job_type, run
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import addresses, new_floats

ROWS, NUMBERS = 256, 2  # in a part of the forward pass, and of the backward
JOB = job_type("x edges lines values rows numbers pieces")


def evaluate(x: Tensor, edges: Tensor, lines: Tensor) -> Tensor:
    values = new_floats(*x.shape, lines.shape[3])
    _run(_kernels(lines.shape[3])[0], math.ceil(len(x) / ROWS), x, edges, lines, values)
    return values


def add_gradient(x: Tensor, edges: Tensor, for_lines: Tensor, gradient: Tensor) -> None:
    _, numbers, width = gradient.shape
    _run(_kernels(width)[1], math.ceil(numbers / NUMBERS), x, edges, for_lines, gradient)


def _run(kernel: Kernel, parts: int, x: Tensor, edges: Tensor, *others: Tensor) -> None:
    run([job(kernel, parts, *addresses(x, edges, *others), *x.shape, len(edges) + 1)])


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
