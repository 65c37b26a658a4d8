"""What the dense kernels know of a fully connected layer."""

from typing import NamedTuple

from torch import Tensor


class Layer(NamedTuple):
    """`F.linear`; with `relu`, followed by ReLU and then `dropout`."""

    weight: Tensor
    bias: Tensor | None
    relu: bool = False
    dropout: float = 0.0
