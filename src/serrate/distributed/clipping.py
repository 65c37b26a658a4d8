"""Clipping by the norm of the whole model's gradient, however it is sharded."""

import torch
from torch import Tensor, nn

from serrate.distributed.comm.collectives import sum_over_ranks
from serrate.embedding.gradient import RowGradient, sum_together
from serrate.embedding.table import Table


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale all gradients down to a 2-norm of `max_norm`, and return the norm that they had.

    Shards of tables count once each, by one all-reduce, so every rank must call this.
    """
    shards = {m.weight for m in model.modules() if isinstance(m, Table) and m.shard_sum}
    gradients = {p: p.grad for p in model.parameters() if p.grad is not None}
    sum_together(gradients.values())
    squares = {parameter: _square(gradient) for parameter, gradient in gradients.items()}
    device = next((square.device for square in squares.values()), None)
    zero = torch.zeros((), device=device)
    total = torch.stack([zero, *(s for p, s in squares.items() if p in shards)]).sum()
    if any(shard.requires_grad for shard in shards):
        total = sum_over_ranks(total.float())
    norm = torch.stack([total, *(s for p, s in squares.items() if p not in shards)]).sum().sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients.values():
        gradient.mul_(factor)
    return norm


def _square(gradient: Tensor) -> Tensor:
    if isinstance(gradient, RowGradient):
        gradient = gradient.summed()[1]
    elif gradient.is_sparse:
        gradient = gradient.coalesce().values()
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(gradient, dtype=dtype)
    return norm.square()
