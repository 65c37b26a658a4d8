"""GEMM with a fused bias and ReLU, which can pass over the zeros of its left matrix.

Half or more of what a ReLU puts out is zeros, and so is its gradient. They are the left matrix in
most of an MLP's products. Beside an infinity or a NaN no zero is passed over, so the result is
a dense product's. Every output is summed in one order, whatever the thread count.
"""

import itertools
import math
from functools import lru_cache
from operator import ge
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.dense.micro_kernels import (
    DEPTH,
    PANEL_ROW,
    ROW,
    VECTORS,
    has_nonfinite,
    multiply_rows,
    nonzero_words,
)
from serrate.kernels.cpu.dense.packing import Block, pack, prefetch_piece
from serrate.kernels.cpu.dense.tiles import product
from serrate.kernels.cpu.launcher import Job, job, job_type
from serrate.kernels.cpu.simd import HAS_BF16_DOT, VLEN
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import FLOAT32, addresses, new_floats

ROWS, COLUMNS = 256, 512  # at most, in a part: its sums stay in the second-level cache
# Scratch holds a panel of the right matrix, and then these.
LEFT = DEPTH * PANEL_ROW
BITS = LEFT + ROWS * ROW
BIAS = BITS + 8 * ROWS
SPARE = BIAS + PANEL_ROW
SUMS = SPARE + PANEL_ROW
SCRATCH = SUMS + 4 * ROWS * COLUMNS
# Finding the zeros pays from these rows, depth and columns on.
_LEAST_SPARSE = 128, 128, 192
_DENSE_PANEL = 96, 64  # its depth and columns, which fill the same scratch

JOB = job_type(
    "left right bias out left_row left_step right_step right_column"
    " rows columns depth part_rows part_columns relu bf16"
)


