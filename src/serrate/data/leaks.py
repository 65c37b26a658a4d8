"""Features that all but give a label away, as one that is only known afterwards does."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.data.features.vector import Vector
from serrate.data.targets import Targets
from serrate.data.values.keys import Longs

Numbers = NDArray[Any]

_CORRELATION, _AUC = 0.95, 0.97
_RANGES = 32  # Into which a number is cut, to find a label that neither rises nor falls with it.
_FEWEST_ROWS, _FEWEST_OF_A_CLASS = 30, 10


def find_leaks(encoder: Encoder, sample: Arrays, targets: Targets) -> list[str]:
    """Warn of each column that alone predicts a label almost perfectly. `sample` is shuffled."""
    warnings = []
    for label, values in zip(encoder.labels, targets.labels.T, strict=True):
        if np.count_nonzero(~np.isnan(values)) >= _FEWEST_ROWS:
            judge = _Judge(values, label.kind == "binary")
            warnings += [
                f"Warning: column {column!r} gives the label {label.name!r} away. If it is not"
                " known before the label is, the metrics mean nothing: leave it out with --ignore."
                for column in dict.fromkeys(_leaking(encoder, sample, judge))
            ]
    return warnings


class _Judge:
    """One label. What is learnt from the first half of the rows is judged on the second."""

    def __init__(self, values: Numbers, binary: bool) -> None:
        self._binary, self._known = binary, ~np.isnan(values)
        self._truth = np.zeros(len(values))  # Ranks, so that a skewed label is like any other.
        self._truth[self._known] = _ranks(values[self._known])
        self._first = self._known & (np.cumsum(self._known) <= self._known.sum() // 2)

    def follows(self, numbers: Numbers) -> bool:
        ranks = _ranks(numbers)
        ranges = ((ranks + 0.5) * _RANGES).astype(np.int64)
        return self._agrees(ranks, self._known) or self.learns(ranges, np.ones_like(ranges))

    def learns(self, ids: Longs, lengths: Longs) -> bool:
        """Whether the ids of a row foretell its label: by their mean labels, or one by itself."""
        if not len(ids):
            return False
        codes = np.unique(ids, return_inverse=True)[1] if ids.max() > 8 * len(ids) else ids
        rows = np.repeat(np.arange(len(lengths)), lengths)
        counts = np.bincount(codes, self._first[rows]).clip(1)
        sums = np.bincount(codes, (self._truth * self._first)[rows])
        effects = [(sums / counts)[codes]]
        effects += [codes == np.argmax(sums**2 / counts)] * bool(lengths.max() > 1)
        scores = (np.bincount(rows, effect, len(lengths)) for effect in effects)
        return any(self._agrees(each, self._known & ~self._first) for each in scores)

    def _agrees(self, scores: Numbers, rows: NDArray[np.bool_]) -> bool:
        scores, truth = scores[rows], self._truth[rows]
        if np.ptp(scores) == 0 or np.ptp(truth) == 0:
            return False
        correlation, positive = abs(np.corrcoef(scores, truth)[0, 1]), truth > 0
        if not self._binary or min(positive.sum(), (~positive).sum()) < _FEWEST_OF_A_CLASS:
            return bool(correlation > _CORRELATION)
        ranks = _ranks(scores)
        return bool(0.5 + abs(ranks[positive].mean() - ranks[~positive].mean()) > _AUC)


def _leaking(encoder: Encoder, sample: Arrays, judge: _Judge) -> Iterator[str]:
    lengths = sample.lengths.reshape(-1, len(sample.dense))
    bags = np.split(sample.values, lengths.sum(axis=1).cumsum())
    for feature, ids, sizes in zip(encoder.sparse, bags, lengths, strict=False):
        counted = feature.kind == "list" and judge.follows(sizes)
        if counted or (feature.kind != "cross" and judge.learns(ids, sizes)):
            yield feature.columns[0]
    numbers = iter(sample.dense.T)
    for source in encoder.schema.features:
        own = [next(numbers) for _ in source.dense()]
        if isinstance(source, Vector):  # Its mark of gaps, and the first of its many numbers.
            own = own[:16] + own[16:][-1:]
        if any(map(judge.follows, own)):
            yield source.main_column()


def _ranks(values: Numbers) -> Numbers:
    """From -0.5 to 0.5, with a mean of 0. Equal values have one rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[codes] / len(values) - 0.5)
