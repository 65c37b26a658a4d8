"""A fully connected layer with its ReLU and dropout, on our kernels wherever they apply."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.kernels.dense.route import (
    autocasts_to_bfloat16,
    differentiates_on_kernels,
    runs_on_kernels,
    torch_multiplies,
)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    """`F.linear`; with `relu`, followed by ReLU and then `dropout`."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    # Torch explains a mismatch; the kernels would trust it.
    fits = x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1]
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    if fits and runs_on_kernels(weight.shape[0], *tensors) and not torch_multiplies(*tensors):
        # Recording for autograd costs as much as a small layer does.
        run = _Linear.apply if torch.is_grad_enabled() else _layer
        fused: Tensor = run(x.float(), weight, bias, relu, dropout)
        return fused
    out = F.linear(x, weight, bias)
    return relu_dropout(out, dropout) if relu else out


def relu_dropout(x: Tensor, dropout: float) -> Tensor:
    if dropout and x.dim() == 2 and runs_on_kernels(8, x):
        fused: Tensor = _ReluDropout.apply(x.float(), dropout)
        return fused.to(x.dtype)
    return F.dropout(x.relu(), dropout) if dropout else x.relu()


def _layer(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, dropout: float) -> Tensor:
    from serrate.kernels.dense.activation import relu_dropout_
    from serrate.kernels.dense.product import product

    out = product(x, weight.T, bias, relu, autocasts_to_bfloat16())
    return relu_dropout_(out, dropout) if relu and dropout else out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, dropout: float
    ) -> Tensor:
        out = _layer(x, weight, bias, relu, dropout)
        ctx.save_for_backward(x, weight, out if relu else None)
        ctx.dropout, ctx.narrow = dropout, autocasts_to_bfloat16()
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from serrate.kernels.dense.product import product

        x, weight, out = ctx.saved_tensors
        ours = differentiates_on_kernels(gradient, x, weight)
        multiply = partial(product, narrow=ctx.narrow) if ours else torch.mm
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        if out is None:
            total = gradient.sum(0) if for_bias else None
        else:
            gradient, total = _gate(gradient, out, ctx.dropout)
        return (
            multiply(gradient, weight) if for_x else None,
            multiply(gradient.T, x) if for_weight else None,
            total if for_bias else None,
            None,
            None,
        )


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: float) -> Tensor:
        from serrate.kernels.dense.activation import relu_dropout_

        out = relu_dropout_(x.clone(memory_format=torch.contiguous_format), dropout)
        ctx.save_for_backward(out)
        ctx.dropout = dropout
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _gate(gradient, ctx.saved_tensors[0], ctx.dropout)[0], None


def _gate(gradient: Tensor, out: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    from serrate.kernels.dense.activation import gate

    if differentiates_on_kernels(gradient, out):
        return gate(gradient.contiguous(), out.contiguous(), dropout)
    gated = gradient * (out > 0) / (1 - dropout)
    return gated, gated.sum(0)
