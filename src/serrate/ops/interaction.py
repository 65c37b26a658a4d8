"""How DLRM and DeepFM multiply their fields, on our kernels wherever they apply."""

from typing import Any

import torch
from torch import Tensor

from serrate.kernels.dispatch import differentiates_on_kernels, runs_on_kernels

_WIDEST = 256  # a factorization machine's sums are held in registers


def dot_interaction(dense: Tensor, fields: Tensor) -> Tensor:
    """`dense` [B, D], followed by the dot product of each pair among it and `fields` [B, F, D].

    With `dense` as vector 0, the pairs run (0, 1), (0, 2), ..., (1, 2), ...
    """
    if runs_on_kernels(fields.shape[1], fields, dense) and dense.shape == fields.shape[::2]:
        from serrate.kernels.cpu.dense.dot_interaction import dot_pairs

        run = _DotInteraction.apply if torch.is_grad_enabled() else dot_pairs
        fused: Tensor = run(dense.float().contiguous(), fields.float().contiguous())
        return fused.to(torch.result_type(dense, fields))
    vectors = _stack(dense, fields)
    products = torch.bmm(vectors, vectors.mT).flatten(1)
    return torch.cat([dense, products.index_select(1, _pair_positions(vectors))], dim=1)


class _DotInteraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, fields: Tensor) -> Tensor:
        from serrate.kernels.cpu.dense.dot_interaction import dot_pairs

        ctx.save_for_backward(dense, fields)
        return dot_pairs(dense, fields)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        from serrate.kernels.cpu.dense.dot_interaction import dot_pairs_gradient

        dense, fields = ctx.saved_tensors
        if differentiates_on_kernels(gradient, dense, fields):
            return dot_pairs_gradient(*(t.contiguous() for t in (gradient, dense, fields)))
        vectors = _stack(dense, fields)
        rows, count, width = vectors.shape
        upper = gradient.new_zeros(rows, count * count)
        upper = upper.index_add(1, _pair_positions(vectors), gradient[:, width:])
        upper = upper.view(rows, count, count)
        result = (upper + upper.mT) @ vectors
        return result[:, 0] + gradient[:, :width], result[:, 1:]


def factorization(fields: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    """`fields` [B, F, D] times constant `gains` [F, D], and the terms [B, 2 D] of the fields alone.

    For each column, those are its sum over the fields, and then over the products of their pairs.
    """
    if (
        runs_on_kernels(4, fields, gains)
        and gains.shape == fields.shape[1:]
        and gains.shape[1] <= _WIDEST
        and gains.dtype == fields.dtype == torch.float32
        and not gains.requires_grad
    ):
        fused: tuple[Tensor, Tensor] = _Factorization.apply(fields.contiguous(), gains.contiguous())
        return fused
    sums = fields.sum(1)
    return fields * gains, torch.cat([sums, (sums * sums - (fields * fields).sum(1)) / 2], dim=1)


class _Factorization(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fields: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
        from serrate.kernels.cpu.dense.factorization import factor_sums

        ctx.save_for_backward(fields, gains)
        return factor_sums(fields, gains)

    @staticmethod
    def backward(ctx: Any, scaled: Tensor, terms: Tensor) -> tuple[Tensor, None]:
        from serrate.kernels.cpu.dense.factorization import factor_sums_gradient

        fields, gains = ctx.saved_tensors
        if differentiates_on_kernels(*(tensors := (fields, gains, scaled, terms))):
            return factor_sums_gradient(*(tensor.contiguous() for tensor in tensors)), None
        sums, pairs = terms.unsqueeze(1).chunk(2, dim=2)
        return scaled * gains + sums + pairs * (fields.sum(1, keepdim=True) - fields), None


def _stack(dense: Tensor, fields: Tensor) -> Tensor:
    return torch.cat([dense.unsqueeze(1), fields], dim=1)


def _pair_positions(vectors: Tensor) -> Tensor:
    count = vectors.shape[1]
    if vectors.is_cuda:  # A copy from the host would wait for the card.
        rows, columns = torch.triu_indices(count, count, 1, device=vectors.device)
        return torch.add(columns, rows, alpha=count)
    positions = [i * count + j for i in range(count) for j in range(i + 1, count)]
    return torch.tensor(positions, dtype=torch.int64, device=vectors.device)
