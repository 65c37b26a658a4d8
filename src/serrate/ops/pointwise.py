"""Norms, gates, dropout and SiLU on matrices, on our kernels wherever they apply."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.kernels.dispatch import runs_on_kernels
from serrate.kernels.reference.pointwise import Norm, norm


def layer_norm(x: Tensor, gate: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """`dropout(gate * layer_norm(x))`, with no scale or shift."""
    return _norm(x, gate, Norm(True, 1 / x.shape[1], 1e-5, dropout=dropout))


def normalize(x: Tensor, length: float = 1.0) -> Tensor:
    """Each row at this length; zeros stay zeros."""
    return _norm(x, None, Norm(False, 1.0, 1e-12, length))


def drop(x: Tensor, share: float) -> Tensor:
    """Dropout. On the kernels it draws one seed from torch's generator, and stores no mask."""
    return _norm(x, None, Norm(dropout=share)) if share else x


def silu_chunks(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """`silu(x).chunk(count, 1)`, where `count` divides the width."""
    if not (_applies(x) and x.shape[1] % count == 0):
        return F.silu(x).chunk(count, 1)
    chunks: tuple[Tensor, ...] = _SiluChunks.apply(x, count)
    return chunks


def _applies(*tensors: Tensor) -> bool:
    alike = (each.dtype == torch.float32 and each.shape == tensors[0].shape for each in tensors)
    return runs_on_kernels(8, *tensors) and all(alike)


def _norm(x: Tensor, gate: Tensor | None, how: Norm) -> Tensor:
    if not _applies(x, x if gate is None else gate):
        return norm(x, gate, how)
    seed = int(torch.randint(1 << 62, (), device="cpu")) if how.dropout else 0
    out: Tensor = _Norm.apply(x, gate, how, seed)
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, how: Norm, seed: int) -> Tensor:
        from serrate.kernels.cpu.jagged import pointwise

        ctx.save_for_backward(x, gate)
        ctx.how, ctx.seed = how, seed
        return pointwise.norm(x, gate, how, seed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from serrate.kernels.cpu.jagged import pointwise

        x, gate = ctx.saved_tensors
        return *pointwise.norm_gradient(x, gate, gradient, ctx.how, ctx.seed), None, None


class _SiluChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> tuple[Tensor, ...]:
        from serrate.kernels.cpu.jagged import pointwise

        ctx.save_for_backward(x)
        return tuple(pointwise.silu_chunks(x, count))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        from serrate.kernels.cpu.jagged import pointwise

        return pointwise.silu_gradient(ctx.saved_tensors[0], gradients), None
