"""How positives and negatives are spread over the scores: the source of AUC and its plots."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

EXACT_ROWS = 2**22
BINS = 2**18


class Curve:
    """Points of [logit, positive weight, negative weight], held as arrays of shape [3, n].

    Every row is a point until there are more than `exact_rows`. Then neighbours are pooled into a
    summary, none of whose pools holds more than 1 / BINS of either class, so one pooling misorders
    at most that share of the pairs. Summaries merge like the digits of a binary counter: a row is
    pooled log2(rows / exact_rows) times at most, which keeps AUC within 1e-4 for 10^10 rows in any
    order, in a few megabytes a digit.
    """

    def __init__(self, exact_rows: int = EXACT_ROWS) -> None:
        self.exact_rows = exact_rows
        self._recent: list[Floats] = []
        self._recent_rows = 0
        self._summaries: dict[int, Floats] = {}
        self._points: Floats | None = None

    def add(self, points: Floats) -> None:
        self._points = None
        self._recent.append(points)
        self._recent_rows += points.shape[1]
        if self._recent_rows > self.exact_rows:
            recent, self._recent, self._recent_rows = self._recent, [], 0
            self._carry(0, _pooled(_distinct(recent)))

    def _carry(self, level: int, summary: Floats) -> None:
        while level in self._summaries:
            summary = _pooled(_distinct([self._summaries.pop(level), summary]))
            level += 1
        self._summaries[level] = summary

    def state_dict(self) -> dict[str, Any]:
        return {"recent": _joined(self._recent), "summaries": dict(self._summaries)}

    def add_state(self, state: Mapping[str, Any]) -> None:
        for level, summary in state["summaries"].items():
            self._carry(level, summary)
        self.add(state["recent"])

    def points(self) -> Floats:
        """One point for each distinct logit, in rising order."""
        if self._points is None:
            summaries = [summary for _, summary in sorted(self._summaries.items())]
            self._points = _distinct(summaries + self._recent)
        return self._points

    def auc(self) -> float:
        _, positive, negative = self.points()
        below = np.cumsum(negative) - negative / 2  # A tie counts as half.
        return float((positive * below).sum() / positive.sum() / negative.sum())

    def average_precision(self) -> float:
        _, positive, negative = self.points()[:, ::-1]
        precision = np.cumsum(positive) / np.cumsum(positive + negative)
        return float((positive * precision).sum() / positive.sum())

    def roc(self, size: int = 200) -> tuple[Floats, Floats]:
        """False and true positive rates, at up to `size` points spread along the line."""
        _, positive, negative = self.points()[:, ::-1]
        false = np.append(0, np.cumsum(negative)) / negative.sum()
        true = np.append(0, np.cumsum(positive)) / positive.sum()
        after = np.searchsorted(false + true, np.linspace(0, 2, size // 2)).clip(1, len(true) - 1)
        kept = np.union1d(after - 1, after)  # Both ends of a long tie, which is a straight line.
        return false[kept], true[kept]

    def reliability(self, bins: int = 10) -> tuple[Floats, Floats]:
        """The mean score and the mean label, in up to `bins` bins of equal weight."""
        logits, positive, negative = self.points()
        weight = positive + negative
        before = (np.cumsum(weight) - weight) / weight.sum()
        columns = np.stack([weight * sigmoid(logits), positive, weight])
        sums = np.add.reduceat(columns, run_starts(np.floor(before * bins)), axis=1)
        return sums[0] / sums[2], sums[1] / sums[2]


def sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def run_starts(*keys: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of rows that agree in all the keys begins."""
    first = np.zeros(len(keys[0]), dtype=bool)
    first[:1] = True
    for key in keys:
        first[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(first)


def _joined(parts: list[Floats]) -> Floats:
    return np.concatenate([np.empty((3, 0)), *parts], axis=1)


def _distinct(parts: list[Floats]) -> Floats:
    points = _joined(parts)
    points = points.take(np.argsort(points[0]), axis=1)
    return _summed(points, run_starts(points[0]))


def _pooled(points: Floats) -> Floats:
    if points.shape[1] <= BINS:
        return points
    share = sum(np.cumsum(weight) / (weight.sum() or 1) for weight in points[1:])
    # A point that crosses a bin's edge stands alone, so a heavy tie keeps its exact logit.
    crossing = run_starts(np.floor(share * BINS))
    starts = np.union1d(crossing, crossing + 1)
    return _summed(points, starts[starts < points.shape[1]])


def _summed(points: Floats, starts: NDArray[np.intp]) -> Floats:
    """One point for each run, at the logit in its middle."""
    if len(starts) == points.shape[1]:
        return points
    middles = (starts + np.append(starts[1:], points.shape[1])) // 2
    return np.vstack([points[0, middles], np.add.reduceat(points[1:], starts, axis=1)])
