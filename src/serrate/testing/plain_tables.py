"""The collections, written with torch's own embedding modules and none of Serrate's kernels.

They have the collections' `state_dict` keys. Their gradients are sparse, which tells
`PlainOptimizer` which rows a step touched.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn

from serrate.embedding import EmbeddingBagConfig, EmbeddingConfig, PoolingType
from serrate.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor

Config = TypeVar("Config", EmbeddingBagConfig, EmbeddingConfig)
Module = TypeVar("Module", bound=nn.Module)


class PlainBags(nn.Module):
    """What an EmbeddingBagCollection must compute, by one `nn.EmbeddingBag` a table."""

    def __init__(
        self, tables: Sequence[EmbeddingBagConfig], is_weighted: bool = False, sparse: bool = True
    ) -> None:
        super().__init__()
        self.tables, self.is_weighted = list(tables), is_weighted
        self.embedding_bags = nn.ModuleDict()
        for table in tables:
            self.embedding_bags[table.name] = nn.EmbeddingBag(
                table.num_embeddings,
                table.embedding_dim,
                mode="sum",
                sparse=sparse,
                include_last_offset=True,
            )

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        outputs = {}
        for key, feature, table in _reads(self.tables):
            bags, module = features[feature], self.embedding_bags[table.name]
            weights = bags.weights().to(next(module.parameters())) if self.is_weighted else None
            pooled = module(bags.values().long(), bags.offsets().long(), weights)
            if table.pooling == PoolingType.MEAN:  # torch's own mean refuses weights.
                pooled = pooled / bags.lengths().clamp(min=1)[:, None]
            if inverse := features.inverse_indices_or_none():
                pooled = pooled[inverse[1][inverse[0].index(feature)]]
            outputs[key] = pooled
        return KeyedTensor.from_tensor_list(list(outputs), list(outputs.values()))


class PlainSequences(nn.Module):
    """What an EmbeddingCollection must compute, by one `nn.Embedding` a table."""

    def __init__(self, tables: Sequence[EmbeddingConfig], sparse: bool = True) -> None:
        super().__init__()
        self.tables = list(tables)
        self.embeddings = nn.ModuleDict(
            {t.name: nn.Embedding(t.num_embeddings, t.embedding_dim, sparse=sparse) for t in tables}
        )

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        return {
            key: JaggedTensor(
                self.embeddings[table.name](features[feature].values()),
                lengths=features[feature].lengths(),
            )
            for key, feature, table in _reads(self.tables)
        }


def ramp_(tables: Module) -> Module:
    """Fill row i of every table with i, so that a lookup's result can be worked out on paper."""
    with torch.no_grad():
        for weight in tables.parameters():
            weight.copy_(torch.arange(len(weight))[:, None])
    return tables


def _reads(tables: list[Config]) -> Iterator[tuple[str, str, Config]]:
    """Each output's key, feature and table."""
    reads = [(feature, t) for t in tables for feature in t.feature_names or [t.name]]
    readers = Counter(feature for feature, _ in reads)
    for feature, table in reads:
        yield feature if readers[feature] == 1 else f"{feature}@{table.name}", feature, table
