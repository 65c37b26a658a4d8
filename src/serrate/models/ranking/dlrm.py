"""DLRM (Naumov et al. 2019), with TorchRec's constructors and `state_dict` keys."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.models.base import Device
from serrate.models.layers import MLP, CrossNet, Fields, Linear, Stack, join, require_positive
from serrate.ops.interaction import dot_interaction
from serrate.sparse import KeyedJaggedTensor


class DLRM(nn.Module):
    """An MLP turns the numbers into one more field; another reads all pairwise dot products.

    The tables and the last of `dense_arch_layer_sizes` share one width. The last of
    `over_arch_layer_sizes` is the number of logits.
    """

    def __init__(
        self,
        embedding_bag_collection: EmbeddingBagCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        dense_device: Device = None,
        *,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not dense_arch_layer_sizes or not over_arch_layer_sizes:
            raise SerrateError("DLRM needs at least one layer size for each of its two MLPs.")
        require_positive(over_arch_layer_sizes=over_arch_layer_sizes)
        self.sparse_arch = Fields(embedding_bag_collection)
        bottom = MLP(max(dense_in_features, 1), dense_arch_layer_sizes, device=dense_device)
        self.dense_arch = nn.Sequential(OrderedDict(model=bottom))
        self.inter_arch, size = self._interaction(bottom.out_size, dense_device)
        *hidden, outputs = over_arch_layer_sizes
        top = MLP(size, hidden, dropout=dropout, device=dense_device)
        head = Linear(top.out_size, outputs, device=dense_device)
        self.over_arch = nn.Sequential(OrderedDict(model=Stack(top, head)))

    def _interaction(self, width: int, device: Device) -> tuple[nn.Module, int]:
        """The layer that mixes the fields, and the size of its output."""
        fields = len(self.sparse_arch.widths)
        if fields and self.sparse_arch.common_width("DLRM") != width:
            raise SerrateError(
                f"DLRM's dense MLP ends at width {width}, but its tables have width"
                f" {self.sparse_arch.widths[0]}. End dense_arch_layer_sizes with the tables' width."
            )
        return DotInteraction(), width + fields * (fields + 1) // 2

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        pooled = self.sparse_arch(dense_features, sparse_features)
        if not dense_features.shape[1]:
            # A learned constant field: its dot products are the other fields' linear terms.
            dense_features = dense_features.new_ones(dense_features.shape[0], 1)
        logits: Tensor = self.over_arch(self.inter_arch(self.dense_arch(dense_features), pooled))
        return logits


class DLRM_DCN(DLRM):
    """MLPerf's DLRM: low-rank cross layers in place of the dot products. Widths may differ."""

    def __init__(
        self,
        embedding_bag_collection: EmbeddingBagCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        dcn_num_layers: int,
        dcn_low_rank_dim: int,
        dense_device: Device = None,
        *,
        dropout: float = 0.0,
    ) -> None:
        self._cross_shape = dcn_num_layers, dcn_low_rank_dim
        super().__init__(
            embedding_bag_collection,
            dense_in_features,
            dense_arch_layer_sizes,
            over_arch_layer_sizes,
            dense_device,
            dropout=dropout,
        )

    def _interaction(self, width: int, device: Device) -> tuple[nn.Module, int]:
        size = width + self.sparse_arch.size
        return CrossInteraction(CrossNet(size, *self._cross_shape, device)), size


class DotInteraction(nn.Module):
    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        width = dense.shape[1]
        return dot_interaction(dense, pooled.unflatten(1, (pooled.shape[1] // width, width)))


class CrossInteraction(nn.Module):
    def __init__(self, crossnet: CrossNet) -> None:
        super().__init__()
        self.crossnet = crossnet

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        crossed: Tensor = self.crossnet(join(dense, pooled))
        return crossed
