"""Encoded rows as NumPy arrays, one step short of a `Batch`."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serrate.data.targets import Targets
from serrate.data.values.columns import Singles
from serrate.data.values.keys import Longs

if TYPE_CHECKING:
    from serrate.sparse import Batch


class Bags(NamedTuple):
    """An encoded list feature: every row's ids end to end, and how many each row has."""

    ids: NDArray[np.integer]
    lengths: Longs
    weights: Singles | None


Field = NDArray[Any] | Bags


class _Parts(NamedTuple):
    dense: Singles  # [B, N]
    values: Longs
    lengths: Longs
    weights: Singles | None


class Arrays(_Parts):
    """A model's inputs. Feature `f` in row `b` of `B` has `lengths[f * B + b]` of the values.

    It unpacks into its four arrays. `fields` holds what goes into `Batch.fields`.
    """

    fields: Mapping[str, Field] = MappingProxyType({})

    def with_fields(self, fields: Mapping[str, Field]) -> "Arrays":
        if fields:
            self.fields = fields
        return self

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

    def split(self, size: int) -> Iterator[tuple[slice, "Arrays"]]:
        """Runs of at most `size` rows, each with its place among them all."""
        count = len(self.dense)
        if 0 < count <= size:
            yield slice(0, count), self
            return
        bounds = np.append(0, self.lengths.cumsum())
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            sparse = Bags(self.values, self.lengths, self.weights)
            values, lengths, weights = _cut(sparse, bounds, count, rows)
            fields = {
                name: _cut(field, np.append(0, field.lengths.cumsum()), count, rows)
                if isinstance(field, Bags)
                else field[rows]
                for name, field in self.fields.items()
            }
            part = Arrays(self.dense[rows], np.asarray(values, np.int64), lengths, weights)
            yield rows, part.with_fields(fields)

    def to_batch(self, keys: Sequence[str], targets: Targets | None = None) -> "Batch":
        # Reading and inspecting data need no torch, which takes seconds to import.
        import torch

        import serrate.sparse

        def tensor(array: NDArray[Any] | None) -> Any:
            return None if array is None else torch.from_numpy(array)

        def field(part: Field) -> Any:
            if not isinstance(part, Bags):
                return tensor(part)
            ids, lengths, weights = map(tensor, part)
            return serrate.sparse.JaggedTensor(ids, weights, lengths)

        dense, values, lengths = map(torch.from_numpy, self[:3])
        features = serrate.sparse.KeyedJaggedTensor(
            keys, values, tensor(self.weights), lengths, stride=len(self.dense)
        )
        batch = serrate.sparse.Batch(dense, features)
        if targets is not None:
            labels = targets.labels[:, 0] if targets.labels.shape[1] == 1 else targets.labels
            batch.labels, batch.weights, batch.groups = map(tensor, (labels, *targets[1:]))
        if self.fields:
            batch.fields = {name: field(part) for name, part in self.fields.items()}
        return batch


def _cut(bags: Bags, bounds: Longs, count: int, rows: slice) -> Bags:
    """Some rows of each feature, where each has `count` rows and bag `i` starts at `bounds[i]`."""
    firsts = range(0, len(bags.lengths), count)
    spans = [slice(bounds[first + rows.start], bounds[first + rows.stop]) for first in firsts]

    def cut(array: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([array[:0], *(array[span] for span in spans)])

    lengths = bags.lengths.reshape(-1, count)[:, rows].flatten()
    return Bags(cut(bags.ids), lengths, None if bags.weights is None else cut(bags.weights))
