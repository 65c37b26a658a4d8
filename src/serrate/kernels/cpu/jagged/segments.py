"""The softmax and the matrix products of each jagged row. A part takes a few whole rows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.tiles import product
from serrate.kernels.cpu.jagged.lanes import Lanes
from serrate.kernels.cpu.launcher import Kernel, job, job_type, run
from serrate.kernels.cpu.simd import VECTOR, VLEN
from serrate.kernels.intrinsics import Builder, Value, llvm_function, pointer, record
from serrate.kernels.memory import addressable, addresses, new_floats

PART = 1 << 15  # values, about
DEPTH = 64  # events multiplied at a time, which stay in the first-level cache
JOB = job_type("x y offsets out rows width columns")


def softmax(x: Tensor, offsets: Tensor) -> Tensor:
    return _run(_softmax, x, x, offsets, *x.shape)


def softmax_gradient(out: Tensor, gradient: Tensor, offsets: Tensor) -> Tensor:
    return _run(_softmax_gradient, out, gradient, offsets, *out.shape)


def dense_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return _run(_dense_bmm, x, y, offsets, len(x), y.shape[2])


def jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return _run(_jagged_bmm, x, y, offsets, len(offsets) - 1, x.shape[1], y.shape[1])


def _run(kernel: Kernel, x: Tensor, y: Tensor, offsets: Tensor, *shape: int) -> Tensor:
    tensors, rows = [*map(addressable, (x, y, offsets)), new_floats(*shape)], len(offsets) - 1
    parts = min(math.ceil((x.numel() + math.prod(shape)) / PART), rows)
    run([job(kernel, parts, *addresses(*tensors), rows, x.shape[1], shape[-1])])
    return tensors[-1]


@register_jitable(error_model="numpy")
def _rows(job: Any, part: int) -> range:
    return range(part * job.rows // job.parts, (part + 1) * job.rows // job.parts)


@register_jitable
def _events(job: Any, row: int) -> tuple[int, int]:
    """The first, and how many."""
    offsets = pointer(job.offsets, np.int64)
    return offsets[row], offsets[row + 1] - offsets[row]


def _dense_bmm(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    x_row, y_row = 4 * job.width, 4 * job.columns
    for row in _rows(job, part):
        (start, count), y = _events(job, row), (job.y + row * job.width * y_row, y_row)
        out = job.out + start * y_row, y_row
        product((job.x + start * x_row, x_row, 4), y, out, (count, job.width, job.columns), 0)
    return 0


def _jagged_bmm(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    x_row, y_row = 4 * job.width, 4 * job.columns
    for row in _rows(job, part):
        (start, count), out = _events(job, row), (job.out + row * job.width * y_row, y_row)
        for done in range(0, max(count, 1), DEPTH):
            x, y = (
                (job.x + (start + done) * x_row, 4, x_row),
                (job.y + (start + done) * y_row, y_row),
            )
            product(x, y, out, (job.width, min(DEPTH, count - done), job.columns), done)
    return 0


def _softmax(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    for row in _rows(job, part):
        start, count = _events(job, row)
        for column in range(0, job.width, VLEN):
            at = 4 * (start * job.width + column)
            _softmax_columns((job.x + at, job.out + at), (count, 4 * job.width, job.width - column))
    return 0


def _softmax_gradient(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    for row in _rows(job, part):
        start, count = _events(job, row)
        for column in range(0, job.width, VLEN):
            at, shape = 4 * (start * job.width + column), (count, 4 * job.width, job.width - column)
            _gradient_columns((job.x + at, job.y + at, job.out + at), shape)
    return 0


@llvm_function()
def _softmax_columns(builder: Builder, starts: list[Value], shape: list[Value]) -> None:
    peak = _down(builder, starts[:1], shape, -math.inf, lambda top, x: top.unless(top < x, x))
    _down(builder, starts, shape, None, lambda x, _: (x - peak).exp())
    share = 1 / _down(builder, starts[1:], shape, 0.0, lambda total, weight: total + weight)
    _down(builder, starts[1:], shape, None, lambda weight: weight * share)


@llvm_function()
def _gradient_columns(builder: Builder, starts: list[Value], shape: list[Value]) -> None:
    mean = _down(builder, starts[:2], shape, 0.0, lambda total, out, pull: total + out * pull)
    _down(builder, starts, shape, None, lambda out, pull, _: out * (pull - mean))


def _down(
    builder: Builder,
    starts: list[Value],
    shape: list[Value],
    first: float | None,
    step: Callable[..., Lanes],
) -> Lanes:
    """Go down one vector of columns in some matrices. `shape` is their rows, stride and columns.

    `step` folds the rows into a result that starts as `first`; with None, it gives the last matrix.
    """
    kept = alloca_once_value(builder, VECTOR([first or 0.0] * VLEN))
    with for_range(builder, shape[0]) as loop:
        cells = [builder.add(start, builder.mul(loop.index, shape[1])) for start in starts]
        values = [Lanes.at(builder, cell, shape[2]) for cell in cells]
        if first is None:
            step(*values).store(cells[-1], shape[2])
        else:
            builder.store(step(Lanes(builder, builder.load(kept)), *values).value, kept)
    return Lanes(builder, builder.load(kept))
