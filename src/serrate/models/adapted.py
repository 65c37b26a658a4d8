"""What `serrate train` puts around any model so that it suits the data's numbers and labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate.sparse import KeyedJaggedTensor


class Adapted(nn.Module):
    """Spreads each number over `bins` ramps, and puts the outputs in the labels' units.

    A model that outputs 0 then predicts each label's mean, whether that is a click rate of 0.1%
    or a price in millions. The ramps let the first layer learn any piecewise linear function of
    a number, as a tree's splits do.
    """

    starts: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(
        self, model: nn.Module, bins: int, shift: Sequence[float], scale: Sequence[float]
    ) -> None:
        super().__init__()
        self.model, self.bins = model, bins
        self.register_buffer("starts", torch.linspace(-3, 3, bins + 1)[:-1].clone())
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32))
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        if self.bins and dense_features.shape[1]:
            ramps = ((dense_features.unsqueeze(2) - self.starts) * (self.bins / 6)).clamp(0, 1)
            dense_features = torch.cat([dense_features, ramps.flatten(1) - 0.5], dim=1)
        logits: Tensor = self.model(dense_features, sparse_features)
        if logits.dim() == 1:
            logits = logits.unsqueeze(1)
        return logits * self.scale + self.shift
