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

from serrate.kernels.cpu.dense.micro_kernels import small_gemm
from serrate.kernels.cpu.dense.packing import copy, pack
from serrate.kernels.cpu.launcher import Kernel, job, job_type, run
from serrate.kernels.cpu.simd import VLEN
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import addresses, new_floats

SAMPLES = 64  # in a part
# Scratch holds three matrices, the last two at the offsets given in the job: the vectors
# [VLEN + count, padded], their `transpose` [padded, side], and `square` [count, side].
JOB = job_type(
    "dense fields products for_dense for_fields places"
    " samples count width padded side pairs transpose square end"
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
    count = fields + 1
    padded, side = (math.ceil(size / VLEN) * VLEN for size in (width, count))
    transpose = 4 * (count + VLEN) * padded
    square = transpose + 4 * padded * side
    end, places = square + 4 * count * side, _places(count, side)
    sizes = samples, count, width, padded, side, len(places), transpose, square, end
    found = addresses(*tensors) + addresses(places, of=[torch.int32])
    run([job(kernel, math.ceil(samples / SAMPLES), *found, *sizes)], end)


@cache
def _places(count: int, side: int) -> Tensor:
    """Where each pair (i, j), and its mirror (j, i), lies in the square."""
    first, second = torch.triu_indices(count, count, 1, device="cpu")
    return torch.stack([first * side + second, second * side + first], 1).int()


def _forward(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    count, width, pairs, row, side = job.count, job.width, job.pairs, 4 * job.padded, 4 * job.side
    transpose, square = scratch + job.transpose, scratch + job.square
    # The spare columns come first, where the fewest rows have a pair.
    spare, vectors = job.side - count, scratch + VLEN * row
    places, cells = pointer(job.places, np.uint32), pointer(square + 4 * spare, np.float32)
    _clear(scratch, job.end)
    for sample in range(part * SAMPLES, min((part + 1) * SAMPLES, job.samples)):
        out = job.products + 4 * sample * (width + pairs)
        ahead = job.fields + _gather(job, sample, vectors), out
        pack((vectors - spare * row, row, 4, job.side, width), 0, False, transpose, side)
        for j in range(0, job.side, VLEN):
            right, shape = (transpose + 4 * j, side), (j + VLEN - spare - 1, width, VLEN)
            ahead = small_gemm((vectors, row), right, (square + 4 * j, side), shape, ahead)
        copy(vectors, out, width)
        for pair in range(pairs):
            pointer(out, np.float32)[width + pair] = cells[places[2 * pair]]
    return 0


def _backward(address: int, part: int, vectors: int) -> int:
    """The pairs' gradients, as a symmetric matrix, times the vectors."""
    job = record(address, JOB)
    count, width, pairs, row, side = job.count, job.width, job.pairs, 4 * job.padded, 4 * job.side
    square = vectors + job.square
    places, cells = pointer(job.places, np.uint32), pointer(square, np.float32)
    _clear(vectors, job.end)
    for sample in range(part * SAMPLES, min((part + 1) * SAMPLES, job.samples)):
        end = _gather(job, sample, vectors)
        ahead = job.fields + end, job.for_fields + end
        gradient = pointer(job.products + 4 * sample * (width + pairs), np.float32)
        for pair in range(pairs):
            cells[places[2 * pair]] = cells[places[2 * pair + 1]] = gradient[width + pair]
        for k in range(0, width + pairs, 16):
            prefetch(job.products + 4 * ((sample + 1) * (width + pairs) + k), 64)
        dense = job.for_dense + 4 * sample * width
        fields = job.for_fields + 4 * sample * (count - 1) * width
        for k in range(0, width, VLEN):
            right, out = (vectors + 4 * k, row), (fields + 4 * k, 4 * width)
            small_gemm((square, side), right, (dense + 4 * k, 0), (1, count, width - k), ahead)
            shape = count - 1, count, width - k
            ahead = small_gemm((square + side, side), right, out, shape, ahead)
        for k in range(width):  # The dense row was also passed through.
            pointer(dense, np.float32)[k] += gradient[k]
    return 0


@register_jitable
def _gather(job: Any, sample: int, target: int) -> int:
    """Copy a sample's vectors, and give the offset of the next sample's fields."""
    count, width, row = job.count, job.width, 4 * job.padded
    copy(job.dense + 4 * sample * width, target, width)
    offset: int = 4 * sample * (count - 1) * width
    for i in range(1, count):
        copy(job.fields + offset, target + i * row, width)
        offset += 4 * width
    return offset


@register_jitable
def _clear(address: int, size: int) -> None:
    for i in range(size):
        pointer(address, np.uint8)[i] = 0
