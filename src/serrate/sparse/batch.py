"""The batch that Serrate's own loader yields and `WithLoss` takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.sparse.bags import Rows, row_numbers
from serrate.sparse.bundle import Bundle
from serrate.sparse.jagged import JaggedTensor, join_bags
from serrate.sparse.keyed_jagged import KeyedJaggedTensor
from serrate.sparse.tensor_dict import maybe_td_to_kjt
from serrate.torch_private import default_collate_fn_map


@dataclass(eq=False)
class Batch(Bundle):
    """`B` rows of a log.

    `dense_features` is `[B, N]` and `labels` is `[B]` or `[B, K]`. `weights` (`[B]`) scales each
    row in the loss and the metrics, and `groups` (`[B]`, int64) is what grouped metrics group by.
    `fields` holds any further inputs by name, each a tensor `[B, ...]` or a bag for each row.
    """

    dense_features: Tensor
    sparse_features: KeyedJaggedTensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None
    fields: dict[str, Tensor | JaggedTensor] | None = None

    _tensor_names = ("dense_features", "sparse_features", "labels", "weights", "groups", "fields")

    def __len__(self) -> int:
        return self.dense_features.shape[0]

    @staticmethod
    def collate(batches: Sequence[Batch]) -> Batch:
        """Join batches row after row. A DataLoader does this with a dataset of small batches."""
        sparse = [maybe_td_to_kjt(batch.sparse_features) for batch in batches]
        named = [batch.fields or {} for batch in batches]
        fields = {
            name: _joined(name, [each.get(name) for each in named])
            for name in dict.fromkeys(name for each in named for name in each)
        }
        dense, labels, weights, groups = (
            _joined(name, [getattr(batch, name) for batch in batches])
            for name in ("dense_features", "labels", "weights", "groups")
        )
        features = KeyedJaggedTensor.collate(sparse)
        return Batch(dense, features, labels, weights, groups, fields or None)

    def select_rows(self, rows: Rows) -> Batch:
        """The rows picked by indices (which may repeat), a mask or a slice."""
        picked = row_numbers(rows, len(self), self.dense_features.device)
        return replace(self, sparse_features=maybe_td_to_kjt(self.sparse_features))._each(
            lambda part: part[picked] if isinstance(part, Tensor) else part.select_rows(picked)
        )


def _joined(name: str, parts: list[Any]) -> Any:
    if all(part is None for part in parts):
        return None
    if any(part is None for part in parts):
        raise SerrateError(f"only some batches have {name}. Give them to all or to none.")
    return torch.cat(parts) if isinstance(parts[0], Tensor) else JaggedTensor(*join_bags(parts))


default_collate_fn_map[Batch] = lambda batches, **_: Batch.collate(batches)
default_collate_fn_map[KeyedJaggedTensor] = lambda batches, **_: KeyedJaggedTensor.collate(batches)
