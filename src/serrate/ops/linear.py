"""Fully connected layers with their ReLU and dropout, on our kernels wherever they apply."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.kernels.dispatch import (
    autocasts_to_bfloat16,
    differentiates_on_kernels,
    repays_a_launch,
    runs_on_kernels,
    torch_multiplies,
)
from serrate.kernels.request import Layer


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    return run_layers(x, [Layer(weight, bias, relu, dropout)])


def run_layers(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """One layer after another. Float32, which all lookups give, takes the weights' type."""
    if layers and x.dtype == torch.float32 != layers[0].weight.dtype:
        x = x.to(layers[0].weight.dtype)
    if _suits_kernels(x, layers):
        from serrate.kernels.cpu.dense import mlp

        x, parameters = x.float().contiguous(), (part for layer in layers for part in layer[:2])
        if not torch.is_grad_enabled():  # Recording costs as much as a small layer does.
            return mlp.forward(x, layers, autocasts_to_bfloat16())[-1]
        fused: Tensor = _Layers.apply([layer[2:] for layer in layers], x, *parameters)
        return fused
    for weight, bias, relu, dropout in layers:
        x = F.linear(x, weight, bias)
        x = relu_dropout(x, dropout) if relu else x
    return x


def relu_dropout(x: Tensor, dropout: float) -> Tensor:
    if dropout and x.dim() == 2 and runs_on_kernels(8, x):
        fused: Tensor = _ReluDropout.apply(x.float(), dropout)
        return fused.to(x.dtype)
    return F.dropout(x.relu(), dropout) if dropout else x.relu()


def _suits_kernels(x: Tensor, layers: Sequence[Layer]) -> bool:
    if torch.compiler.is_compiling() or x.dim() != 2 or not runs_on_kernels(math.inf, x):
        return False
    # torch's dropout is slow at any size, and so is its bf16 without AMX.
    always = torch.is_autocast_enabled("cpu") or any(layer.dropout for layer in layers)
    if not always and not repays_a_launch(len(x) * sum(layer.weight.numel() for layer in layers)):
        return False
    tensors = [x, *(tensor for layer in layers for tensor in layer[:2] if tensor is not None)]
    return runs_on_kernels(_uses(x, layers), *tensors) and not torch_multiplies(*tensors)


def _uses(x: Tensor, layers: Sequence[Layer]) -> float:
    """Multiply-adds for each value of `x`; 0 for a mismatch, which torch will explain."""
    size, work = x.shape[1], 0
    for weight, bias, _, _ in layers:
        shape = weight.shape
        if shape[1:] != (size,) or 0 in shape or not weight.is_contiguous():
            return 0
        if bias is not None and not (bias.shape == shape[:1] and bias.is_contiguous()):
            return 0
        size, work = shape[0], work + size * shape[0]
    return work and work / x.shape[1]


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, x: Tensor, *parameters: Any) -> Tensor:
        from serrate.kernels.cpu.dense import mlp

        ctx.settings, ctx.bf16 = settings, autocasts_to_bfloat16()
        outs = mlp.forward(x, _layers(parameters, settings), ctx.bf16)
        # Unless a ReLU needs it, the caller is free to change the result in place.
        ctx.save_for_backward(*parameters, x, *outs[:-1], outs[-1] if settings[-1][0] else None)
        return outs[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from serrate.kernels.cpu.dense import mlp

        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        layers, values = _layers(saved, ctx.settings), saved[2 * len(ctx.settings) :]
        tensors = [tensor for tensor in saved if tensor is not None]
        packed = all(map(Tensor.is_contiguous, tensors))  # A hook may give back any layout.
        if packed and differentiates_on_kernels(gradient, *tensors):
            return None, *mlp.backward(gradient.contiguous(), values, layers, wanted, ctx.bf16)
        found = _differentiable_backward(gradient, values, layers)
        return None, *(part if want else None for part, want in zip(found, wanted, strict=True))


def _layers(parameters: Sequence[Any], settings: Sequence[Any]) -> list[Layer]:
    return [Layer(*parameters[2 * i : 2 * i + 2], *pair) for i, pair in enumerate(settings)]


def _differentiable_backward(
    gradient: Tensor, values: Sequence[Tensor], layers: Sequence[Layer]
) -> list[Tensor]:
    # The saved outputs have no history, so each layer's input is worked out again.
    inputs = [values[0]]
    found: list[Tensor] = []
    for (weight, bias, relu, dropout), out in zip(layers[:-1], values[1:], strict=False):
        x = F.linear(inputs[-1], weight, bias)
        inputs.append(_gated(x, out, dropout) if relu else x)
    for (weight, _, relu, dropout), x, out in [*zip(layers, inputs, values[1:], strict=True)][::-1]:
        gradient = _gated(gradient, out, dropout) if relu else gradient
        found += gradient.sum(0), gradient.T @ x
        gradient = gradient @ weight
    return [gradient, *reversed(found)]


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: float) -> Tensor:
        from serrate.kernels.cpu.dense import activation

        out = activation.relu_dropout(x, dropout)
        ctx.save_for_backward(out)
        ctx.dropout = dropout
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        from serrate.kernels.cpu.dense import activation

        (out,) = ctx.saved_tensors
        if not differentiates_on_kernels(gradient, out):
            return _gated(gradient, out, ctx.dropout), None
        return activation.relu_gradient(gradient.contiguous(), out.contiguous(), ctx.dropout), None


def _gated(x: Tensor, out: Tensor, dropout: float) -> Tensor:
    return torch.where(out <= 0, 0, x) / (1 - dropout)
