"""Metrics of a stored model on raw data, a batch at a time."""

import math
import os
from collections.abc import Mapping
from typing import Any

from serrate.data.settings import Reading
from serrate.errors import SerrateError
from serrate.metrics import Meter
from serrate.printing import format_table
from serrate.serving.served import ServedModel
from serrate.training.console import say
from serrate.workflow.predicting import reading_of


def evaluate(
    run: str | os.PathLike[str],
    data: Any,
    *,
    users: Any = None,
    items: Any = None,
    history: Any = None,
    reading: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    verify: bool = True,
) -> dict[str, Any]:
    """The row count and the metrics of a run or an export on data that hold its targets.

    A metric that the data leave undefined is None. `reading` holds options such as `separator`.
    `users`, `items` and `history` are as for `Predictor.load`.
    """
    model = ServedModel.load(run, trust_code=trust_code, verify=verify)
    model.use(users=users, items=items, history=history, reading=reading_of(reading))
    return results_of(*measure(model, data, reading_of(reading)))


def measure(model: ServedModel, data: Any, reading: Reading) -> tuple[Meter, int]:
    """The filled metrics, and the row count."""
    objective, rows = model.objective, 0
    metrics, scan = objective.metrics(model.encoder), objective.scan(model.encoder, data, reading)
    for batch, _ in scan:
        metrics.update(objective.judge(model.runner, batch))
        rows += len(batch)
    for note in scan.notes:
        say(note)
    if not rows:
        raise SerrateError("there are no rows to evaluate. Check the step that wrote the data.")
    return metrics, rows


def results_of(metrics: Meter, rows: int) -> dict[str, Any]:
    """The metrics as JSON can hold them, having said why any is undefined."""
    values = metrics.compute(quiet=True)
    for note in metrics.notes:
        say(f"note: {note}")
    return {"rows": rows} | {name: v if math.isfinite(v) else None for name, v in values.items()}


def format_results(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """A table with a line for each metric and a column for each set."""

    def cell(value: float | None) -> str:
        return (
            "n/a" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        )

    names = next(iter(columns.values()))
    rows = [[name, *(cell(values[name]) for values in columns.values())] for name in names]
    return format_table(["", *columns], rows, right=range(1, len(columns) + 1))
