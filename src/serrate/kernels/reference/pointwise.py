"""The steps between a sequence model's products."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """`dropout(gate * scale * y / sqrt(weight * sum(y * y) + floor))`, for each row y of x.

    With `centre`, y is less its mean. The defaults leave x as it is.
    """

    centre: bool = False
    weight: float = 0.0
    floor: float = 1.0
    scale: float = 1.0
    dropout: float = 0.0


def norm(x: Tensor, gate: Tensor | None, how: Norm) -> Tensor:
    if how.centre:
        x = x - x.mean(1, keepdim=True)
    if how.weight:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))  # `floor` is 0 in 16 bits.
        x = (wide * (wide.square().sum(1, keepdim=True) * how.weight + how.floor).rsqrt()).to(
            x.dtype
        )
    x = x * how.scale if gate is None else x * gate * how.scale
    return F.dropout(x, how.dropout) if how.dropout else x
