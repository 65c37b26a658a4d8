"""Any built-in ranker in eager torch: its own `forward`, on torch's modules in place of ours."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection
from serrate.models.layers import MLP, Linear, Stack
from serrate.sparse import JaggedTensor

Split = dict[str, JaggedTensor]  # by feature, with offsets, so that the peer spends nothing on them


class _Tables(nn.Module):
    def __init__(self, ours: Collection) -> None:
        super().__init__()
        self.pooled, wiring = isinstance(ours, EmbeddingBagCollection), ours.wiring
        tables: list[nn.Module] = [
            nn.EmbeddingBag.from_pretrained(
                table.weight, mode="mean" if mean else "sum", include_last_offset=True
            )
            if self.pooled
            else nn.Embedding.from_pretrained(table.weight)
            for table, mean in zip(ours.tables(), wiring.means, strict=True)
        ]
        self.reads = [(f, tables[t]) for f, t in zip(wiring.features, wiring.tables, strict=True)]

    def forward(self, features: Split) -> Any:
        reads = [(name, features[name], table) for name, table in self.reads]
        if not self.pooled:
            return {name: _with_rows(bags, table) for name, bags, table in reads}
        pooled: Tensor = torch.cat([t(bags.values(), bags.offsets()) for _, bags, t in reads], 1)
        return SimpleNamespace(values=lambda: pooled)


def eager(model: nn.Module) -> nn.Module:
    """It takes `Split` features, which have no weights."""
    if isinstance(model, EmbeddingBagCollection | EmbeddingCollection):
        return _Tables(model)
    if isinstance(model, Linear):
        plain = nn.Linear(model.in_features, model.out_features, model.bias is not None)
        plain.load_state_dict(model.state_dict())
        return plain
    if isinstance(model, MLP):
        linears = (eager(part) for part in model.modules() if isinstance(part, Linear))
        return nn.Sequential(*(part for each in linears for part in (each, nn.ReLU(inplace=True))))
    if isinstance(model, Stack):
        return nn.Sequential(*map(eager, model))
    twin = copy.deepcopy(model, {id(child): eager(child) for child in model.children()})
    return twin.eval()


def _with_rows(bags: JaggedTensor, table: nn.Module) -> JaggedTensor:
    return JaggedTensor(table(bags.values()), lengths=bags.lengths(), offsets=bags.offsets())
