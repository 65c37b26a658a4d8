"""The softmax and the matrix products of each jagged row, under FBGEMM's names."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.errors import SerrateError
from serrate.kernels.reference import segments as reference
from serrate.ops.calling import kernels, opaque, widened
from serrate.ops.jagged import dense_to_jagged
from serrate.ops.layout import Jagged, check_rows, pack, unpack
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import row_of_each


def jagged_softmax(x: Jagged) -> Jagged:
    """Over the values of each row, for each of their elements."""
    (values,), offsets = unpack(x)
    flat = widened(values.unsqueeze(-1).flatten(1), values)
    out = (reference.softmax if torch.compiler.is_exporting() else _Softmax.apply)(flat, offsets)
    return pack(x, _narrowed(out.view(values.shape), values))


def jagged_dense_bmm(x: Jagged, y: Tensor) -> Jagged:
    """Each row of `x` [T, D] times its own matrix of `y` [B, D, N]: `[T, N]`."""
    (values,), offsets = unpack(x)
    check_rows(y, offsets, 3)
    if values.dim() != 2 or y.dim() != 3 or values.shape[1] != y.shape[1]:
        raise _mismatch("[T, D] and [B, D, N]", values, y)
    left, right = widened(values, values), widened(y, values)
    if torch.compiler.is_exporting():
        out = (left.unsqueeze(1) @ right[row_of_each(offsets, left.shape[0])]).squeeze(1)
    else:
        out = _DenseBmm.apply(left, right, offsets)
    return pack(x, _narrowed(out, values))


def jagged_jagged_bmm(x: Jagged, y: Jagged) -> Tensor:
    """Each row of `x` [T, D], transposed, times that of `y` [T, N]: `[B, D, N]`."""
    (values, others), offsets = unpack(x, y)
    if values.dim() != 2 or others.dim() != 2:
        raise _mismatch("[T, D] and [T, N]", values, others)
    left, right = widened(values, values), widened(others, values)
    if torch.compiler.is_exporting():
        out = left.new_zeros(offsets.shape[0] - 1, left.shape[1], right.shape[1])
        out = out.index_add(
            0, row_of_each(offsets, left.shape[0]), left[..., None] * right[:, None]
        )
    else:
        out = _JaggedBmm.apply(left, right, offsets)
    return _narrowed(out, values)


def batched_dense_vec_jagged_2d_mul(v: Tensor, a: JaggedTensor | Tensor) -> Tensor:
    """For each row and each of H heads, `v` [B * H, L] weighs `a` [T, H * D]: `[B * H, D]`."""
    (values,), offsets = unpack(a)
    rows = offsets.shape[0] - 1
    heads = v.shape[0] // rows if rows and v.dim() == 2 else 1
    if (
        v.dim() != 2
        or values.dim() != 2
        or not heads
        or v.shape[0] != rows * heads
        or values.shape[1] % heads
    ):
        raise _mismatch("[B * H, L] and [T, H * D]", v, values)
    events = JaggedTensor(values, offsets=offsets)
    weights = dense_to_jagged(v.unflatten(0, (rows, heads)).mT, events)
    every_pair = jagged_jagged_bmm(weights, events).unflatten(2, (heads, -1))
    return torch.diagonal(every_pair, dim1=1, dim2=2).mT.flatten(0, 1)


def _narrowed(out: Tensor, like: Tensor) -> Tensor:
    return out.to(like.dtype) if like.is_floating_point() else out


def _mismatch(wanted: str, *tensors: Tensor) -> SerrateError:
    return SerrateError(
        f"the shapes must be {wanted}, but are {[tuple(x.shape) for x in tensors]}."
    )


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor) -> Tensor:
        out = _per_row(x, [offsets], "softmax", list(x.shape))
        ctx.save_for_backward(out, offsets)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        out, offsets = ctx.saved_tensors
        return _per_row(out, [gradient, offsets], "softmax_gradient", list(out.shape)), None


class _DenseBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(x, y, offsets)
        return _dense_bmm(x, y, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, offsets = ctx.saved_tensors
        return _dense_bmm(gradient, y.mT, offsets), _jagged_bmm(x, gradient, offsets), None


class _JaggedBmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(x, y, offsets)
        return _jagged_bmm(x, y, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, offsets = ctx.saved_tensors
        return _dense_bmm(y, gradient.mT, offsets), _dense_bmm(x, gradient, offsets), None


def _dense_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return _per_row(x, [y, offsets], "dense_bmm", [x.shape[0], y.shape[2]])


def _jagged_bmm(x: Tensor, y: Tensor, offsets: Tensor) -> Tensor:
    return _per_row(x, [y, offsets], "jagged_bmm", [offsets.shape[0] - 1, x.shape[1], y.shape[1]])


@opaque(lambda x, _, __, shape: x.new_empty(shape))
def _per_row(x: Tensor, rest: list[Tensor], kernel: str, shape: list[int]) -> Tensor:
    out: Tensor = getattr(kernels("segments", x), kernel)(x, *rest)
    return out
