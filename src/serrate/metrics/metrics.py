"""The built-in metrics, by name, for one task or several."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.metrics import retrieval
from serrate.metrics.curve import EXACT_ROWS, Floats
from serrate.metrics.intervals import Estimate, Folds
from serrate.metrics.meter import Meter
from serrate.metrics.scored import Scored
from serrate.metrics.tally import FORMULAS, Formula, Tally, Undefined


class Metrics(Meter):
    """Metrics of a whole set of `Scored` rows, never means of each batch's value.

    `tasks` names the columns of the logits and gives the kind of each, "binary" or "regression";
    a metric then covers the tasks of its own kind. With several tasks, `auc/click` is one task's
    value and `auc` is the mean. AUC is exact up to `exact_rows` rows, and within 1e-4 beyond.

    >>> metrics = Metrics(["auc"])
    >>> metrics.update(Scored(logits=tensor([-1.0, 2.0, 0.5]), labels=tensor([0, 1, 0])))
    >>> metrics.compute()
    {'auc': 1.0}
    """

    def __init__(
        self,
        names: Sequence[str] = ("auc", "log_loss"),
        tasks: Mapping[str, str] | None = None,
        *,
        exact_rows: int = EXACT_ROWS,
    ) -> None:
        self.names = [names] if isinstance(names, str) else list(names)
        self.tasks = dict(tasks or {})
        self.exact_rows = exact_rows
        self._formulas = {name: _formula(name) for name in self.names}
        for task, kind in self.tasks.items():
            if kind not in ("binary", "regression"):
                raise SerrateError(f"task {task!r} is {kind!r}. Use 'binary' or 'regression'.")
        self.reset()

    def reset(self) -> None:
        self.notes = []
        self.tallies = {task: self._new_tally(task) for task in self.tasks}

    def update(self, output: Scored, folds: Folds | None = None) -> None:
        """With each row's fold, `estimates` gives the values' uncertainty."""
        if not isinstance(output, tuple):
            raise SerrateError(
                f"Metrics reads Scored(logits, labels), but the output is {type(output).__name__}."
                " Return a Scored beside the loss, or measure other outputs with Means."
            )
        scored = Scored(*output)
        logits, labels = _floats(scored.logits), _floats(scored.labels)
        rows, columns = len(logits), math.prod(logits.shape[1:])
        weights = np.ones(rows) if scored.weights is None else _floats(scored.weights).ravel()
        groups = None
        if scored.groups is not None:
            groups = torch.as_tensor(scored.groups).long().numpy(force=True).ravel()
        if len(labels) != rows or labels.size != logits.size:
            raise SerrateError(
                f"logits have shape {logits.shape} and labels {labels.shape}. Give one label for"
                " each logit; measure other outputs with Means."
            )
        if len(weights) != rows or (groups is not None and len(groups) != rows):
            raise SerrateError(f"there are {rows} rows: give one weight and one group for each.")
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise SerrateError("a sample weight is negative or not finite. Use 0 or more.")
        logits, labels = logits.reshape(rows, columns), labels.reshape(rows, columns)
        for column, tally in enumerate(self._tallies_for(columns)):
            tally.add(logits[:, column], labels[:, column], weights, groups, folds)

    def state_dict(self) -> dict[str, Any]:
        return {"tasks": [tally.state_dict() for tally in self.tallies.values()]}

    def add_state(self, state: Mapping[str, Any]) -> None:
        if tasks := state["tasks"]:
            for tally, task in zip(self._tallies_for(len(tasks)), tasks, strict=True):
                tally.add_state(task)

    def results(self) -> tuple[dict[str, float], list[str]]:
        tallies = self.tallies or {"0": self._new_tally("0")}
        values: dict[str, float] = {}
        notes = [
            f"{count:,.0f} rows with no label for task {task} are left out."
            for task, tally in tallies.items()
            if (count := tally.sums["unlabelled"])
        ]
        for name, formula in self._formulas.items():
            by_task = {}
            for task, tally in tallies.items():
                if self._covers(formula, task):
                    key = f"{name}/{task}" if len(tallies) > 1 else name
                    try:
                        by_task[key] = tally.measure(name)
                    except Undefined as reason:
                        by_task[key] = math.nan
                        notes.append(f"{key} is NaN: {reason}.")
                    notes += [f"{key} {remark}." for remark in tally.remarks]
                    tally.remarks.clear()
            if by_task:
                values |= {name: sum(by_task.values()) / len(by_task), **by_task}
        return values, notes

    def estimates(self) -> dict[str, Estimate]:
        """Under the names that `compute` gives."""
        values, several = self.compute(quiet=True), len(self.tallies) > 1
        by_task: dict[str, Estimate] = {}
        for task, tally in self.tallies.items():
            keys = {name: f"{name}/{task}" if several else name for name in self.names}
            own = tally.estimates({name: values[k] for name, k in keys.items() if k in values})
            by_task |= {keys[name]: estimate for name, estimate in own.items()}
        return {
            key: Estimate.average([e for k, e in by_task.items() if key in (k, k.split("/")[0])])
            for key in values
        }

    def _covers(self, formula: Formula, task: str) -> bool:
        return task not in self.tasks or formula.kind in ("any", self.tasks[task])

    def _new_tally(self, task: str) -> Tally:
        formulas = self._formulas.values()
        return Tally({f.needs for f in formulas if self._covers(f, task)}, self.exact_rows)

    def _tallies_for(self, columns: int) -> Collection[Tally]:
        if not self.tallies:
            self.tallies = {str(column): self._new_tally(str(column)) for column in range(columns)}
        if columns != len(self.tallies):
            raise SerrateError(
                f"the logits have {columns} columns, but the tasks are {list(self.tallies)}."
                " Give one column for each task."
            )
        return self.tallies.values()


class Automatic(Metrics):
    """AUC and log loss, or RMSE once a label lies outside 0 to 1. Ignores all but `Scored`."""

    def __init__(self) -> None:
        super().__init__(["auc", "log_loss", "rmse"])

    def update(self, output: Any, folds: Folds | None = None) -> None:
        if isinstance(output, Scored):
            super().update(output, folds)

    def results(self) -> tuple[dict[str, float], list[str]]:
        return super().results() if self.tallies else ({}, [])

    def _covers(self, formula: Formula, task: str) -> bool:
        tally = self.tallies.get(task)
        return tally is None or formula.kind == ("binary" if tally.binary else "regression")


def direction_of(metric: str) -> str | None:
    """Whether a result such as `ndcg@5/clicked` is best at its "min" or its "max", if known."""
    known = {"loss": "min", "accuracy": "max"} | {name: f.best for name, f in FORMULAS.items()}
    known |= dict.fromkeys(retrieval.NAMES, "max")
    return known.get(metric.partition("/")[0].partition("@")[0])


def usual_names(kinds: Collection[str], grouped: bool) -> list[str]:
    """Every metric that has a meaning for such labels, with or without a group column."""
    return [
        name
        for name, formula in FORMULAS.items()
        if formula.kind in ("any", *kinds) and (grouped or formula.needs != "groups")
    ]


def _formula(name: str) -> Formula:
    formula = FORMULAS.get("ndcg" if re.fullmatch(r"ndcg@[1-9]\d*", name) else name)
    if formula is None:
        raise SerrateError(f"there is no metric {name!r}. Use {', '.join(FORMULAS)} or ndcg@K.")
    return formula


def _floats(values: Tensor) -> Floats:
    return np.atleast_1d(torch.as_tensor(values).detach().cpu().double().numpy())
