"""The layers that the models share. Attribute names that look private are TorchRec's keys."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.embedding.collections import Collection
from serrate.errors import SerrateError
from serrate.kernels.request import Layer
from serrate.models.base import Device
from serrate.ops.linear import linear, relu_dropout, run_layers
from serrate.sparse import KeyedJaggedTensor
from serrate.torch_private import SelfConverting, has_hooks


class Linear(nn.Linear):
    """`nn.Linear` on the fast CPU kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Perceptron(nn.Module):
    """Linear, batch norm if asked, ReLU, dropout."""

    def __init__(
        self, in_size: int, out_size: int, dropout: float, batch_norm: bool, device: Device
    ) -> None:
        super().__init__()
        self._linear = Linear(in_size, out_size, device=device)
        self.norm = nn.BatchNorm1d(out_size, device=device) if batch_norm else None
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        if layer := self.as_layer():
            return run_layers(x, [layer])
        x, norm = self._linear(x), self.norm
        if norm is not None and self.training and x.shape[0] < 2:  # Too few rows for a variance.
            x = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        elif norm is not None:
            x = norm(x)
        return relu_dropout(x, self.dropout if self.training else 0.0)

    def as_layer(self) -> Layer | None:
        """All of it as one step for the kernels, unless a part has to be called."""
        inner = self._linear
        if self.norm is not None or type(inner) is not Linear or _is_watched(inner):
            return None
        return Layer(inner.weight, inner.bias, True, self.dropout if self.training else 0.0)


class MLP(nn.Module):
    """Fully connected layers, each followed by ReLU: `[B, in_size] -> [B, self.out_size]`."""

    def __init__(
        self,
        in_size: int,
        layer_sizes: Sequence[int],
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        require_positive(layer_sizes=layer_sizes)
        if not 0 <= dropout < 1:
            raise SerrateError(f"dropout is {dropout}. Give the share to drop, from 0 to under 1.")
        sizes = [in_size, *layer_sizes]
        self.out_size = sizes[-1]
        self._mlp = Stack(
            *(Perceptron(*pair, dropout, batch_norm, device) for pair in pairwise(sizes))
        )

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self._mlp(x)
        return out


class Stack(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return in_turn(input, *self)


def in_turn(x: Tensor, *modules: nn.Module) -> Tensor:
    """Apply MLPs and linear layers. The kernels run them as one, where nothing could tell."""
    layers: list[Layer] = []
    if all(_flatten(module, layers) for module in modules):
        return run_layers(x, layers)
    for module in modules:
        x = module(x)
    return x


def _flatten(module: nn.Module, layers: list[Layer]) -> bool:
    """Append the module's layers, unless it must be called: it is watched, or not quite ours."""
    if _is_watched(module):
        return False
    if type(module) is Linear:
        layers.append(Layer(module.weight, module.bias))
        return True
    if type(module) is Perceptron and (layer := module.as_layer()):
        layers.append(layer)
        return True
    if type(module) is MLP:
        return _flatten(module._mlp, layers)
    return type(module) is Stack and all(_flatten(part, layers) for part in module)


def _is_watched(module: nn.Module) -> bool:
    """Whether a compiler, a hook or a replaced `forward` would miss a call that was left out."""
    return torch.compiler.is_compiling() or has_hooks(module) or "forward" in vars(module)


class CrossNet(nn.Module):
    """DCNv2's layers `x <- x0 * (W x + b) + x`; with a `rank`, the matrix is the product `W V`."""

    def __init__(self, size: int, layers: int, rank: int | None, device: Device = None) -> None:
        super().__init__()
        require_positive(cross_layers=[layers], rank=[] if rank is None else [rank])

        def matrices(*shape: int) -> nn.ParameterList:
            empty = (torch.empty(shape, device=device) for _ in range(layers))
            return nn.ParameterList(map(nn.init.xavier_normal_, empty))

        self.W_kernels = matrices(size, rank or size)
        self.V_kernels = matrices(rank, size) if rank else None
        self.bias = nn.ParameterList(torch.zeros(size, device=device) for _ in range(layers))

    def forward(self, first: Tensor) -> Tensor:
        x = first
        for layer, (weight, bias) in enumerate(zip(self.W_kernels, self.bias, strict=True)):
            narrow = x if self.V_kernels is None else linear(x, self.V_kernels[layer], None)
            x = torch.addcmul(x, first, linear(narrow, weight, bias))
        return x


class HoldsTables(SelfConverting):
    """A module with no tensors but its children's, whose `double()` leaves its tables in float32.

    That is the most that a table can hold, and what every lookup gives.
    """

    def convert(self, conversion: Callable[[Tensor], Tensor]) -> bool:
        collections = [child for child in self.children() if isinstance(child, Collection)]
        if not collections:
            return False
        probe = conversion(torch.empty(0, dtype=torch.float32, device=collections[0].device))
        for child in self.children() if probe.dtype == torch.float64 else ():
            child.to(probe.device, torch.float32 if child in collections else probe.dtype)
        return probe.dtype == torch.float64


class Fields(HoldsTables):
    """Every feature's pooled embedding, side by side in declared order: `[B, self.size]`."""

    def __init__(self, tables: EmbeddingBagCollection) -> None:
        super().__init__()
        configs = tables.embedding_bag_configs()
        self.widths = [config.embedding_dim for config in configs for _ in config.feature_names]
        self.rows = [config.num_embeddings for config in configs for _ in config.feature_names]
        self.size = sum(self.widths)
        # A log of nothing but numbers has no tables, and no features from which to tell B.
        self.embedding_bag_collection = tables if configs else None

    def common_width(self, model: str) -> int:
        """The width of every table, for a model that multiplies fields with one another."""
        if len(set(self.widths)) > 1:
            raise SerrateError(
                f"{model} needs tables of one width, and these have {sorted(set(self.widths))}."
                " Give them one embedding_dim, or use DCNv2, which takes any."
            )
        return self.widths[0] if self.widths else 0

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        if self.embedding_bag_collection is None:
            return dense_features[:, :0]
        pooled: Tensor = self.embedding_bag_collection(sparse_features).values()
        return pooled


def join(*parts: Tensor) -> Tensor:
    """Concatenate columns, with no copy where only one part has any."""
    filled = [part for part in parts if part.shape[1]] or [parts[0]]
    return filled[0] if len(filled) == 1 else torch.cat(filled, dim=1)


def require_positive(**settings: Sequence[int]) -> None:
    for name, sizes in settings.items():
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise SerrateError(f"{name} holds {list(sizes)}. Use whole numbers of 1 or more.")
