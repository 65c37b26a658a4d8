"""Models and layers whose arguments or outputs are not those of Serrate's own."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from serrate import models
from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.models.base import Device
from serrate.models.layers import CrossNet, Linear


class Perceptron(nn.Module):
    def __init__(
        self,
        in_size: int,
        out_size: int,
        bias: bool = True,
        activation: Any = torch.relu,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self._linear = Linear(in_size, out_size, bias, device, dtype)
        self._activation_fn = activation

    def forward(self, input: Tensor) -> Any:
        return self._activation_fn(self._linear(input))


class MLP(nn.Sequential):
    """`activation` is "relu", "sigmoid", a function, a module, or a class of module."""

    def __init__(
        self,
        in_size: int,
        layer_sizes: Sequence[int],
        bias: bool = True,
        activation: Any = torch.relu,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
        activation_on_last: bool = True,
    ) -> None:
        if activation in ("relu", "sigmoid"):
            activation = getattr(torch, activation)
        if not callable(activation):
            raise SerrateError(f"activation is {activation!r}. Use 'relu', 'sigmoid' or a module.")
        layers = []
        for number, (size, next_size) in enumerate(pairwise([in_size, *layer_sizes]), 1):
            own = activation if activation_on_last or number < len(layer_sizes) else nn.Identity
            own = own() if isinstance(own, type) else own
            layers.append(Perceptron(size, next_size, bias, own, device, dtype))
        super().__init__(OrderedDict(_mlp=nn.Sequential(*layers)))


class LowRankCrossNet(CrossNet):
    def __init__(self, in_features: int, num_layers: int, low_rank: int = 1) -> None:
        super().__init__(in_features, num_layers, low_rank)


class DLRM_Projection(models.DLRM):
    """DLRM whose dot products are between two sets of vectors, each an MLP's of all fields."""

    def __init__(
        self,
        embedding_bag_collection: EmbeddingBagCollection,
        dense_in_features: int,
        dense_arch_layer_sizes: Sequence[int],
        over_arch_layer_sizes: Sequence[int],
        interaction_branch1_layer_sizes: Sequence[int],
        interaction_branch2_layer_sizes: Sequence[int],
        dense_device: Device = None,
    ) -> None:
        self._branches = interaction_branch1_layer_sizes, interaction_branch2_layer_sizes
        sizes = dense_arch_layer_sizes, over_arch_layer_sizes
        super().__init__(embedding_bag_collection, dense_in_features, *sizes, dense_device)

    def _interaction(self, width: int, device: Device) -> tuple[nn.Module, int]:
        if any(sizes[-1] % width for sizes in self._branches):
            raise SerrateError(f"end each branch's layer sizes with a multiple of {width}.")
        fields = width + self.sparse_arch.size
        left, right = (models.MLP(fields, sizes, device=device) for sizes in self._branches)
        return _Projection(left, right), width + left.out_size * right.out_size // width**2


class _Projection(nn.Module):
    def __init__(self, left: nn.Module, right: nn.Module) -> None:
        super().__init__()
        self.interaction_branch1 = nn.Sequential(OrderedDict(model=left))
        self.interaction_branch2 = nn.Sequential(OrderedDict(model=right))

    def forward(self, dense: Tensor, pooled: Tensor) -> Tensor:
        fields, width = torch.cat([dense, pooled], 1), dense.shape[1]
        left = self.interaction_branch1(fields).unflatten(1, (-1, width))
        right = self.interaction_branch2(fields).unflatten(1, (width, -1))
        return torch.cat([dense, (left @ right).flatten(1)], 1)


class DLRMTrain(nn.Module):
    """`model(batch)` gives the log loss, and `(loss, logits, labels)` with no gradients."""

    def __init__(self, dlrm_module: nn.Module) -> None:
        super().__init__()
        self.model, self.loss_fn = dlrm_module, nn.BCEWithLogitsLoss()

    def forward(self, batch: Any) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        logits = self.model(batch.dense_features, batch.sparse_features).squeeze(-1)
        loss = self.loss_fn(logits, batch.labels.float())
        return loss, (loss.detach(), logits.detach(), batch.labels)
