"""Encoded rows on disk, laid out so that any row is one read.

`NAME.rows` is an int32 matrix with a line for each row: the ids of the features that have one a
row, then the bits of its dense values, labels, weight and group. List feature `i` has
`NAME.i.offsets` (int64, one more than the rows), `NAME.i.ids` and perhaps `NAME.i.weights`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Arrays, Bags
from serrate.data.encoder import Encoder
from serrate.data.keys import Longs
from serrate.data.loader import Loader
from serrate.data.parsing import Targets
from serrate.data.scaling import Singles


def pack(dense: Singles, ids: Longs, targets: Targets) -> NDArray[np.int32]:
    """Rows as lines of the matrix."""
    columns = [dense, targets.labels, *(c[:, None] for c in targets[1:] if c is not None)]
    parts = [ids.T, *(np.ascontiguousarray(column).view(np.int32) for column in columns)]
    lines = np.empty((len(dense), sum(part.shape[1] for part in parts)), np.int32)
    return np.concatenate(parts, axis=1, out=lines, casting="unsafe")


class DatasetWriter:
    def __init__(self, folder: Path, name: str, lists: int) -> None:
        self._folder, self._name = folder, name
        self.rows, self._items = 0, [0] * lists
        for at in range(lists):
            self._append(f"{at}.offsets", np.zeros(1, np.int64))

    def write(self, lines: NDArray[np.int32], lists: Sequence[Bags]) -> None:
        self._append("rows", lines)
        self.rows += len(lines)
        for at, bags in enumerate(lists):
            self._append(f"{at}.offsets", self._items[at] + np.cumsum(bags.lengths))
            self._append(f"{at}.ids", bags.ids.astype(np.int32))
            if bags.weights is not None:
                self._append(f"{at}.weights", bags.weights)
            self._items[at] += len(bags.ids)

    def _append(self, suffix: str, array: NDArray[Any]) -> None:
        with (self._folder / f"{self._name}.{suffix}").open("ab") as file:
            file.write(array.reshape(-1).data)


class Dataset:
    """Memory-mapped rows. Opening one reads nothing, and processes share its pages."""

    def __init__(self, folder: Path, name: str, rows: int, encoder: Encoder) -> None:
        def mapped(suffix: str, dtype: type, size: int) -> NDArray[Any]:
            path = folder / f"{name}.{suffix}"
            return (
                np.asarray(np.memmap(path, dtype, "r", shape=size)) if size else np.empty(0, dtype)
            )

        self.encoder = encoder
        schema = encoder.schema
        widths = [
            len(encoder.keys) - len(schema.lists),
            len(encoder.dense_names),
            len(schema.labels),
        ]
        self._ends = np.cumsum([*widths, bool(schema.weight), 2 * bool(schema.group)]).tolist()
        self._lines = mapped("rows", np.int32, rows * self._ends[-1]).reshape(rows, self._ends[-1])
        self._lists = []
        for at, feature in enumerate(schema.lists):
            offsets = mapped(f"{at}.offsets", np.int64, rows + 1)
            items = int(offsets[-1])
            weights = mapped(f"{at}.weights", np.float32, items) if feature.weighted else None
            self._lists.append((offsets, mapped(f"{at}.ids", np.int32, items), weights))

    def __len__(self) -> int:
        return len(self._lines)

    def loader(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> Loader:
        """Batches of this rank's share of every `batch_size` rows."""

        def batch(rows: Longs) -> Any:
            arrays, targets = self.take(rows)
            return arrays.to_batch(self.encoder.keys, targets)

        return Loader(batch, len(self), batch_size, seed if shuffle else None, rank, world_size)

    def take(self, rows: Longs) -> tuple[Arrays, Targets]:
        """Copies of the given rows."""
        lines = self._lines.take(rows, axis=0)
        ids = lines[:, : self._ends[0]].T.astype(np.int64, order="C")
        dense, labels, weights, groups = (
            lines[:, start:end].copy()
            for start, end in zip(self._ends, self._ends[1:], strict=False)
        )
        lists = []
        for offsets, items, item_weights in self._lists:
            starts = offsets[rows]
            lengths = offsets[rows + 1] - starts
            at = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
            at += np.arange(len(at))
            lists.append(
                Bags(items[at], lengths, None if item_weights is None else item_weights[at])
            )
        targets = Targets(
            labels.view(np.float32),
            weights.view(np.float32)[:, 0] if self.encoder.weight else None,
            groups.view(np.int64)[:, 0] if self.encoder.group else None,
        )
        return Arrays.join(dense.view(np.float32), ids, lists), targets
