"""Each sample's pairwise dot products and their gradient, worked out in the first-level cache.

A sample's vectors are its dense row, then its fields. They are copied into padded scratch, so that
whole tiles can be multiplied. Tensors are contiguous and float32.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.launcher import job_type
from serrate.kernels.cpu.pointers import pointer, prefetch, record
from serrate.kernels.dense.buffers import new_floats
from serrate.kernels.dense.jobs import Kernel, run
from serrate.kernels.dense.tiles import (
    BLOCK,
    TILE_COLUMNS,
    TILE_ROWS,
    copy_padded,
    multiply_tile,
    transpose_block,
)

SAMPLES = 64  # in a part
TILE_BYTES, NO_FLOOR = 4 * TILE_COLUMNS, np.float32(-np.inf)
# Scratch holds a tile's row of zeros, then three matrices, at the offsets given in the job:
# `vectors` [count, padded], their transpose `turned` [padded, side], and `square` [count, side].
JOB = job_type(
    "dense fields products for_dense for_fields samples count width padded side"
    " places pairs vectors turned square end"
)


def dot_pairs(dense: Tensor, fields: Tensor) -> Tensor:
    """`dense` [B, D], then the products of all pairs among it and `fields` [B, F, D]."""
    out = new_floats(len(dense), dense.shape[1] + math.comb(fields.shape[1] + 1, 2))
    _run(_forward, dense, fields, out, out, out)
    return out


def dot_pairs_gradient(gradient: Tensor, dense: Tensor, fields: Tensor) -> tuple[Tensor, Tensor]:
    results = new_floats(*dense.shape), new_floats(*fields.shape)
    _run(_backward, dense, fields, gradient, *results)
    return results


def _run(kernel: Kernel, *tensors: Tensor) -> None:
    samples, fields, width = tensors[1].shape
    count, side = fields + 1, fields + 1 + TILE_COLUMNS
    padded = math.ceil(width / TILE_COLUMNS) * TILE_COLUMNS
    turned = TILE_BYTES + 4 * count * padded
    square = turned + 4 * padded * side
    end, places = square + 4 * count * side, _places(count, side)
    run(
        kernel, JOB, math.ceil(samples / SAMPLES), *(tensor.data_ptr() for tensor in tensors),
        samples, count, width, padded, side, places.data_ptr(), len(places),
        TILE_BYTES, turned, square, end, scratch=end,
    )  # fmt: skip


@cache
def _places(count: int, side: int) -> Tensor:
    """Where each pair (i, j), and its mirror (j, i), lies in the square."""
    first, second = torch.triu_indices(count, count, 1, device="cpu")
    return torch.stack([first * side + second, second * side + first], 1)


def _forward(address: int, part: int, zeros: int) -> int:
    job = record(address, JOB)
    count, width, pairs, row, side = job.count, job.width, job.pairs, 4 * job.padded, 4 * job.side
    vectors, turned, square = zeros + job.vectors, zeros + job.turned, zeros + job.square
    places = pointer(job.places, np.int64)
    _clear(zeros, job.end)
    for sample in range(part * SAMPLES, min((part + 1) * SAMPLES, job.samples)):
        _gather(job, sample, vectors)
        for i in range(0, count, BLOCK):
            for k in range(0, width, BLOCK):
                corner, place = vectors + i * row + 4 * k, turned + k * side + 4 * i
                transpose_block(corner, row, count - i, BLOCK, place, side)
        for i in range(0, count - 1, TILE_ROWS):
            for j in range(i + 1, count, TILE_COLUMNS):
                multiply_tile(
                    vectors + i * row, row, 4, turned + 4 * j, side, width,
                    zeros, 0, square + i * side + 4 * j, side, count - i, TILE_COLUMNS, NO_FLOOR,
                )  # fmt: skip
        out = pointer(job.products + 4 * sample * (width + pairs), np.float32)
        for k in range(width):
            out[k] = pointer(vectors, np.float32)[k]
        for pair in range(pairs):
            out[width + pair] = pointer(square, np.float32)[places[2 * pair]]
    return 0


def _backward(address: int, part: int, zeros: int) -> int:
    """The pairs' gradients, as a symmetric matrix, times the vectors."""
    job = record(address, JOB)
    count, width, pairs, row, side = job.count, job.width, job.pairs, 4 * job.padded, 4 * job.side
    vectors, square = zeros + job.vectors, zeros + job.square
    places, cells = pointer(job.places, np.int64), pointer(square, np.float32)
    _clear(zeros, job.end)
    for sample in range(part * SAMPLES, min((part + 1) * SAMPLES, job.samples)):
        _gather(job, sample, vectors)
        gradient = job.products + 4 * sample * (width + pairs)
        for pair in range(pairs):
            value = pointer(gradient, np.float32)[width + pair]
            cells[places[2 * pair]] = cells[places[2 * pair + 1]] = value
        for k in range(0, width, TILE_COLUMNS):
            # The dense row was also passed through, and its gradient goes to another tensor.
            multiply_tile(
                square, side, 4, vectors + 4 * k, row, count, gradient + 4 * k, 0,
                job.for_dense + 4 * (sample * width + k), 0, 1, width - k, NO_FLOOR,
            )  # fmt: skip
            for i in range(1, count, TILE_ROWS):
                out = job.for_fields + 4 * ((sample * (count - 1) + i - 1) * width + k)
                multiply_tile(
                    square + i * side, side, 4, vectors + 4 * k, row, count,
                    zeros, 0, out, 4 * width, count - i, width - k, NO_FLOOR,
                )  # fmt: skip
    return 0


@register_jitable
def _gather(job: Any, sample: int, target: int) -> None:
    count, width, padded = job.count, job.width, job.padded
    dense, fields = job.dense + 4 * sample * width, job.fields + 4 * sample * (count - 1) * width
    for i in range(count):
        source = fields + 4 * (i - 1) * width if i else dense
        for k in range(0, width, TILE_COLUMNS):
            prefetch(source + 4 * ((count - 1) * width + k), TILE_BYTES)
            copy_padded(source + 4 * k, target + 4 * (i * padded + k), width - k, TILE_COLUMNS)


@register_jitable
def _clear(address: int, size: int) -> None:
    for i in range(size):
        pointer(address, np.uint8)[i] = 0
