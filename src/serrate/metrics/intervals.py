"""How far a metric would move on other users: a jackknife over folds of them.

A user's fold follows from their id alone. So two models leave out the same users, whatever their
vocabularies, and only each fold's sums are kept, however many the rows.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from serrate.metrics.curve import Floats

FOLDS = 100
Folds = NDArray[np.intp]


def folds_of(keys: NDArray[Any]) -> Folds:
    """From hashes, or from any other whole numbers."""
    spread = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    spread = (spread ^ spread >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray((spread >> np.uint64(32)) % np.uint64(FOLDS), np.intp)


def without_each(sums: Floats) -> Floats:
    """From each fold's sums, [FOLDS, ...], those of all the others. Nothing is subtracted, so a
    class that lies in one fold leaves exactly 0."""
    others = np.zeros_like(sums, np.float64)
    others[1:] = sums[:-1].cumsum(0)
    others[:-1] += sums[:0:-1].cumsum(0)[::-1]
    return others


@dataclass(frozen=True, eq=False)
class Estimate:
    """A metric's value, and what it comes to without each of the folds, which have these sizes."""

    value: float
    replicates: Floats
    sizes: Floats

    @classmethod
    def of_mean(cls, value: float, totals: Floats, sizes: Floats) -> Self:
        rest = without_each(sizes)
        return cls(value, without_each(totals) / np.where(rest > 0, rest, np.nan), sizes)

    @classmethod
    def average(cls, parts: list[Self]) -> Self:
        value = sum(each.value for each in parts) / len(parts)
        return cls(value, np.mean([each.replicates for each in parts], axis=0), parts[0].sizes)

    def __sub__(self, other: Self) -> Self:
        """The paired difference."""
        return type(self)(self.value - other.value, self.replicates - other.replicates, self.sizes)

    @property
    def error(self) -> float:
        """The standard error, which is NaN if the metric needs one of the folds."""
        used = self.replicates[self.sizes > 0]
        return float(used.std() * math.sqrt(len(used) - 1)) if len(used) > 1 else math.nan

    def interval(self) -> tuple[float, float]:
        """At 95%."""
        if not math.isfinite(self.error):
            return math.nan, math.nan
        values, below = self._student()
        reach = self.error * float(np.interp(0.975, below, values))
        return self.value - reach, self.value + reach

    def p_value(self, sign: int, margin: float = 0.0) -> float:
        """The chance that `sign` times the value lies this far above `margin`, if truly at it."""
        excess, error = sign * self.value - margin, self.error
        if not math.isfinite(excess + error):
            return math.nan
        return float(np.interp(-excess / error, *self._student()) if error else excess <= 0)

    def _student(self) -> tuple[Floats, Floats]:
        """Student's distribution function. Folds of unequal sizes count as fewer equal ones."""
        freedom = max(self.sizes.sum() ** 2 / np.square(self.sizes).sum() - 1, 1)
        edges = np.linspace(-np.pi / 2, np.pi / 2, 4001)  # t is sqrt(freedom) * tan(angle)
        below = np.append(0, (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum())
        return math.sqrt(freedom) * np.tan(edges), below / below[-1]
