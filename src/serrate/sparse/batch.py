"""The batch that Serrate's own loader yields and `WithLoss` takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from serrate.errors import SerrateError
from serrate.sparse.bags import Rows, row_numbers
from serrate.sparse.bundle import Bundle
from serrate.sparse.keyed_jagged import KeyedJaggedTensor
from serrate.sparse.tensor_dict import maybe_td_to_kjt


@dataclass(eq=False)
class Batch(Bundle):
    """`B` rows of a log.

    `dense_features` is `[B, N]` and `labels` is `[B]` or `[B, K]`. `weights` (`[B]`) scales each
    row in the loss and the metrics, and `groups` (`[B]`, int64) is what grouped metrics group by.
    """

    dense_features: Tensor
    sparse_features: KeyedJaggedTensor
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None

    _tensor_names = ("dense_features", "sparse_features", "labels", "weights", "groups")

    def __len__(self) -> int:
        return self.dense_features.shape[0]

    @staticmethod
    def collate(batches: Sequence[Batch]) -> Batch:
        """Join batches row after row. A DataLoader does this with a dataset of small batches."""
        fields: dict[str, Any] = {
            "sparse_features": KeyedJaggedTensor.collate(
                [maybe_td_to_kjt(batch.sparse_features) for batch in batches]
            )
        }
        for name in ("dense_features", "labels", "weights", "groups"):
            parts = [part for batch in batches if (part := getattr(batch, name)) is not None]
            if 0 < len(parts) < len(batches):
                raise SerrateError(f"only some batches have {name}. Give them to all or to none.")
            fields[name] = torch.cat(parts) if parts else None
        return Batch(**fields)

    def select_rows(self, rows: Rows) -> Batch:
        """The rows picked by indices (which may repeat), a mask or a slice."""
        picked = row_numbers(rows, len(self), self.dense_features.device)
        return self._map(
            lambda part: (
                part[picked]
                if isinstance(part, Tensor)
                else maybe_td_to_kjt(part).select_rows(picked)
            )
        )


default_collate_fn_map[Batch] = lambda batches, **_: Batch.collate(batches)
default_collate_fn_map[KeyedJaggedTensor] = lambda batches, **_: KeyedJaggedTensor.collate(batches)
