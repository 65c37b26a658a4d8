"""Numbers as dense values of about unit scale, and as buckets."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.features.vocabulary import MISSING, RESERVED
from serrate.data.schema import Number, Part
from serrate.data.values.keys import Longs, inlined, kernel

Singles = NDArray[np.float32]

LARGEST = float(np.finfo(np.float32).max)
PART_VALUES = {"hour": range(24), "weekday": range(7), "day": range(1, 32), "month": range(1, 13)}

_TILE = 512
_REACH = 8.0  # Standardised values are held within this many deviations.
_SCORES = np.linspace(-4, 4, 129)
_QUANTILES = np.array([NormalDist().cdf(score) for score in _SCORES])


def part_of(seconds: Any, part: Part) -> Any:
    """One part of a moment, or of an array of them. Monday is weekday 0; `time` counts days."""
    if part == "time":
        return seconds / 86400
    if part == "hour":
        return seconds // 3600 % 24
    if part == "weekday":
        return (seconds // 86400 + 3) % 7
    days = np.asarray(np.nan_to_num(seconds // 86400)).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    count = months.astype(np.int64) % 12 if part == "month" else (days - months).astype(np.int64)
    return np.where(np.isnan(seconds), np.nan, count + 1)


def fit_scaling(number: Number, sample: Singles) -> None:
    """Set the points of the broken line that maps a number, or its logarithm, to a dense value."""
    values = np.sort(sample[np.isfinite(sample)]).astype(np.float64)
    if number.scaling == "none" or number.scaling is None:
        return
    if not len(values):
        number.knots, number.levels = [0.0], [0.0]
    elif number.scaling == "quantile":
        knots = np.unique(values[(_QUANTILES * len(values)).astype(np.int64)])
        ranks = np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")
        scores = [NormalDist().inv_cdf(rank / 2 / len(values)) for rank in ranks]
        number.knots, number.levels = knots.tolist(), scores
    else:
        if number.scaling == "log":
            values = np.sign(values) * np.log1p(np.abs(values))
        mean, reach = float(values.mean()), _REACH * float(values.std() or 1)
        number.knots, number.levels = [mean - reach, mean + reach], [-_REACH, _REACH]


def fit_edges(sample: Singles, buckets: int) -> list[float]:
    """Where each bucket but the first begins, so that they hold about equal shares of the rows.

    A value that would fill several, such as the zeros of a count, takes one, and leaves the others
    to the remaining values.
    """
    values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if len(values) > buckets:
        shares = counts.astype(np.float64)
        for _ in range(20):
            shares = np.minimum(counts, shares.sum() / buckets)
        bucket = np.floor((np.cumsum(shares) - shares / 2) / shares.sum() * buckets)
        values = values[np.diff(bucket, prepend=-1) > 0]
    return [float(edge) for edge in values[1:]]


class Scaler:
    """Applies many fitted numbers in one call."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self.width = sum(number.scaling is not None for number in numbers)
        layout, points, dense, bucket = [], list[float](), 0, 0
        for number in numbers:
            # Knots, levels and edges lie end to end in `points`; -1 marks an output it lacks.
            outputs = dense if number.scaling else -1, bucket if number.table else -1
            sizes = len(points), len(number.knots), len(number.edges)
            layout.append((*outputs, *sizes, number.scaling == "log"))
            points += number.knots + number.levels + number.edges
            dense, bucket = dense + bool(number.scaling), bucket + bool(number.table)
        self._layout = np.array(layout, np.int64).reshape(-1, 6)
        self._points = np.array(points, np.float64)

    def apply(self, numbers: Singles, buckets: Longs) -> Singles:
        """From finite or NaN numbers [N, B], fill `buckets` and give the dense [B, width]."""
        dense = np.empty((numbers.shape[1], self.width), np.float32)
        work = np.empty(_TILE, np.float64), np.empty(_TILE, np.int64)
        _scale(self._layout, self._points, numbers, dense, buckets, *work)
        return dense


@inlined
def _count_up_to(points: NDArray[np.float64], values: NDArray[np.float64], counts: Longs) -> None:
    """How many of the sorted points are at most each value.

    All the binary searches take each step together, so that none waits on a branch or a load.
    """
    counts[:] = 0
    size = len(points)
    while size:
        half = max(size >> 1, 1)
        ahead = half if size > 1 else 0
        for i in range(len(counts)):
            counts[i] += half * (points[np.uint64(counts[i] + ahead)] <= values[i])
        size -= half


@kernel
def _scale(
    layout: Longs,
    points: NDArray[np.float64],
    numbers: Singles,
    dense: Singles,
    buckets: Longs,
    work: NDArray[np.float64],
    found: Longs,
) -> None:
    for first in range(0, numbers.shape[1], _TILE):
        size = min(_TILE, numbers.shape[1] - first)
        values, counts = work[:size], found[:size]
        for n in range(len(layout)):
            column, table, start = layout[n, 0], layout[n, 1], layout[n, 2]
            middle, end = start + layout[n, 3], start + 2 * layout[n, 3]
            knots, levels = points[start:middle], points[middle:end]
            for i in range(size):
                values[i] = numbers[n, np.uint64(first + i)]
            if table >= 0:
                _count_up_to(points[end : end + layout[n, 4]], values, counts)
                for i in range(size):
                    row = MISSING if np.isnan(values[i]) else RESERVED + counts[i]
                    buckets[table, np.uint64(first + i)] = row
            if column < 0:
                continue
            for i in range(size if layout[n, 5] else 0):
                values[i] = np.sign(values[i]) * np.log1p(abs(values[i]))
            _count_up_to(knots, values, counts)
            for i in range(size):
                value = values[i]
                if len(knots):
                    low = np.uint64(max(counts[i] - 1, 0))
                    high = np.uint64(min(counts[i], len(knots) - 1))
                    share = (value - knots[low]) / max(knots[high] - knots[low], 1e-200)
                    value = levels[low] + share * (levels[high] - levels[low])
                dense[np.uint64(first + i), column] = 0.0 if np.isnan(value) else value
