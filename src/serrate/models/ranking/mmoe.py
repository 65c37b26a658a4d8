"""Multi-gate mixture of experts (Ma et al. 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.models.layers import MLP, Fields, Linear, Stack, join, require_positive
from serrate.sparse import KeyedJaggedTensor


class MMoE(nn.Module):
    """Shared expert MLPs; each of `out_features` labels mixes them for a tower of its own."""

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int,
        out_features: int = 2,
        *,
        layer_sizes: Sequence[int] = (128, 64),
        experts: int = 4,
        tower_layer_sizes: Sequence[int] = (32,),
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        require_positive(experts=[experts])
        self.fields = Fields(tables)
        size = self.fields.size + dense_in_features
        self.experts = nn.ModuleList(
            MLP(size, layer_sizes, dropout=dropout, batch_norm=batch_norm) for _ in range(experts)
        )
        self.gates = Linear(size, out_features * experts)
        self.towers = nn.ModuleList()
        for _ in range(out_features):
            tower = MLP([size, *layer_sizes][-1], tower_layer_sizes)
            self.towers.append(Stack(tower, Linear(tower.out_size, 1)))

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        x = join(self.fields(dense_features, sparse_features), dense_features)
        opinions_BEH = torch.stack([expert(x) for expert in self.experts], dim=1)
        shares_BKE = self.gates(x).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        mixed_BKH = shares_BKE @ opinions_BEH
        return torch.cat([tower(mixed_BKH[:, k]) for k, tower in enumerate(self.towers)], dim=1)
