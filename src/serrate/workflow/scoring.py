"""Metrics and scores of a stored model on raw data, a batch at a time."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from serrate.data.scan import Scan
from serrate.data.scores import write_scores
from serrate.data.settings import Reading
from serrate.data.sources import expand
from serrate.data.sources.files import File
from serrate.errors import SerrateError
from serrate.metrics import Meter
from serrate.printing import format_table
from serrate.recipe import parse_recipe
from serrate.serving import Predictor
from serrate.serving.served import ServedModel
from serrate.training.console import say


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


def predict(
    run: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    users: Any = None,
    items: Any = None,
    history: Any = None,
    reading: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    verify: bool = True,
) -> int:
    """Write a score for each row, in order, after the `keep` columns. Returns the row count."""
    out, rows = Path(out), 0
    predictor = Predictor.load(run, trust_code=trust_code, verify=verify)
    given = data, users, items, history
    found = [x if x is None else expand(x, predictor.encoder.schema.rules) for x in given]
    refuse_overwriting(out, found)
    data, users, items, history = found
    predictor.use(users=users, items=items, history=history, reading=reading_of(reading))
    keep = [keep] if isinstance(keep, str) else keep
    scan = Scan(predictor.encoder, data, reading_of(reading), keep=keep)
    with write_scores(out, predictor.encoder) as write:
        for batch, kept in scan:
            write(predictor.scores(batch), kept)
            rows += len(batch)
    for note in scan.notes:
        say(note)
    return rows


def refuse_overwriting(out: Path, found: Sequence[Any]) -> None:
    files = (file for inputs in found for file in inputs or () if isinstance(file, File))
    if out.exists() and any(not file.filesystem and out.samefile(file.path) for file in files):
        raise SerrateError(f"{out} is one of the files to score. Choose another --out.")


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


def reading_of(options: Mapping[str, Any] | None) -> Reading:
    return parse_recipe({"data": dict(options or {})}, "the reading options").data
