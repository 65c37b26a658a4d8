"""DeepFM (Guo et al. 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.models.layers import MLP, Fields, Linear, in_turn, join
from serrate.ops.interaction import factorization
from serrate.ops.linear import linear
from serrate.sparse import KeyedJaggedTensor


class DeepFM(nn.Module):
    """A linear model, a factorization machine and an MLP over the same embeddings, summed.

    Column k of an id's row is its linear term for output k, which spares a second set of tables.
    The other columns make the pairs' dot products, with weights that start at `pair_weight`.
    The features in `pairs_only` have no linear term. A history in the item's table should have
    none, or each user's leaning is learnt into the terms of the items that they met before.
    """

    linear_terms: Tensor
    gains: Tensor
    kept: Tensor
    _masked = False

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int,
        out_features: int = 1,
        *,
        layer_sizes: Sequence[int] = (256, 128),
        pair_weight: float = 1.0,
        pairs_only: Sequence[str] = (),
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.fields = Fields(tables)
        count, width = self.shape = len(self.fields.widths), self.fields.common_width("DeepFM")
        size = self.fields.size + dense_in_features
        self.deep = MLP(size, layer_sizes, dropout=dropout, batch_norm=batch_norm)
        self.head = Linear(self.deep.out_size, out_features)
        self.linear = Linear(dense_in_features, out_features, False) if dense_in_features else None

        # Both sums over the fields are scaled down where there are many, to stay of one size.
        chosen = torch.eye(out_features, width) * (torch.arange(width) < width // 2)
        others = 1 - chosen.sum(0)
        self.register_buffer("linear_terms", chosen * min(2, 5 / max(count, 1) ** 0.5))
        start = pair_weight * 7 / max(count, 7)
        self.pair_weight = nn.Parameter(start * others.repeat(out_features, 1))
        # The MLP would amplify what the rows know by heart. So it is not shown the linear terms,
        # and hears less from large tables, whose rows are each seen seldom.
        gains = (500 / torch.tensor(self.fields.rows)).sqrt().clamp(0.25, 1)
        self.register_buffer("gains", torch.outer(gains, others).flatten())
        if pairs_only:
            names = [
                name for table in tables.embedding_bag_configs() for name in table.feature_names
            ]
            if not set(pairs_only) <= set(names):
                raise SerrateError(f"pairs_only is {pairs_only!r}. List features from {names}.")
            whole = torch.tensor([name not in pairs_only for name in names])
            self.register_buffer("kept", others.maximum(whole.unsqueeze(1)).flatten())
            self._masked = True

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        pooled = self.fields(dense_features, sparse_features)
        if self._masked:
            pooled = pooled * self.kept
        logits: Tensor | float = 0.0 if self.linear is None else self.linear(dense_features)
        if self.fields.size:
            scaled, terms = factorization(
                pooled.unflatten(1, self.shape), self.gains.view(self.shape)
            )
            weights = torch.cat([self.linear_terms, self.pair_weight], dim=1)
            pooled, logits = scaled.flatten(1), logits + linear(terms, weights, None)
        return in_turn(join(pooled, dense_features), self.deep, self.head) + logits
