"""What `serrate train` puts around any model so that it suits the data's numbers and labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from serrate.kernels.dispatch import runs_on_kernels
from serrate.models.named_inputs import named_inputs, pick
from serrate.models.ranking.positions import PositionWeights
from serrate.sparse import KeyedJaggedTensor

CURVES = 8  # learned for each number
_REACH = 15.0  # of a logged output, so that a prediction is neither 0 nor infinite


class Adapted(nn.Module):
    """Adds curves of each number to a model's inputs, and puts its outputs in the labels' units.

    A model that outputs 0 then predicts each label's mean, whether that is a click rate of 0.1%
    or a price in millions. A `logged` output is the logarithm of a multiple of `scale`. The ids of
    `ordered` lists get weights by their places.
    """

    shift: Tensor
    scale: Tensor
    logged: Tensor
    _named: tuple[str, ...] = ()  # for a module that an earlier release pickled whole
    _any_logged = False

    def __init__(
        self,
        model: nn.Module,
        numbers: int,
        bins: int,
        shift: Sequence[float],
        scale: Sequence[float],
        logged: Sequence[bool] = (),
        ordered: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.model, self._named = model, named_inputs(model)
        self.curves = Curves(numbers, bins) if numbers and bins else None
        self.positions = PositionWeights(ordered) if ordered else None
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32))
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))
        if any(logged):
            self._any_logged = True
            self.register_buffer("logged", torch.tensor(logged))

    def forward(
        self, dense_features: Tensor, sparse_features: KeyedJaggedTensor, **fields: Any
    ) -> Tensor:
        if self.curves is not None:
            dense_features = dense_features.to(self.curves.rises.dtype)
            numbers = dense_features[:, : len(self.curves.slopes)].contiguous()  # without vectors
            dense_features = torch.cat([dense_features, self.curves(numbers)], dim=1)
        if positions := getattr(self, "positions", None):  # The first release's has none.
            sparse_features = positions(sparse_features)
        named = pick(fields, self._named) if self._named else {}
        logits: Tensor = self.model(dense_features, sparse_features, **named)
        if logits.dim() == 1:
            logits = logits.unsqueeze(1)
        if self._any_logged:
            logits = torch.where(self.logged, logits.float().clamp(-_REACH, _REACH).exp(), logits)
        return logits * self.scale + self.shift


class Curves(nn.Module):
    """Piecewise linear functions of each number (Gorishniy et al. 2022): `[B, N * CURVES]`.

    Each starts as a line, and learns a ramp over each of `bins` stretches that hold about equal
    shares of a standard normal. Weight decay keeps the curves smooth, and flattens those of a
    number that tells nothing.
    """

    low: Tensor
    high: Tensor
    centre: Tensor

    def __init__(self, numbers: int, bins: int) -> None:
        super().__init__()
        edges = 1.2 * torch.special.ndtri(torch.linspace(0, 1, bins + 3)[1:-1])
        low, high = edges[:-1].clone(), edges[1:].clone()
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        # Where each ramp is 0, so that its mean over the rows is about 0 too.
        self.register_buffer("centre", high.lerp(low, torch.special.ndtr((low + high) / 2)))
        self.slopes = nn.Parameter(0.1 * torch.randn(numbers, 1, CURVES))
        self.rises = nn.Parameter(torch.zeros(numbers, bins, CURVES))

    def forward(self, numbers: Tensor) -> Tensor:
        gradients_NRC = self.rises / (2 * (self.high - self.low)).unsqueeze(1)
        if self._runs_on_kernels(numbers):
            with torch.autocast("cpu", enabled=False):
                return self._by_pieces(numbers, gradients_NRC)
        x_NB1 = numbers.T.unsqueeze(2)
        ramps_NBR = torch.minimum(torch.maximum(x_NB1, self.low), self.high) - self.centre
        curves_NBC = x_NB1 * self.slopes + ramps_NBR @ gradients_NRC
        return curves_NBC.transpose(0, 1).flatten(1)

    def _runs_on_kernels(self, numbers: Tensor) -> bool:
        return (
            runs_on_kernels(len(self.low) * CURVES, numbers, self.rises)
            and numbers.shape[1:] == self.rises.shape[:1]
            and numbers.dtype == self.rises.dtype == torch.float32
            and not numbers.requires_grad
        )

    def _by_pieces(self, numbers: Tensor, gradients_NRC: Tensor) -> Tensor:
        """The same, from the line on each piece: below the ramps, on each of them, and above."""
        from serrate.ops.piecewise import piecewise

        ramps = torch.arange(len(self.low), device="cpu")
        past_PR = torch.arange(-1, len(ramps) + 1, device="cpu").unsqueeze(1) - ramps
        levels_PR = self.high * (past_PR > 0) + self.low * (past_PR < 0) - self.centre
        slopes_NPC = self.slopes + nn.functional.pad(gradients_NRC, (0, 0, 1, 1))
        lines = torch.stack([levels_PR @ gradients_NRC, slopes_NPC], dim=2)
        return piecewise(numbers, torch.cat([self.low, self.high[-1:]]), lines).flatten(1)
