"""A linear layer with the norm before it, and the SiLU or the residual after it.

Apart, these steps wait on memory. Here a block of rows goes through all of them in the cache, and
backward works out again what lay between them.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.tiles import product
from serrate.kernels.cpu.jagged.panels import fill
from serrate.kernels.cpu.jagged.pointwise import fixed_width, norm_fields, norm_rows, silu_row
from serrate.kernels.cpu.launcher import Kernel, address, compiled, job_type, launch
from serrate.kernels.intrinsics import pointer, record
from serrate.kernels.memory import addressable, addresses, new_floats
from serrate.kernels.reference.pointwise import NormedLayer

BLOCK = 48  # rows
PARTS = 32  # at most. Each sums the weight's gradient apart, so this cannot follow the threads.
JOB = job_type(
    "x gate matrix bias residual transposes for_x for_gate for_matrix for_bias outs chunks silu"
    " columns rows width seed threshold",
    "centre weight floor scale",
)


def forward(call: NormedLayer, seed: int) -> list[Tensor]:
    count = call.chunks or 1
    outs = [new_floats(len(call.x), len(call.weight) // count) for _ in range(count)]
    _run(call, seed, outs, *[None] * 4)
    return outs


def backward(call: NormedLayer, seed: int, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients of x, the gate, the weight and the bias."""
    rows = [None if each is None else new_floats(*each.shape) for each in call[:2]]
    sums = [None if each is None else new_floats(_parts(call), *each.shape) for each in call[2:4]]
    _run(call, seed, gradients, *rows, *sums)
    return rows + [None if each is None else each.sum(0) for each in sums]


def _parts(call: NormedLayer) -> int:
    return min(math.ceil(len(call.x) / (8 * BLOCK)), PARTS)


def _run(call: NormedLayer, seed: int, outs: Sequence[Tensor], *results: Tensor | None) -> None:
    transposes = call.weight.unflatten(0, (len(outs), -1)).mT
    inputs = [None if each is None else addressable(each) for each in (*call[:5], transposes)]
    outs, (chunks, width, columns) = [addressable(each) for each in outs], transposes.shape
    table = np.array(addresses(*outs), np.int64)
    fields = (
        compiled(_layer_of(fixed_width(call.x))), _parts(call), *addresses(*inputs, *results),
        address(table), chunks, call.chunks > 0, columns, *norm_fields(call.x, call.how, seed),
    )  # fmt: skip
    size = outs[0].numel() * chunks * (_parts(call) > 1)
    launch(np.array([fields], JOB), size, 4 * BLOCK * (2 * width + columns))


@cache
def _layer_of(fixed: int) -> Kernel:
    def _layer(address: int, part: int, normed: int) -> int:
        job = record(address, JOB)
        width = fixed or job.width
        start, end = part * job.rows // job.parts, (part + 1) * job.rows // job.parts
        for top in range(start, end, BLOCK):
            rows, origin = (top, min(top + BLOCK, end)), normed - 4 * top * width
            norm_rows(job, rows, width, (job.x, 0, origin), (job.gate, 0))
            _multiply(job, part, top, rows[1] - top, top - start, normed)
            if job.for_x:
                starts = job.x, origin + 4 * BLOCK * width, job.for_x
                norm_rows(job, rows, width, starts, (job.gate, job.for_gate))
        return 0

    return _layer


@register_jitable
def _multiply(job: Any, part: int, top: int, count: int, done: int, normed: int) -> None:
    """A block's products. Each prefetches what this block will write, or the next one read."""
    row, out_row, width, columns = 4 * job.width, 4 * job.columns, job.width, job.columns
    for_normed, spare = normed + BLOCK * row, normed + 2 * BLOCK * row
    here, following = top * row, (top + BLOCK) * row
    for chunk in range(job.chunks):
        outside, at = pointer(job.outs, np.int64)[chunk] + top * out_row, chunk * columns * row
        sums, next_outside = spare if job.silu else outside, outside + BLOCK * out_row
        if job.silu or not job.for_x:
            right, shape = (job.transposes + at, out_row), (count, width, columns)
            add = _start_sums(job, top, count, sums)
            ahead = outside if job.silu else next_outside, job.x + following
            product((normed, row, 4), right, (sums, out_row), shape, add, ahead)
        if job.silu:
            silu_row(sums, outside, sums if job.for_x else 0, count * columns)
        if job.for_x:  # `sums` now holds their gradient.
            own = job.for_matrix + part * job.chunks * columns * row + at, row
            ahead = next_outside, (job.gate or job.x) + following
            product((sums, 4, out_row), (normed, row), own, (columns, count, width), done, ahead)
            right, shape = (job.matrix + at, row), (count, columns, width)
            ahead = job.for_x + here, (job.for_gate or job.for_x) + here
            product((sums, out_row, 4), right, (for_normed, row), shape, chunk, ahead)
        if job.for_bias:
            fill(job.for_bias + part * out_row, columns * (not done), 0.0)
            _add_rows(job.for_bias + part * out_row, sums, count, columns)


@register_jitable
def _start_sums(job: Any, top: int, count: int, sums: int) -> int:
    """As the residual plus the bias; or give 0, in a layer that has neither."""
    if job.silu:
        return 0
    out, bias, columns = pointer(sums, np.float32), pointer(job.bias, np.float32), job.columns
    residual = pointer(job.residual + 4 * top * columns, np.float32)
    for i in range(count):
        for j in range(columns):
            out[i * columns + j] = residual[i * columns + j] + bias[j]
    return 1


@register_jitable
def _add_rows(target: int, source: int, count: int, columns: int) -> None:
    for i in range(count):
        for j in range(columns):
            pointer(target, np.float32)[j] += pointer(source, np.float32)[i * columns + j]
