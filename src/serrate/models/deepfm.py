"""DeepFM (Guo et al. 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.kernels.dense.linear import linear
from serrate.models.layers import MLP, Fields, Linear, join
from serrate.sparse import KeyedJaggedTensor


class DeepFM(nn.Module):
    """A linear model, a factorization machine and an MLP over the same embeddings, summed.

    An id's linear term is a projection of its embedding, which spares a second set of tables.
    """

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int,
        out_features: int = 1,
        *,
        layer_sizes: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.fields = Fields(tables)
        self.shape = len(self.fields.widths), self.fields.common_width("DeepFM")
        size = self.fields.size + dense_in_features
        self.linear = Linear(size, out_features, bias=False)
        self.deep = MLP(size, layer_sizes, dropout=dropout, batch_norm=batch_norm)
        self.head = Linear(self.deep.out_size, out_features)
        # Each output weighs the embedding's columns its own way; all start as plain dot products.
        self.pair_weight = nn.Parameter(torch.ones(out_features, self.shape[1]))

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        pooled = self.fields(dense_features, sparse_features)
        x = join(pooled, dense_features)
        logits: Tensor = self.linear(x) + self.head(self.deep(x))
        if self.shape[0] < 2:
            return logits
        fields = pooled.unflatten(1, self.shape)
        pairs = (fields.sum(1).square() - fields.square().sum(1)) / 2
        return logits + linear(pairs, self.pair_weight, None)
