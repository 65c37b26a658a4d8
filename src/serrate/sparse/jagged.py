"""One ragged feature."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.sparse.bags import Bags, Rows, row_numbers
from serrate.sparse.bundle import Device


class JaggedTensor(Bags):
    """One bag of values for each row of a batch. A value may itself be a vector.

    >>> JaggedTensor(tensor([1, 7, 8]), lengths=tensor([1, 0, 2])).to_dense()
    [tensor([1]), tensor([], dtype=torch.int64), tensor([7, 8])]
    """

    _tensor_names = ("_values", "_weights", "_lengths", "_offsets")

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: Device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> JaggedTensor:
        return JaggedTensor(
            torch.empty(0, dtype=values_dtype, device=device),
            torch.empty(0, dtype=weights_dtype, device=device) if is_weighted else None,
            torch.empty(0, dtype=lengths_dtype, device=device),
        )

    @staticmethod
    def empty_like(jt: JaggedTensor, device: Device | None = None) -> JaggedTensor:
        """Unwritten tensors of the same sizes, to `copy_` into."""
        return jt._map(lambda part: torch.empty_like(part, device=device))

    @staticmethod
    def from_dense(
        values: Sequence[Tensor], weights: Sequence[Tensor] | None = None
    ) -> JaggedTensor:
        """Join one tensor a row."""
        lengths = [bag.shape[0] for bag in values]
        if weights is not None and [bag.shape[0] for bag in weights] != lengths:
            raise SerrateError("there must be one weight a value, in every row.")
        joined = join(values)
        return JaggedTensor(
            joined,
            None if weights is None else join(weights),
            torch.tensor(lengths, dtype=torch.int32, device=joined.device),
        )

    @staticmethod
    def from_dense_lengths(
        values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> JaggedTensor:
        """Keep the first `lengths[b]` entries of each row of a padded `[B, L, ...]` tensor."""
        kept = torch.arange(values.shape[1], device=values.device) < lengths.unsqueeze(-1)
        return JaggedTensor(values[kept], None if weights is None else weights[kept], lengths)

    def to_dense(self) -> list[Tensor]:
        return self._cut(self._values)

    def to_dense_weights(self) -> list[Tensor] | None:
        return None if self._weights is None else self._cut(self._weights)

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor:
        """Pad or cut each bag, at its end, to `desired_length` (by default the longest bag's)."""
        return self._pad(self._values, desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor | None:
        if self._weights is None:
            return None
        return self._pad(self._weights, desired_length, padding_value)

    def select_rows(self, rows: Rows) -> JaggedTensor:
        """The bags picked by indices (which may repeat), a mask or a slice."""
        return JaggedTensor(*self._take(row_numbers(rows, self._bag_count(), self.device())))

    def copy_(self, jt: JaggedTensor, non_blocking: bool = False) -> JaggedTensor:
        """Overwrite these tensors with those of `jt`, which must have the same sizes."""
        return self._overwrite(jt, non_blocking)

    def __repr__(self) -> str:
        return f"JaggedTensor({self._contents()})"

    def _contents(self) -> str:
        if self._values.numel() > 200 or self._bag_count() > 200 or self._values.is_meta:
            return f"<{self._bag_count()} bags, {len(self._values)} values>"
        bounds = self.offsets().tolist()  # Slices, so that a broken layout can still be printed.

        def bags(tensor: Tensor) -> list[object]:
            return [tensor[bounds[i] : bounds[i + 1]].tolist() for i in range(len(bounds) - 1)]

        weights = "" if self._weights is None else f", weights={bags(self._weights)}"
        return f"{bags(self._values)}{weights}"

    def _cut(self, tensor: Tensor) -> list[Tensor]:
        self._require_data("each bag's size")
        self.require_valid()
        return list(tensor.split(self.lengths().tolist())) if self._bag_count() else []

    def _pad(self, tensor: Tensor, length: int | None, padding: float) -> Tensor:
        self.require_valid()
        if length is None:
            self._require_data("the width, without desired_length,")
            length = int(self.lengths().max()) if self._bag_count() else 0
        steps = torch.arange(length, device=tensor.device)
        inside = steps < self.lengths().unsqueeze(1)
        positions = torch.where(inside, self.offsets()[:-1].unsqueeze(1) + steps, tensor.shape[0])
        return torch.cat([tensor, tensor.new_full((1, *tensor.shape[1:]), padding)])[positions]


def join_bags(runs: Sequence[Bags]) -> tuple[Tensor, Tensor | None, Tensor]:
    """The joined values, weights and lengths. If only some runs have weights, the rest get 1."""
    given = [run._weights for run in runs if run._weights is not None]
    weights = [
        given[0].new_ones(run._values.shape[0]) if run._weights is None else run._weights
        for run in (runs if given else ())
    ]
    lengths = join([run.checked_lengths() for run in runs])
    return join([run._values for run in runs]), join(weights) if given else None, lengths


def join(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, but an empty part has no say in the dtype.

    `torch.tensor([])` is float32, and would otherwise round every id above 2^24.
    """
    if not torch.compiler.is_compiling():
        parts = [part for part in parts if part.shape[0]] or parts[:1]
    return torch.cat(list(parts)) if parts else torch.empty(0, dtype=torch.int64)
