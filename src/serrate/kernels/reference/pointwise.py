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
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        # In units of `floor`, since ONNX's optimizer drops a term that is so near 0.
        squares = wide.square().sum(1, keepdim=True) * (how.weight / how.floor) + 1
        x = (wide * (squares.rsqrt() * how.floor**-0.5)).to(x.dtype)
    x = x * how.scale if gate is None else x * gate * how.scale
    return F.dropout(x, how.dropout) if how.dropout else x


class NormedLayer(NamedTuple):
    """`norm(x, gate, how) @ weight.T`: in `chunks` after a SiLU, or plus `bias` and `residual`."""

    x: Tensor
    gate: Tensor | None
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    how: Norm
    chunks: int


def normed_layer(call: NormedLayer) -> tuple[Tensor, ...]:
    out = F.linear(norm(call.x, call.gate, call.how), call.weight, call.bias)
    if call.chunks:
        return F.silu(out).chunk(call.chunks, 1)
    return (out if call.residual is None else call.residual + out,)
