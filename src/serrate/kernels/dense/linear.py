import torch.nn.functional as F
from torch import Tensor


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    out = F.linear(x, weight, bias)
    return F.dropout(out.relu(), dropout) if relu else out
