"""DCNv2 (Wang et al. 2021)."""

from collections.abc import Sequence

from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.models.layers import MLP, CrossNet, Fields, Linear, join
from serrate.sparse import KeyedJaggedTensor


class DCNv2(nn.Module):
    """Cross layers beside an MLP, or under it if `stacked`. Tables may have any widths."""

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int,
        out_features: int = 1,
        *,
        layer_sizes: Sequence[int] = (256, 128),
        cross_layers: int = 2,
        rank: int | None = None,
        stacked: bool = False,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.fields = Fields(tables)
        size = self.fields.size + dense_in_features
        self.cross = CrossNet(size, cross_layers, rank)
        self.deep = MLP(size, layer_sizes, dropout=dropout, batch_norm=batch_norm)
        self.head = Linear(self.deep.out_size + (0 if stacked else size), out_features)
        self.stacked = stacked

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        x = join(self.fields(dense_features, sparse_features), dense_features)
        crossed = self.cross(x)
        hidden = self.deep(crossed) if self.stacked else join(crossed, self.deep(x))
        logits: Tensor = self.head(hidden)
        return logits
