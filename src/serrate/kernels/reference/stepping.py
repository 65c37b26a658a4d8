"""Optimizer steps: gather, apply the rule, scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate.kernels.memory import is_intercepted, refuse_freed
from serrate.kernels.reference.pooling import sum_rows
from serrate.kernels.reference.rows import round_stochastically
from serrate.kernels.request import RowSum, Target
from serrate.kernels.rules import RULES, Dense, Settings


def update(targets: Sequence[Target], rule: str, settings: Settings) -> None:
    for target, (rows, values) in zip(targets, sum_rows(targets), strict=True):
        update_rows(target, rows, values, rule, settings, lambda sums: sums, values.shape[1])


def update_rows(
    target: Target,
    rows: Tensor,
    gradient: Tensor,
    rule: str,
    settings: Settings,
    row_sum: RowSum,
    row_width: int,
) -> None:
    """Update distinct rows, which may be some columns only of rows `row_width` wide."""

    def mean_square(values: Tensor) -> Tensor:
        return row_sum(values.square().sum(1, keepdim=True)) / row_width

    refuse_freed(target.weight, target.first, target.second)
    weight = target.weight.detach()
    moments = [s if s is None or s.ndim == 2 else s[:, None] for s in (target.first, target.second)]
    w = weight[rows].float()
    if target.average:
        values, clocks, now = target.average
        values[rows] = w.lerp(values[rows], (now - clocks[rows]).exp().float()[:, None])
        clocks[rows] = now
    m, v = (w if moment is None else moment[rows] for moment in moments)
    change, m, v = RULES[rule].change(w, gradient, m, v, settings, mean_square)
    w = w * settings.shrink - change
    if settings.max_norm:
        w = w * (settings.max_norm / (mean_square(w) * row_width).sqrt()).clamp(max=1)
    if weight.dtype != torch.float32:
        names = rows if target.row_ids is None else target.row_ids[rows]
        w = round_stochastically(w, weight.dtype, names, target.seed)
    for stored, new in zip((weight, *moments), (w, m, v), strict=True):
        if stored is not None:
            stored[rows] = new


def update_dense(parameters: Sequence[Dense], rule: str, settings: Settings) -> None:
    refuse_freed(*(tensor for parameter in parameters for tensor in parameter))
    # Joined, many parameters cost an accelerator few launches. Norms need each one apart, and a
    # distributed tensor has to keep its shape.
    kinds = {(p.weight.dtype, is_intercepted(p.weight) and id(p)) for p in parameters}
    apart = RULES[rule].norms or len(kinds) != 1
    for joined in [[p] for p in parameters] if apart else [parameters]:
        weights, gradients, firsts, seconds = zip(*joined, strict=True)
        w = _join(weights)
        m, v = (w if moments[0] is None else _join(moments) for moments in (firsts, seconds))
        change, m, v = RULES[rule].change(w, _join(gradients), m, v, settings, _mean_square)
        for stored, new in ((weights, w * settings.shrink - change), (firsts, m), (seconds, v)):
            if stored[0] is not None:
                _split_into([tensor.detach() for tensor in stored], new)


def _split_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    sizes, dtype = [tensor.numel() for tensor in tensors], tensors[0].dtype
    if len(tensors) == 1:
        tensors[0].copy_(flat)
    elif all(tensor.is_contiguous() and tensor.dtype == dtype for tensor in tensors):
        torch.split_with_sizes_copy(flat.to(dtype), sizes, out=[t.view(-1) for t in tensors])
    else:
        for tensor, part in zip(tensors, flat.split(sizes), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _join(tensors: Sequence[Tensor]) -> Tensor:
    flat = (tensors[0] if len(tensors) == 1 else torch.cat([t.flatten() for t in tensors])).detach()
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def _mean_square(values: Tensor) -> Tensor:
    return values.square().mean()
