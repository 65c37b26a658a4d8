"""Numbers as dense values of about unit scale, and as buckets."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.keys import Longs, inlined, kernel
from serrate.data.schema import Number, Part
from serrate.data.vocabulary import MISSING, RESERVED

Singles = NDArray[np.float32]

LARGEST = float(np.finfo(np.float32).max)
PART_VALUES = {"hour": range(24), "weekday": range(7), "day": range(1, 32), "month": range(1, 13)}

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
        knots = np.unique(np.quantile(values, _QUANTILES, method="inverted_cdf"))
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
        """From numbers [N, B], fill `buckets` [with a table, B] and give the dense [B, width]."""
        dense = np.empty((numbers.shape[1], self.width), np.float32)
        _scale(self._layout, self._points, numbers, dense, buckets)
        return dense


@inlined
def _count_up_to(points: NDArray[np.float64], start: int, size: int, value: float) -> int:
    """How many of `size` sorted points are at most `value`, with no branch that depends on it."""
    low = start
    while size > 1:
        half = size >> 1
        low += half * (points[np.uint64(low + half)] <= value)
        size -= half
    return int(low - start + (size == 1 and points[np.uint64(low)] <= value))


@kernel
def _scale(
    layout: Longs, points: NDArray[np.float64], numbers: Singles, dense: Singles, buckets: Longs
) -> None:
    for n in range(len(layout)):
        column, table, start = layout[n, 0], layout[n, 1], layout[n, 2]
        knots, edges, log = layout[n, 3], layout[n, 4], layout[n, 5]
        for i in range(numbers.shape[1] if table >= 0 else 0):
            value = float(numbers[n, i])
            bucket = _count_up_to(points, start + 2 * knots, edges, value)
            buckets[table, i] = MISSING if np.isnan(value) else RESERVED + bucket
        for i in range(numbers.shape[1] if column >= 0 else 0):
            if np.isnan(numbers[n, i]):
                dense[i, column] = 0
                continue
            value = min(max(np.float64(numbers[n, i]), -LARGEST), LARGEST)
            if log:
                value = np.sign(value) * np.log1p(abs(value))
            if knots:
                passed = _count_up_to(points, start, knots, value)
                low, high = start + max(passed - 1, 0), start + min(passed, knots - 1)
                share = (value - points[low]) / (points[high] - points[low]) if high > low else 0.0
                value = points[low + knots] + share * (points[high + knots] - points[low + knots])
            dense[i, column] = value
