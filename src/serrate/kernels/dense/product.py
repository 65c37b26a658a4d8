"""A float32 matrix product with its bias and ReLU, in the blocked form of Goto and van de Geijn.

torch's own product (MKL) keeps to narrow vectors on AMD processors, and is slow on the thin
matrices at each end of an MLP. Every output is summed in one order, whatever the thread count.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.launcher import job_type
from serrate.kernels.cpu.pointers import prefetch, record
from serrate.kernels.dense.buffers import new_floats
from serrate.kernels.dense.jobs import run
from serrate.kernels.dense.tiles import (
    BLOCK,
    TILE_COLUMNS,
    TILE_ROWS,
    copy_padded,
    multiply_tile,
    transpose_block,
)

# A thread copies DEPTH x COLUMNS of the right matrix into panels a tile wide, where it stays in
# the second-level cache while the left matrix goes by. A transposed left matrix is copied too.
DEPTH, COLUMNS, ROWS = 256, 256, 96
RIGHT_STEP, LEFT_STEP = 4 * TILE_COLUMNS, 4 * BLOCK
# The spare steps take a block's overhang, and put neighbouring panels in different cache sets.
RIGHT_PANEL, LEFT_PANEL = (DEPTH + BLOCK + 1) * RIGHT_STEP, (DEPTH + 2) * LEFT_STEP
RIGHT_BYTES, LEFT_BYTES = COLUMNS // TILE_COLUMNS * RIGHT_PANEL, ROWS // TILE_ROWS * LEFT_PANEL
AHEAD = 8  # rows prefetched while copying

JOB = job_type(
    "left left_row left_step right right_step right_column bias out"
    " rows columns depth part_rows part_columns relu"
)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`left @ right + bias`. Either matrix may be a transposed view; none may be empty."""
    left, right = (m if 1 in m.stride() else m.contiguous() for m in (left, right))
    (rows, depth), columns = left.shape, right.shape[1]
    bias = left.new_zeros(columns) if bias is None else bias.contiguous()
    out = new_floats(rows, columns)
    part_rows, part_columns = _share(rows, columns, torch.get_num_threads())
    run(
        _multiply, JOB, math.ceil(rows / part_rows) * math.ceil(columns / part_columns),
        left.data_ptr(), 4 * left.stride(0), 4 * left.stride(1),
        right.data_ptr(), 4 * right.stride(0), 4 * right.stride(1),
        bias.data_ptr(), out.data_ptr(), rows, columns, depth, part_rows, part_columns, relu,
        scratch=RIGHT_BYTES + LEFT_BYTES,
    )  # fmt: skip
    return out


@lru_cache(maxsize=1024)
def _share(rows: int, columns: int, threads: int) -> tuple[int, int]:
    """The rows and columns of a thread's part: the least work, counting copies along its edges."""
    parts = [
        (_round_up(rows / down, TILE_ROWS), _round_up(columns / (threads // down), TILE_COLUMNS))
        for down in range(1, threads + 1)
    ]
    return min(parts, key=lambda part: part[0] * part[1] + 24 * sum(part))


def _round_up(size: float, unit: int) -> int:
    return math.ceil(size / unit) * unit


def _multiply(address: int, part: int, panels: int) -> int:
    job = record(address, JOB)
    across = -(-job.columns // job.part_columns)
    top, first = part // across * job.part_rows, part % across * job.part_columns
    bottom, last = min(top + job.part_rows, job.rows), min(first + job.part_columns, job.columns)
    width = _even_step(last - first, COLUMNS, TILE_COLUMNS)
    thickness, out_row = _even_step(job.depth, DEPTH, 1), 4 * job.columns
    for j0 in range(first, last, width):
        for k0 in range(0, job.depth, thickness):
            columns, depth = min(width, last - j0), min(thickness, job.depth - k0)
            floor = np.float32(0 if job.relu and k0 + depth == job.depth else -np.inf)
            right = job.right + k0 * job.right_step + j0 * job.right_column
            _copy_right(right, job.right_step, job.right_column, depth, columns, panels)
            for i in range(top, bottom, TILE_ROWS):
                left, step = job.left + i * job.left_row + k0 * job.left_step, job.left_step
                if step != 4:
                    tile = (i - top) % ROWS // TILE_ROWS
                    if tile == 0:
                        _copy_left(left, step, depth, min(ROWS, bottom - i), panels + RIGHT_BYTES)
                    left, step = panels + RIGHT_BYTES + tile * LEFT_PANEL, LEFT_STEP
                for j in range(0, columns, TILE_COLUMNS):
                    out = job.out + i * out_row + 4 * (j0 + j)
                    multiply_tile(
                        left, job.left_row, step,
                        panels + j // TILE_COLUMNS * RIGHT_PANEL, RIGHT_STEP, depth,
                        out if k0 else job.bias + 4 * (j0 + j), out_row if k0 else 0,
                        out, out_row, bottom - i, columns - j, floor,
                    )  # fmt: skip
    return 0


@register_jitable(error_model="numpy")
def _even_step(size: int, most: int, unit: int) -> int:
    """A multiple of `unit`, up to `most`, that cuts `size` into nearly equal pieces."""
    pieces = -(-size // most)
    return -(-size // (pieces * unit)) * unit


@register_jitable
def _copy_right(source: int, step: int, column: int, depth: int, columns: int, panels: int) -> None:
    if column == 4:
        for k in range(depth):
            for j in range(0, columns, TILE_COLUMNS):
                target = panels + j // TILE_COLUMNS * RIGHT_PANEL + k * RIGHT_STEP
                prefetch(source + (k + AHEAD) * step + 4 * j, RIGHT_STEP)
                copy_padded(source + k * step + 4 * j, target, columns - j, TILE_COLUMNS)
    else:
        for j in range(0, columns, BLOCK):
            target = panels + j // TILE_COLUMNS * RIGHT_PANEL + 4 * (j % TILE_COLUMNS)
            for k in range(0, depth, BLOCK):
                corner, place = source + j * column + 4 * k, target + k * RIGHT_STEP
                transpose_block(corner, column, columns - j, depth - k, place, RIGHT_STEP)


@register_jitable
def _copy_left(source: int, step: int, depth: int, rows: int, panels: int) -> None:
    for k in range(depth):
        for i in range(0, rows, TILE_ROWS):
            target = panels + i // TILE_ROWS * LEFT_PANEL + k * LEFT_STEP
            prefetch(source + (k + AHEAD) * step + 4 * i, LEFT_STEP)
            copy_padded(source + k * step + 4 * i, target, rows - i, BLOCK)
