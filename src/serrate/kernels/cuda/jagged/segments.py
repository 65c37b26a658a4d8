"""The softmax and the matrix products of each jagged row. A program takes a row's BLOCK columns."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.jagged.tiles import BLOCK, LOWEST, dot, read, ready, write


def softmax(x: Tensor, offsets: Tensor) -> Tensor:
    return _launch(_softmax, False, x, x, offsets, *x.shape)


def softmax_gradient(out: Tensor, gradient: Tensor, offsets: Tensor) -> Tensor:
    return _launch(_softmax, True, out, gradient, offsets, *out.shape)


def dense_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return _launch(_bmm, False, x, y, offsets, len(x), y.shape[2])


def jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return _launch(_bmm, True, x, y, offsets, len(offsets) - 1, x.shape[1], y.shape[1])


def _launch(
    kernel: Any, variant: bool, x: Tensor, y: Tensor, offsets: Tensor, *shape: int
) -> Tensor:
    out, grid = x.new_empty(shape), (len(offsets) - 1, triton.cdiv(shape[-1], BLOCK.value))
    if out.numel():
        with torch.cuda.device_of(out):
            kernel[grid](*ready(x, y, offsets, out), x.shape[1], shape[-1], variant)
    return out


@triton.jit
def _softmax(
    x: tl.tensor, y: tl.tensor, offsets: tl.tensor, out: tl.tensor, width: tl.tensor,
    _width: tl.tensor, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    columns, top = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), start
    peak, total = tl.full((BLOCK,), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32)
    while top < end:
        rows = top + tl.arange(0, BLOCK)
        tile = read(x, rows, end, width, columns, width)
        if BACKWARD:
            total += tl.sum(tile * read(y, rows, end, width, columns, width), 0)
        else:
            tile = tl.where((rows < end)[:, None], tile, float("-inf"))
            higher = tl.maximum(peak, tl.max(tile, 0))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(tile - higher[None, :]), 0)
            peak = higher
        top += BLOCK
    while start < end:
        rows = start + tl.arange(0, BLOCK)
        tile = read(x, rows, end, width, columns, width)
        if BACKWARD:
            tile *= read(y, rows, end, width, columns, width) - total[None, :]
        else:
            tile = tl.exp(tile - peak[None, :]) / total[None, :]
        write(out, rows, end, width, columns, width, tile)
        start += BLOCK


@triton.jit
def _bmm(
    x: tl.tensor, y: tl.tensor, offsets: tl.tensor, out: tl.tensor, width: tl.tensor,
    count: tl.tensor, JAGGED: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    x += start * width
    if JAGGED:
        y, out, height, depth = y + start * count, out + row * width * count, width, end - start
    else:
        y, out, height, depth = y + row * width * count, out + start * count, end - start, width
    top = 0
    while top < height:
        rows, done, sums = top + tl.arange(0, BLOCK), 0, tl.zeros((BLOCK, BLOCK), tl.float32)
        while done < depth:
            steps = done + tl.arange(0, BLOCK)
            if JAGGED:
                left = tl.trans(read(x, steps, depth, width, rows, height))
            else:
                left = read(x, rows, height, width, steps, depth)
            sums += dot(left, read(y, steps, depth, count, columns, count))
            done += BLOCK
        write(out, rows, height, count, columns, count, sums)
        top += BLOCK
