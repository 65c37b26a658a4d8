"""Encoded rows as NumPy arrays, one step short of a `Batch`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serrate.data.features.scaling import Singles
from serrate.data.parsing import Targets
from serrate.data.values.keys import Longs

if TYPE_CHECKING:
    from serrate.sparse import Batch


class Bags(NamedTuple):
    """An encoded list feature: every row's ids end to end, and how many each row has."""

    ids: NDArray[np.integer]
    lengths: Longs
    weights: Singles | None


class Arrays(NamedTuple):
    """A model's inputs. Feature `f` in row `b` of `B` has `lengths[f * B + b]` of the values."""

    dense: Singles  # [B, N]
    values: Longs
    lengths: Longs
    weights: Singles | None

    @classmethod
    def join(cls, dense: Singles, ids: Longs, lists: Sequence[Bags]) -> "Arrays":
        """From the features with one id a row, as [F, B], and then the lists."""
        values, lengths, weights = ids.reshape(-1), np.ones(ids.size, np.int64), None
        if any(bags.weights is not None for bags in lists):
            parts = [(values, None), *((bags.ids, bags.weights) for bags in lists)]
            weights = np.concatenate(
                [np.ones(len(i), np.float32) if w is None else w for i, w in parts]
            )
        if lists:
            values = np.concatenate([values, *(bags.ids for bags in lists)])
            lengths = np.concatenate([lengths, *(bags.lengths for bags in lists)])
        return cls(dense, values, lengths, weights)

    def occurrences(self, row: int) -> tuple[Longs, Longs]:
        """For each feature, how many of its values are this table row, and how many it has."""
        sizes = self.lengths.reshape(-1, len(self.dense)).sum(axis=1)
        found = np.searchsorted(np.flatnonzero(self.values == row), np.cumsum(sizes))
        return np.diff(found, prepend=0), sizes

    def to_batch(self, keys: Sequence[str], targets: Targets | None = None) -> "Batch":
        # Reading and inspecting data need no torch, which takes seconds to import.
        import torch

        import serrate.sparse

        dense, values, lengths = map(torch.from_numpy, self[:3])
        weights = None if self.weights is None else torch.from_numpy(self.weights)
        features = serrate.sparse.KeyedJaggedTensor(
            keys, values, weights, lengths, stride=len(self.dense)
        )
        if targets is None:
            return serrate.sparse.Batch(dense, features)
        labels = targets.labels[:, 0] if targets.labels.shape[1] == 1 else targets.labels
        tensors = [a if a is None else torch.from_numpy(a) for a in (labels, *targets[1:])]
        return serrate.sparse.Batch(dense, features, *tensors)
