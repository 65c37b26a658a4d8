"""How positives and negatives are spread over the scores: the source of AUC and its plots."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from serrate.metrics.runs import Runs

Floats: TypeAlias = NDArray[np.float64]

EXACT_ROWS = 2**22
BINS, _DRAWN_BINS = 2**18, 2**14


class Curve:
    """Points of [logit, positive weight, negative weight], given as arrays of shape [3, n].

    Every row is a point until there are more than `exact_rows`. Then neighbours are pooled into a
    summary, none of whose pools holds more than 1 / BINS of either class, so one pooling misorders
    at most that share of the pairs. Summaries merge like the digits of a binary counter: a row is
    pooled log2(rows / exact_rows) times at most, which keeps AUC within 1e-4 for 10^10 rows in any
    order, in a few megabytes a digit.
    """

    def __init__(self, exact_rows: int = EXACT_ROWS) -> None:
        self.exact_rows = exact_rows
        self._recent = _no_points()
        self._summaries: dict[int, Floats] = {}
        self.areas: Floats | None = None  # AUC and average precision, once measured

    def add(self, points: Floats) -> None:
        self.areas = None
        self._recent.add(list(points))
        if self._recent.rows > self.exact_rows:
            summary, self._recent = _pooled(self._recent, [], BINS), _no_points()
            self._carry(0, summary)

    def _carry(self, level: int, summary: Floats) -> None:
        while level in self._summaries:
            summary = _pooled(_no_points(), [self._summaries.pop(level), summary], BINS)
            level += 1
        self._summaries[level] = summary

    def state_dict(self) -> dict[str, Any]:
        return {"recent": np.stack(self._recent.columns()), "summaries": dict(self._summaries)}

    def add_state(self, state: Mapping[str, Any]) -> None:
        for level, summary in state["summaries"].items():
            self._carry(level, summary)
        self.add(state["recent"])

    def points(self) -> Floats:
        """One point for each distinct logit, in rising order; of many, enough to draw."""
        return _pooled(self._recent, self._older(), _DRAWN_BINS)

    def auc(self) -> float:
        return float(self._measured()[0])

    def average_precision(self) -> float:
        return float(self._measured()[1])

    def _measured(self) -> Floats:
        if self.areas is None:
            self.areas = areas_of(block[1:] for block in _distinct(self._recent, self._older()))
        return self.areas

    def _older(self) -> list[Floats]:
        return [summary for _, summary in sorted(self._summaries.items())]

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


def areas_of(blocks: Iterable[Floats]) -> Floats:
    """AUC and average precision, [2, ...], from the two classes' weights, [2, ..., n], at logits
    that rise within a block and fall from one to the next."""
    sums: Any = np.zeros((4, 1, 1))
    for block in blocks:
        positive, negative = classes = block.reshape(2, -1, block.shape[-1])[..., ::-1]
        true, false = sums[2:] + classes.cumsum(-1)
        right = negative * (true - positive / 2)  # A tie counts as half.
        precise = positive * true / np.where(positive > 0, true + false, 1)
        sums = sums + np.stack([right, precise, *classes]).sum(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.array([sums[0] / sums[2] / sums[3], sums[1] / sums[2]]).squeeze()


def sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-softplus(-logits)))


def softplus(logits: Floats) -> Floats:
    """As `np.logaddexp(0, logits)`, which is not vectorised."""
    return np.asarray(np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))))


def run_starts(*keys: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of rows that agree in all the keys begins."""
    first = np.zeros(len(keys[0]), dtype=bool)
    first[:1] = True
    for key in keys:
        first[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(first)


def _no_points() -> Runs:
    return Runs(np.float64, np.float64, np.float64)


def _distinct(rows: Runs, summaries: list[Floats]) -> Iterator[Floats]:
    """One point for each logit: in rising order within a block, and the highest block first."""
    for columns in rows.blocks(*map(list, summaries)):
        points = np.stack(columns).take(np.argsort(columns[0]), axis=1)
        yield _summed(points, run_starts(points[0]))


def _pooled(rows: Runs, summaries: list[Floats], bins: int) -> Floats:
    count, totals = 0, np.zeros(3)
    for columns in rows.blocks(*map(list, summaries)):
        count, totals = count + len(columns[0]), totals + [column.sum() for column in columns]
    blocks = []
    for points in _distinct(rows, summaries):
        share = sum(np.cumsum(points[at]) / (totals[at] or 1) for at in (1, 2))
        # A point that crosses a bin's edge stands alone, so a heavy tie keeps its exact logit.
        edges = np.floor(share * bins)
        starts = run_starts(edges, np.append(-1, edges[:-1]))
        blocks.append(_summed(points, starts) if count > bins else points)
    return np.concatenate([np.empty((3, 0)), *reversed(blocks)], axis=1)


def _summed(points: Floats, starts: NDArray[np.intp]) -> Floats:
    """One point for each run, at the logit in its middle."""
    if len(starts) == points.shape[1]:
        return points
    middles = (starts + np.append(starts[1:], points.shape[1])) // 2
    return np.vstack([points[0, middles], np.add.reduceat(points[1:], starts, axis=1)])
