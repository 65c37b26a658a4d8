"""Piecewise linear functions of each number, on our kernels."""

from typing import Any

import torch
from torch import Tensor

from serrate.kernels.cpu.dense.piecewise import add_gradient, evaluate
from serrate.kernels.dispatch import differentiates_on_kernels


def piecewise(x: Tensor, edges: Tensor, lines: Tensor) -> Tensor:
    """`[B, N, C]` in float32, for constants `x` [B, N].

    `lines` [N, pieces, 2, C] holds intercepts and slopes, and the sorted `edges` part the pieces.
    """
    values: Tensor = _Piecewise.apply(*(t.float().contiguous() for t in (x, edges, lines)))
    return values


class _Piecewise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edges: Tensor, lines: Tensor) -> Tensor:
        ctx.save_for_backward(x, edges)
        return evaluate(x, edges, lines)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        gradient, x, edges = (tensor.contiguous() for tensor in (gradient, *ctx.saved_tensors))
        _, numbers, width = gradient.shape
        lines = x.new_zeros(numbers, len(edges) + 1, 2, width)
        if differentiates_on_kernels(gradient, x, edges):
            add_gradient(x, edges, lines, gradient)
            return None, None, lines
        places = torch.arange(numbers, device=x.device), torch.bucketize(x, edges, right=True)
        terms = torch.stack([gradient, gradient * x.unsqueeze(2)], dim=2)
        return None, None, lines.index_put(places, terms, accumulate=True)
