"""Norms and dropout on matrices, and HSTU's two layers, on our kernels wherever they apply."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.kernels.dispatch import repays_a_launch, runs_on_kernels
from serrate.kernels.reference.pointwise import Norm, NormedLayer, norm, normed_layer


def normalize(x: Tensor, length: float = 1.0) -> Tensor:
    """Each row at this length; zeros stay zeros."""
    return _norm(x, Norm(False, 1.0, 1e-12, length))


def drop(x: Tensor, share: float) -> Tensor:
    """Dropout. On the kernels it draws one seed from torch's generator, and stores no mask."""
    return _norm(x, Norm(dropout=share)) if share else x


def norm_linear_silu(x: Tensor, weight: Tensor, chunks: int) -> tuple[Tensor, ...]:
    """`silu(linear(layer_norm(x), weight)).chunk(chunks, 1)`. The norm has no scale or shift."""
    return _layer(NormedLayer(x, None, weight, None, None, _layer_norm(x, 0.0), chunks))


def gated_norm_linear(
    x: Tensor, gate: Tensor, dropout: float, weight: Tensor, bias: Tensor, residual: Tensor
) -> Tensor:
    """`residual + linear(dropout(gate * layer_norm(x)), weight, bias)`."""
    return _layer(NormedLayer(x, gate, weight, bias, residual, _layer_norm(x, dropout), 0))[0]


def _layer_norm(x: Tensor, dropout: float) -> Norm:
    return Norm(True, 1 / x.shape[1], 1e-5, dropout=dropout)


def _seed(how: Norm) -> int:
    return int(torch.randint(1 << 62, (), device="cpu")) if how.dropout else 0


def _norm(x: Tensor, how: Norm) -> Tensor:
    if not (x.dtype == torch.float32 and x.dim() == 2 and runs_on_kernels(8, x)):
        return norm(x, None, how)
    out: Tensor = _Norm.apply(x, how, _seed(how))
    return out


def _layer(call: NormedLayer) -> tuple[Tensor, ...]:
    (rows, width), columns = call.x.shape, call.weight.shape[0]
    shapes = (rows, width), (rows, width), (columns, width), (columns,), (rows, columns)
    given = [(t, shape) for t, shape in zip(call[:5], shapes, strict=True) if t is not None]
    # With no backward pass to spare, torch is quicker on as little as one user's events.
    only_scores = not (torch.is_grad_enabled() or call.how.dropout or torch.compiler.is_compiling())
    if (
        (only_scores and not repays_a_launch(rows * width * columns))
        or not runs_on_kernels(columns, *(tensor for tensor, _ in given))
        or any(tensor.shape != shape or tensor.dtype != torch.float32 for tensor, shape in given)
        or columns % (call.chunks or 1)
    ):
        return normed_layer(call)
    outs: tuple[Tensor, ...] = _NormedLayer.apply(*call, _seed(call.how))
    return outs


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, how: Norm, seed: int) -> Tensor:
        from serrate.kernels.cpu.jagged import pointwise

        ctx.save_for_backward(x)
        ctx.how, ctx.seed = how, seed
        return pointwise.norm(x, how, seed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        from serrate.kernels.cpu.jagged import pointwise

        return pointwise.norm(ctx.saved_tensors[0], ctx.how, ctx.seed, gradient), None, None


class _NormedLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, ...]:
        from serrate.kernels.cpu.jagged import layer

        ctx.save_for_backward(*given[:4])
        ctx.how, ctx.chunks, ctx.seed = given[5:]
        return tuple(layer.forward(NormedLayer(*given[:7]), ctx.seed))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        from serrate.kernels.cpu.jagged import layer

        call = NormedLayer._make([*ctx.saved_tensors, None, ctx.how, ctx.chunks])
        for_residual = gradients[0] if ctx.needs_input_grad[4] else None
        return *layer.backward(call, ctx.seed, gradients), for_residual, None, None, None
