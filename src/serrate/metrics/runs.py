"""Many rows in little memory, read back in order a block at a time: an external sort, in memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = Sequence[NDArray[Any]]

_RUN, _BLOCK, _STRIDE = 1 << 15, 1 << 17, 256  # rows


class Runs:
    """Columns in runs that are sorted by the first, each in the narrowest type that loses nothing.

    A logit, a label and a weight take 6 bytes, where they would take 24 as doubles.
    """

    def __init__(self, *types: type) -> None:
        self.rows = 0
        self._empty: Columns = [np.empty(0, kind) for kind in types]
        self._runs, self._recent, self._recent_rows = list[Columns](), list[Columns](), 0

    def add(self, columns: Columns) -> None:
        for start in range(0, len(columns[0]), _RUN):
            self._recent.append(part := [column[start : start + _RUN] for column in columns])
            self.rows, self._recent_rows = (
                self.rows + len(part[0]),
                self._recent_rows + len(part[0]),
            )
            if self._recent_rows >= _RUN:
                self._runs.append(list(map(_narrowed, self._sorted(self._recent))))
                self._recent, self._recent_rows = [], 0

    def columns(self) -> Columns:
        """All the rows, in no order."""
        return self._joined(self._runs + self._recent)

    def blocks(self, *others: Columns) -> Iterator[Columns]:
        """The rows, with those of `others` that are sorted alike, in blocks of falling keys.

        Equal keys are in one block, whose own rows are in no order.
        """
        runs = [*self._runs, self._sorted(self._recent), *others]
        marks = np.sort(np.concatenate([run[0][::_STRIDE] for run in runs]))
        marks = np.unique(marks[:: _BLOCK // _STRIDE][1:])
        bounds = [[0, *np.searchsorted(run[0], marks), len(run[0])] for run in runs]
        for starts, ends in reversed(list(pairwise(zip(*bounds, strict=True)))):
            spans = zip(runs, starts, ends, strict=True)
            block = self._joined([[column[a:b] for column in run] for run, a, b in spans])
            if len(block[0]):
                yield block

    def _joined(self, parts: Sequence[Columns]) -> Columns:
        return [np.concatenate(own) for own in zip(self._empty, *parts, strict=True)]

    def _sorted(self, parts: Sequence[Columns]) -> Columns:
        columns = self._joined(parts)
        order = np.argsort(columns[0])
        return [column[order] for column in columns]


def _narrowed(column: NDArray[Any]) -> NDArray[Any]:
    for kind in (np.uint8, np.float32) if column.dtype == np.float64 else ():
        with np.errstate(invalid="ignore", over="ignore"):
            if np.array_equal(narrow := column.astype(kind), column):
                return narrow
    return column
