"""Tiles of matrices, and a softmax that takes its scores a tile at a time."""

import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.memory import addressable, addresses

BLOCK = tl.constexpr(32)  # rows in a tile
WIDEST = 128  # Wider tiles would not fit in shared memory, and go to the reference.
LOWEST = tl.constexpr(-3e38)  # a finite peak, so that a row of -inf gives no NaN


def side(width: int) -> int:
    """Of a tile that holds this many columns, and that `tl.dot` takes."""
    return max(int(triton.next_power_of_2(width)), 16)


def ready(*tensors: Tensor) -> list[Tensor]:
    """Contiguous, and known to have memory on one device."""
    found = [addressable(tensor) for tensor in tensors]
    addresses(*found, of={tensor.dtype for tensor in found}, on=found[0].device)
    return found


@triton.jit
def read(
    start: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Zeros from row `end` and column `width` on."""
    inside = (rows < end)[:, None] & (columns < width)[None, :]
    return tl.load(start + rows[:, None].to(tl.int64) * stride + columns[None, :], inside, 0)


@triton.jit
def write(
    start: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
) -> None:
    inside = (rows < end)[:, None] & (columns < width)[None, :]
    tl.store(start + rows[:, None].to(tl.int64) * stride + columns[None, :], tile, inside)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")


@triton.jit
def softmax_step(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's peak, its total weight and its weighted values, with one more tile counted."""
    higher = tl.maximum(peak, tl.max(tl.where(scores == scores, scores, LOWEST), 1))
    weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    return (
        higher,
        total * shrink + tl.sum(weights, 1),
        sums * shrink[:, None] + dot(weights, values),
    )


@triton.jit
def first_above(sorted_values: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """For each of `wanted`, the place of the first value that is above it."""
    low, high = wanted * 0, wanted * 0 + count
    while tl.max(high - low) > 0:
        middle, open = (low + high) // 2, low < high
        above = tl.load(sorted_values + middle, open, 0) > wanted
        low, high = tl.where(open & ~above, middle + 1, low), tl.where(open & above, middle, high)
    return low
