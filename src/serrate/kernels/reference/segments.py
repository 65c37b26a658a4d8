"""The softmax and the matrix products of each jagged row. Values are matrices `[T, D]`."""

from itertools import pairwise

import torch
from torch import Tensor

from serrate.kernels.positions import row_of_each


def softmax(x: Tensor, offsets: Tensor) -> Tensor:
    """Down each column."""
    rows = row_of_each(offsets, x.shape[0])
    peaks = x.new_full((offsets.shape[0], x.shape[1]), -torch.inf)
    weights = (x - peaks.scatter_reduce(0, rows[:, None].expand_as(x), x, "amax")[rows]).exp()
    return weights / _sums(weights, offsets, rows)


def softmax_gradient(out: Tensor, gradient: Tensor, offsets: Tensor) -> Tensor:
    return out * (gradient - _sums(out * gradient, offsets, row_of_each(offsets, len(out))))


def dense_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    """`[T, N]`: each row times its own matrix of `y` [B, D, N]."""
    out = x.new_empty(len(x), y.shape[2])
    for row, (start, end) in enumerate(pairwise(offsets.tolist())):
        out[start:end] = x[start:end] @ y[row]
    return out


def jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    """`[B, D, N]`: each row, transposed, times that of `y` [T, N]."""
    out = x.new_empty(len(offsets) - 1, x.shape[1], y.shape[1])
    for row, (start, end) in enumerate(pairwise(offsets.tolist())):
        out[row] = x[start:end].T @ y[start:end]
    return out


def _sums(x: Tensor, offsets: Tensor, rows: Tensor) -> Tensor:
    return x.new_zeros(offsets.shape[0], x.shape[1]).index_add(0, rows, x)[rows]
