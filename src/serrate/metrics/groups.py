"""Metrics that compare a row only with the others of its group, such as one user's."""

import numpy as np
from numpy.typing import NDArray

from serrate.metrics.curve import Floats, run_starts


class Ranking:
    """Rows sorted by group and, within it, by falling score. A tie is a run of equal scores.

    Each metric gives a value and a weight for every group; the value is NaN if it is undefined.
    """

    def __init__(self, groups: NDArray[np.int64], rows: Floats) -> None:
        """`rows` is [3, n]: scores, labels and weights."""
        order = np.lexsort((-rows[0], groups))
        groups = groups[order]
        scores, self.labels, self.weights = rows.take(order, axis=1)
        self.group_starts = run_starts(groups)
        self.groups = groups[self.group_starts]
        self.group_sizes = np.diff(self.group_starts, append=len(groups))
        self.group_of_row = np.repeat(np.arange(len(self.group_starts)), self.group_sizes)
        self.tie_starts = run_starts(groups, scores)
        self.group_of_tie = self.group_of_row[self.tie_starts]

    def auc(self) -> tuple[Floats, Floats]:
        positive = np.add.reduceat(self.weights * self.labels, self.tie_starts)
        negative = np.add.reduceat(self.weights * (1 - self.labels), self.tie_starts)
        before = np.cumsum(positive) - positive
        in_earlier_groups = before[run_starts(self.group_of_tie)][self.group_of_tie]
        right = self._by_group(negative * (before - in_earlier_groups + positive / 2))
        positives, negatives = self._by_group(positive), self._by_group(negative)
        return _ratio(right, positives * negatives), positives + negatives

    def ndcg(self, top: int | None) -> tuple[Floats, Floats]:
        """The gain is the label, and tied rows share the discounts of their places."""
        place = np.arange(len(self.labels)) - self.group_starts[self.group_of_row]
        discount = 1 / np.log2(place + 2)
        if top is not None:
            discount[place >= top] = 0
        gains, discounts = np.add.reduceat(np.stack([self.labels, discount]), self.tie_starts, 1)
        found = self._by_group(gains * discounts / np.diff(self.tie_starts, append=len(place)))
        best_order = np.lexsort((-self.labels, self.group_of_row))
        ideal = np.add.reduceat(self.labels[best_order] * discount, self.group_starts)
        mean_weight = np.add.reduceat(self.weights, self.group_starts) / self.group_sizes
        return _ratio(found, ideal), mean_weight

    def _by_group(self, by_tie: Floats) -> Floats:
        return np.asarray(np.bincount(self.group_of_tie, by_tie), dtype=np.float64)


def _ratio(above: Floats, below: Floats) -> Floats:
    return above / np.where(below > 0, below, np.nan)