def gemm_job(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    relu: bool = False,
    bf16: bool = False,
    block: int = 0,
    zeros: bool = False,
) -> tuple[Job, Tensor]:
    """A job that needs SCRATCH, and the tensor to which it writes `left @ right + bias`.

    All are float32, not empty, and have a stride of 1. `bf16` rounds both matrices to bf16, on a
    processor that has the instructions. With a `block`, the job can be part of a chain.
    `zeros` says that `left` comes through a ReLU.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    (left_row, left_step), (right_step, right_column) = left.stride(), right.stride()
    out = new_floats(rows, columns)
    parts, part_rows, part_columns = _partition(rows, columns, block, torch.get_num_threads())
    bf16 = bf16 and HAS_BF16_DOT
    sparse = zeros and not bf16 and all(map(ge, (rows, depth, columns), _LEAST_SPARSE))
    return job(
        _multiply_sparse if sparse else _multiply_dense, parts,
        *addresses(left, right, bias, out, of=FLOAT32, strided=True),
        4 * left_row, 4 * left_step, 4 * right_step, 4 * right_column,
        rows, columns, depth, part_rows, part_columns, relu, bf16,
    ), out  # fmt: skip


@lru_cache(maxsize=1024)
def _partition(rows: int, columns: int, block: int, threads: int) -> tuple[int, int, int]:
    """The number of parts, and their rows and columns, at which the last thread ends soonest."""

    def cuts(size: int, most: int) -> list[int]:
        counts = range(math.ceil(size / most), math.ceil(size / most) + threads)
        return sorted({math.ceil(size / count / VLEN) * VLEN for count in counts}, reverse=True)

    def time(plan: tuple[int, int, int]) -> int:
        parts, down, across = plan
        return math.ceil(parts / threads) * (down * across + 16 * (down + across))  # with copies

    downs, widths = cuts(rows, ROWS), cuts(columns, COLUMNS)
    sizes = [(block, widths[0])] if block else itertools.product(downs, widths)
    return min(((math.ceil(rows / a) * math.ceil(columns / b), a, b) for a, b in sizes), key=time)


@register_jitable(error_model="numpy")
def _part(job: Any, part: int) -> tuple[int, int, int, int]:
    """Its first row and column, and how many of each it has."""
    across = -(-job.columns // job.part_columns)
    top, first = part // across * job.part_rows, part % across * job.part_columns
    rows, columns = min(job.part_rows, job.rows - top), min(job.part_columns, job.columns - first)
    return top, first, rows, columns


def _multiply_dense(address: int, part: int, panel: int) -> int:
    job = record(address, JOB)
    (top, first, rows, columns), (words, wide), bf16 = _part(job, part), _DENSE_PANEL, job.bf16
    blocks = -(-job.depth // (words << bf16))
    thickness = -(-job.depth // (blocks << bf16)) << bf16
    for k in range(0, job.depth, thickness):
        depth = min(thickness, job.depth - k)
        block = _left(job, top, rows, k, depth)
        left = block[:3]
        if bf16:  # It is rounded into scratch, and lies there as it did.
            along = job.left_step == 4
            left = (panel + SUMS, 4 * words, 4) if along else (panel + SUMS, 4, 4 * ROWS + ROW)
            pack(block, bf16, along, left[0], max(left[1:]))
        floor = np.float32(0 if job.relu and k + depth == job.depth else -np.inf)
        for j in range(first, first + columns, wide):
            count, bias = min(wide, first + columns - j), job.bias and job.bias + 4 * j
            pack(_right(job, j, count, k, depth), bf16, False, panel, 4 * wide)
            out = job.out + 4 * (top * job.columns + j), 4 * job.columns
            shape = rows, (depth + bf16) >> bf16, count
            product(left, (panel, 4 * wide), out, shape, k, (0, 0), bias, floor, bf16)
    return 0


def _multiply_sparse(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    top, first, rows, columns = _part(job, part)
    vectors, out_row = -(-columns // VLEN), 4 * job.columns
    panels = -(-vectors // VECTORS)
    bits, biases = pointer(scratch + BITS, np.int64), pointer(scratch + BIAS, np.float32)
    for k in range(0, job.depth, DEPTH):
        block, last = _left(job, top, rows, k, DEPTH), k + DEPTH >= job.depth
        pack(block, 0, True, scratch + LEFT, ROW)
        words = block[4]
        used = np.int64(np.uint64(-1) >> np.uint64(DEPTH - words))
        for i in range(rows):
            bits[i] = nonzero_words(scratch + LEFT + i * ROW) & used
        floor = np.float32(0 if job.relu and last else -np.inf)
        next_left = _left(job, top, rows, k + DEPTH, DEPTH)
        for panel in range(panels):
            j, end = panel * vectors // panels * VLEN, (panel + 1) * vectors // panels * VLEN
            count = min(end, columns) - j
            pack(_right(job, first + j, count, k, DEPTH), 0, False, scratch, PANEL_ROW)
            forced = used if has_nonfinite(scratch, words, count) else 0
            next_j, next_k = (end, k) if end < columns else (0, k + DEPTH)
            next_right = _right(job, first + next_j, min(columns, VECTORS * VLEN), next_k, DEPTH)
            sums = scratch + SUMS + 4 * j * rows, 4 * (end - j)
            start, start_row = sums if k else (scratch + BIAS, 0)
            out, stride = (job.out + top * out_row + 4 * (first + j), out_row) if last else sums
            for c in range(0 if k else count):
                biases[c] = pointer(job.bias, np.float32)[first + j + c] if job.bias else 0
            for i in range(0, rows, 2):
                for ahead in range(i, i + 2):
                    prefetch_piece(next_left, panel * rows + ahead)
                    prefetch_piece(next_right, ahead)
                    if last:
                        prefetch(out + (ahead + 2) * stride, PANEL_ROW)
                two = i + 1 < rows
                multiply_rows(
                    (bits[i] | forced, bits[i + 1] | forced if two else 0),
                    scratch + LEFT + i * ROW, scratch,
                    (start + i * start_row, start + (i + two) * start_row),
                    (out + i * stride, out + (i + 1) * stride if two else scratch + SPARE),
                    count, floor,
                )  # fmt: skip
    return 0


@register_jitable
def _left(job: Any, top: int, rows: int, k: int, most: int) -> Block:
    corner = job.left + top * job.left_row + k * job.left_step
    return corner, job.left_row, job.left_step, rows, max(0, min(most, job.depth - k))


@register_jitable
def _right(job: Any, first: int, columns: int, k: int, most: int) -> Block:
    corner = job.right + first * job.right_column + k * job.right_step
    return corner, job.right_column, job.right_step, columns, max(0, min(most, job.depth - k))
