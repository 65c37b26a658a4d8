"""One task's rows, reduced to what its metrics need, and the metrics themselves."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serrate.metrics.curve import Curve, Floats, areas_of, sigmoid, softplus
from serrate.metrics.groups import Ranking
from serrate.metrics.intervals import FOLDS, Estimate, Folds, folds_of, without_each
from serrate.metrics.runs import Runs

_SUMS = (
    "weight", "label", "non_label", "score", "log_loss", "squared_error",
    "unlabelled", "not_finite", "negative", "above_one", "ungrouped",
)  # fmt: skip
_FOLDED = _SUMS[:6]
_WAITING, _QUANTILES, _GRID = 1 << 15, 256, np.arange(-12, 8, 1 / 16)


class Undefined(Exception):
    """These rows give the metric no value; the message says why."""


class FoldSums:
    """Each fold's sums, and its two classes' weights in bins of the logits.

    The bins are the first rows' quantiles, with a grid in case later rows lie elsewhere.
    """

    def __init__(self) -> None:
        self.sums, self.edges = np.zeros((FOLDS, len(_FOLDED))), np.empty(0)
        self._classes = np.zeros((2, FOLDS, _QUANTILES + len(_GRID) + 1))
        self._waiting: list[tuple[Folds, Floats]] = []

    def add(self, folds: Folds, terms: Mapping[str, Any], points: Floats | None) -> None:
        for column, name in enumerate(_FOLDED):
            self.sums[:, column] += np.bincount(folds, terms[name], FOLDS)
        if points is not None and len(folds):
            self._waiting.append((folds, points))
            if len(self.edges) or sum(len(each) for each, _ in self._waiting) >= _WAITING:
                self._bin()

    def _bin(self) -> None:
        if not len(self.edges) and self._waiting:
            logits = np.concatenate([points[0] for _, points in self._waiting])
            self.edges = np.union1d(np.quantile(logits, np.linspace(0, 1, _QUANTILES)), _GRID)
        for folds, (logits, *weights) in self._waiting:
            cells = folds * self._classes.shape[2] + np.searchsorted(self.edges, logits)
            for counts, own in zip(self._classes, weights, strict=True):
                np.add.at(counts.reshape(-1), cells, own)
        self._waiting.clear()

    def areas(self) -> Floats:
        self._bin()
        return areas_of([self._classes.sum(axis=1)])

    def replicates(self) -> list["Tally"]:
        """The rows without each fold in turn."""
        self._bin()
        tallies = [Tally((), 0) for _ in range(FOLDS)]
        areas = areas_of([without_each(self._classes.swapaxes(0, 1)).swapaxes(0, 1)])
        for tally, sums, own in zip(tallies, without_each(self.sums), areas.T, strict=True):
            tally.sums |= dict(zip(_FOLDED, sums.tolist(), strict=True))
            tally.curve.areas = own
        return tallies


class Tally:
    def __init__(self, needs: Collection[str], exact_rows: int) -> None:
        self.needs = needs
        self.sums = dict.fromkeys(_SUMS, 0.0)
        self.curve = Curve(exact_rows)
        self.remarks: list[str] = []
        self.rows = Runs(np.int64, np.float64, np.float64, np.float64)  # each with its group
        self._by_fold: dict[str, Floats] = {}  # of the grouped metrics, once measured
        self._folds: FoldSums | None = None
        self.sorted_rows = math.inf  # that are left before the folds' bins stand in for the curve

    def add(
        self,
        logits: Floats,
        labels: Floats,
        weights: Floats,
        groups: NDArray[np.int64] | None,
        folds: Folds | None = None,
    ) -> None:
        unlabelled, finite = np.isnan(labels), np.isfinite(logits)
        self.sums["unlabelled"] += int(unlabelled.sum())
        self.sums["not_finite"] += int((~finite).sum())
        kept = finite & ~unlabelled & (weights > 0)
        logits, labels, weights = logits[kept], labels[kept], weights[kept]
        positive, negative = weights * labels, weights * (1 - labels)
        terms = {
            "weight": weights,
            "label": positive,
            "non_label": negative,
            "score": weights * sigmoid(logits),
            "log_loss": weights * (softplus(logits) - labels * logits),
            "squared_error": weights * (logits - labels) ** 2,
            "negative": labels < 0,
            "above_one": labels > 1,
        }
        for name, values in terms.items():
            self.sums[name] += float(values.sum())
        points = np.stack([logits, positive, negative]) if "curve" in self.needs else None
        self.sorted_rows -= len(logits)
        if points is not None and self.sorted_rows >= 0:
            self.curve.add(points)
        if folds is not None:
            self._folds = self._folds or FoldSums()
            self._folds.add(folds[kept], terms, points)
        if groups is None:
            self.sums["ungrouped"] += len(logits)
        elif "groups" in self.needs:
            self._add_grouped(groups[kept], np.stack([logits, labels, weights]))

    def _add_grouped(self, groups: NDArray[np.int64], rows: Floats) -> None:
        self.rows.add([groups, *rows])
        self._by_fold.clear()

    def state_dict(self) -> dict[str, Any]:
        groups, *rows = self.rows.columns()
        grouped = {"groups": groups, "rows": np.stack(rows)}
        return {"sums": dict(self.sums), "curve": self.curve.state_dict(), **grouped}

    def add_state(self, state: Mapping[str, Any]) -> None:
        for name, value in state["sums"].items():
            self.sums[name] += value
        self.curve.add_state(state["curve"])
        self._add_grouped(state["groups"], state["rows"])

    @property
    def binary(self) -> bool:
        return not (self.sums["negative"] or self.sums["above_one"])

    def measure(self, name: str) -> float:
        """The value of a metric such as `auc` or `ndcg@10`, or `Undefined`."""
        name, _, top = name.partition("@")
        formula = FORMULAS[name]
        if self.sums["not_finite"]:
            raise Undefined(f"{self.sums['not_finite']:,.0f} scores are not finite")
        if not self.sums["weight"]:
            raise Undefined("no row has both a label and a weight above 0")
        if self._folds and self.sorted_rows < 0:
            self.curve.areas = self._folds.areas()
        if formula.kind == "binary" and not self.binary:
            raise Undefined("it needs labels from 0 to 1, and some lie outside")
        return formula.value(self, int(top)) if top else formula.value(self)

    def estimates(self, values: Mapping[str, float]) -> dict[str, Estimate]:
        """For the values just measured, if the rows came with folds. Groups have their own."""
        folds, found = self._folds or FoldSums(), {}
        tallies = folds.replicates()
        for name, value in values.items():
            replicates = np.full(FOLDS, np.nan)
            found[name] = Estimate(value, replicates, folds.sums[:, 0])
            if FORMULAS[name.partition("@")[0]].needs != "groups":
                for fold, tally in enumerate(tallies):
                    with suppress(Undefined):
                        replicates[fold] = tally.measure(name)
            elif not math.isnan(value):
                found[name] = Estimate.of_mean(value, *self._by_fold[name][:2])
        return found

    def auc(self) -> float:
        self._require_both_classes()
        return self.curve.auc()

    def pr_auc(self) -> float:
        self._require_both_classes()
        return self.curve.average_precision()

    def log_loss(self) -> float:
        return self.sums["log_loss"] / self.sums["weight"]

    def normalized_entropy(self) -> float:
        self._require_both_classes()
        shares = (self.sums[name] / self.sums["weight"] for name in ("label", "non_label"))
        return self.log_loss() / -sum(share * math.log(share) for share in shares)

    def calibration(self) -> float:
        if not self.sums["label"]:
            raise Undefined("every label is 0")
        return self.sums["score"] / self.sums["label"]

    def rmse(self) -> float:
        return math.sqrt(self.sums["squared_error"] / self.sums["weight"])

    def grouped_auc(self) -> float:
        return self._mean_over_groups("grouped_auc", Ranking.auc, "one class only")

    def ndcg(self, top: int | None = None) -> float:
        if self.sums["negative"]:
            raise Undefined("it needs labels of 0 or more")
        name = f"ndcg@{top}" if top else "ndcg"
        return self._mean_over_groups(name, partial(Ranking.ndcg, top=top), "no label above 0")

    def _require_both_classes(self) -> None:
        if not self.sums["label"] or not self.sums["non_label"]:
            only = int(bool(self.sums["label"]))
            raise Undefined(f"it needs both classes, and every label is {only}")

    def _mean_over_groups(self, name: str, measure: Callable[[Ranking], Any], flaw: str) -> float:
        if self.sums["ungrouped"]:
            raise Undefined("the rows have no groups")
        if name not in self._by_fold:
            sums = np.zeros((4, FOLDS))
            for groups, *rows in self.rows.blocks():
                values, weights = measure(ranking := Ranking(groups, np.stack(rows)))
                kept, folds = ~np.isnan(values), folds_of(ranking.groups)
                terms = np.nan_to_num(values) * weights, weights * kept, kept, ~kept
                sums += [np.bincount(folds, each, FOLDS) for each in terms]
            self._by_fold[name] = sums
        total, weight, count, skipped = self._by_fold[name].sum(axis=1)
        if not count:
            raise Undefined(f"every group has {flaw}")
        if skipped:
            self.remarks.append(
                f"skipped {skipped:,.0f} of {count + skipped:,.0f} groups, with {flaw}"
            )
        return float(total / weight)


class Formula(NamedTuple):
    value: Callable[..., float]
    kind: Literal["binary", "regression", "any"]
    needs: Literal["sums", "curve", "groups"]
    best: Literal["min", "max"] | None


FORMULAS = {
    "auc": Formula(Tally.auc, "binary", "curve", "max"),
    "log_loss": Formula(Tally.log_loss, "binary", "sums", "min"),
    "pr_auc": Formula(Tally.pr_auc, "binary", "curve", "max"),
    "normalized_entropy": Formula(Tally.normalized_entropy, "binary", "sums", "min"),
    "calibration": Formula(Tally.calibration, "binary", "sums", None),
    "rmse": Formula(Tally.rmse, "regression", "sums", "min"),
    "grouped_auc": Formula(Tally.grouped_auc, "binary", "groups", "max"),
    "ndcg": Formula(Tally.ndcg, "any", "groups", "max"),
}
