"""Learned weights for the places in a list, which let pooling tell its order."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate.sparse import JaggedTensor, KeyedJaggedTensor
from serrate.sparse.bags import row_of_each

PLACES = 64  # counted from the last item; all before those share a weight
_PACE = 4  # so that the weights part within the few hundred steps of a small run


class PositionWeights(nn.Module):
    """Weighs each id of these features by how far it is from the end of its bag."""

    def __init__(self, features: Sequence[str]) -> None:
        super().__init__()
        self.features = list(features)
        # The last item starts at 2. With equal weights, no row would get a gradient from the order.
        start = (1 / torch.arange(1, PLACES + 1)).log1p() / _PACE
        self.logs = nn.Parameter(start.repeat(len(features), 1))

    def table(self) -> Tensor:
        """`[features, PLACES]`"""
        return (_PACE * self.logs.float()).exp()

    def forward(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        weights = self.table()
        return features.reweighted(
            {
                key: weights[number].index_select(0, _places(features[key]))
                for number, key in enumerate(self.features)
            }
        )


def _places(bags: JaggedTensor) -> Tensor:
    """Lengths `[3, 1]` give `[2, 1, 0, 0]`."""
    offsets, count = bags.offsets(), bags.values().shape[0]
    ends = offsets.index_select(0, row_of_each(offsets, count) + 1)
    return (ends - 1 - torch.arange(count, device=ends.device)).clamp(max=PLACES - 1)
