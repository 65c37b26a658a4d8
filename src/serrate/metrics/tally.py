"""One task's rows, reduced to what its metrics need, and the metrics themselves."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serrate.metrics.curve import Curve, Floats, sigmoid
from serrate.metrics.groups import Ranking

_SUMS = (
    "weight", "label", "non_label", "score", "log_loss", "squared_error",
    "unlabelled", "not_finite", "negative", "above_one", "ungrouped",
)  # fmt: skip


class Undefined(Exception):
    """These rows give the metric no value; the message says why."""


class Tally:
    def __init__(self, needs: Collection[str], exact_rows: int) -> None:
        self.needs = needs
        self.sums = dict.fromkeys(_SUMS, 0.0)
        self.curve = Curve(exact_rows)
        self.remarks: list[str] = []
        self._groups = [np.empty(0, dtype=np.int64)]
        self._rows = [np.empty((3, 0))]
        self._ranking: Ranking | None = None

    def add(
        self, logits: Floats, labels: Floats, weights: Floats, groups: NDArray[np.int64] | None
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
            "log_loss": weights * (np.logaddexp(0, logits) - labels * logits),
            "squared_error": weights * (logits - labels) ** 2,
            "negative": labels < 0,
            "above_one": labels > 1,
        }
        for name, values in terms.items():
            self.sums[name] += float(values.sum())
        if "curve" in self.needs:
            self.curve.add(np.stack([logits, positive, negative]))
        if groups is None:
            self.sums["ungrouped"] += len(logits)
        elif "groups" in self.needs:
            self._add_grouped(groups[kept], np.stack([logits, labels, weights]))

    def _add_grouped(self, groups: NDArray[np.int64], rows: Floats) -> None:
        self._groups.append(groups)
        self._rows.append(rows)
        self._ranking = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": dict(self.sums),
            "curve": self.curve.state_dict(),
            "groups": np.concatenate(self._groups),
            "rows": np.concatenate(self._rows, axis=1),
        }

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
        if formula.kind == "binary" and not self.binary:
            raise Undefined("it needs labels from 0 to 1, and some lie outside")
        return formula.value(self, int(top)) if top else formula.value(self)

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
        return self._mean_over_groups(*self._ranked().auc(), "one class only")

    def ndcg(self, top: int | None = None) -> float:
        if self.sums["negative"]:
            raise Undefined("it needs labels of 0 or more")
        return self._mean_over_groups(*self._ranked().ndcg(top), "no label above 0")

    def _require_both_classes(self) -> None:
        if not self.sums["label"] or not self.sums["non_label"]:
            only = int(bool(self.sums["label"]))
            raise Undefined(f"it needs both classes, and every label is {only}")

    def _ranked(self) -> Ranking:
        if self.sums["ungrouped"]:
            raise Undefined("the rows have no groups")
        if self._ranking is None:
            self._ranking = Ranking(np.concatenate(self._groups), np.concatenate(self._rows, 1))
        return self._ranking

    def _mean_over_groups(self, values: Floats, weights: Floats, flaw: str) -> float:
        kept = ~np.isnan(values)
        if not kept.any():
            raise Undefined(f"every group has {flaw}")
        if skipped := (~kept).sum():
            self.remarks.append(f"skipped {skipped:,} of {len(kept):,} groups, with {flaw}")
        return float(np.average(values[kept], weights=weights[kept]))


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
