"""Metrics of the lists that users were recommended, against the items that they went on to take."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from serrate.errors import SerrateError
from serrate.metrics.intervals import FOLDS, Estimate, Folds
from serrate.metrics.meter import Meter
from serrate.sparse import JaggedTensor

NAMES = "hit_rate", "recall", "ndcg", "mrr", "coverage"


class Retrieved(NamedTuple):
    """`ids` [B, k] are each user's list, best first, with -1 in an empty place.

    `relevant` is a bag of ids for each user, or `[B]` for one each. An id counts once. Give items
    outside the catalogue distinct negative ids: they count as missed.
    """

    ids: Tensor
    relevant: JaggedTensor | Tensor


class RetrievalMetrics(Meter):
    """`hit_rate@K`, `recall@K`, `ndcg@K` and `mrr@K` are means over the users with relevant items.

    `coverage@K` is the share of the catalogue's `items` that are in someone's first K.
    """

    def __init__(
        self, names: Sequence[str] = ("hit_rate@10", "ndcg@10"), items: int | None = None
    ) -> None:
        self.names, self.items = [names] if isinstance(names, str) else list(names), items
        self._cuts: dict[str, tuple[str, int]] = {}
        for name in self.names:
            if not (parts := re.fullmatch(rf"({'|'.join(NAMES)})@([1-9]\d*)", name)):
                raise SerrateError(f"there is no metric {name!r}. Use {'@K, '.join(NAMES)}@K.")
            if parts[1] == "coverage" and not items:
                raise SerrateError(f"{name} needs the size of the catalogue. Pass items=.")
            self._cuts[name] = parts[1], int(parts[2])
        self.k = max((k for _, k in self._cuts.values()), default=1)  # how long lists must be
        self.reset()

    def reset(self) -> None:
        self.notes = []
        self._sums = dict.fromkeys([*self.names, "users", "left_out"], 0.0)
        covers = [name for name, (kind, _) in self._cuts.items() if kind == "coverage"]
        self._shown: dict[str, set[int]] = {name: set() for name in covers}
        self._folded = {name: np.zeros(FOLDS) for name in [*self.names, "users"]}

    def update(self, output: Retrieved, folds: Folds | None = None) -> None:
        """With each user's fold, `estimates` gives the values' uncertainty."""
        ids, relevant = output[0].numpy(force=True), output[1]
        bags = relevant.unsqueeze(1) if isinstance(relevant, Tensor) else relevant.to_dense()
        if ids.ndim != 2 or ids.shape[1] < self.k or len(bags) != len(ids):
            raise SerrateError(
                f"the lists have shape {ids.shape}, and {len(bags)} users have relevant items. Give"
                f" each user a list of at least {self.k} places."
            )
        hits, counts = np.zeros((len(ids), self.k), bool), np.zeros(len(ids), int)
        for user, (listed, bag) in enumerate(zip(ids[:, : self.k].tolist(), bags, strict=True)):
            wanted = set(bag.tolist())
            counts[user] = len(wanted)
            hits[user, [listed.index(id) for id in wanted.intersection(listed) if id >= 0]] = True
        folds = (np.zeros(len(ids), np.intp) if folds is None else folds)[counts > 0]
        hits, counts = hits[counts > 0], counts[counts > 0]
        self._folded["users"] += np.bincount(folds, minlength=FOLDS)
        self._sums["users"] += len(hits)
        self._sums["left_out"] += len(ids) - len(hits)
        for name, (kind, k) in self._cuts.items():
            if kind == "coverage":
                self._shown[name].update(ids[:, :k][ids[:, :k] >= 0].tolist())
            else:
                values = _by_user(kind, hits[:, :k], counts)
                self._sums[name] += float(values.sum())
                self._folded[name] += np.bincount(folds, values, FOLDS)

    def state_dict(self) -> dict[str, Any]:
        shown = {name: sorted(ids) for name, ids in self._shown.items()}
        return {"sums": dict(self._sums), "shown": shown}

    def add_state(self, state: Mapping[str, Any]) -> None:
        for name in self._sums:
            self._sums[name] += state["sums"][name]
        for name, ids in self._shown.items():
            ids.update(state["shown"][name])

    def results(self) -> tuple[dict[str, float], list[str]]:
        users, left_out = self._sums["users"], self._sums["left_out"]
        values = {name: self._sums[name] / (users or math.nan) for name in self.names}
        values |= {name: len(ids) / (self.items or 1) for name, ids in self._shown.items()}
        notes = [f"{left_out:,.0f} users with no relevant item are left out."] if left_out else []
        empty = [name for name, value in values.items() if math.isnan(value)]
        return values, notes + [f"{name} is NaN: no user has a relevant item." for name in empty]

    def estimates(self) -> dict[str, Estimate]:
        """Of all but coverage, which is no mean over users."""
        return {
            name: Estimate.of_mean(value, self._folded[name], self._folded["users"])
            for name, value in self.results()[0].items()
            if name not in self._shown
        }


def _by_user(kind: str, hits: Any, counts: Any) -> Any:
    places = np.arange(1, hits.shape[1] + 1)
    if kind == "ndcg":
        gains = 1 / np.log2(places + 1)
        return (hits * gains).sum(1) / gains.cumsum()[np.minimum(counts, len(gains)) - 1]
    if kind == "mrr":
        return (hits / places).max(1)
    return hits.sum(1) / counts if kind == "recall" else hits.any(1)
