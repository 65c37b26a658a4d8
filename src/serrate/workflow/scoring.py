"""Metrics of a stored model on raw data, a batch at a time."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from serrate.data.settings import Reading
from serrate.data.sources import expand
from serrate.errors import SerrateError
from serrate.metrics import Meter
from serrate.objectives.evaluation import Evaluation, Slicing
from serrate.printing import format_table
from serrate.serving.served import ServedModel
from serrate.training.console import say
from serrate.workflow.comparing import MARGIN, Gate, describe, make_rival, number
from serrate.workflow.predicting import reading_of


def evaluate(
    run: str | os.PathLike[str],
    data: Any,
    *,
    intervals: bool = False,
    by: str | None = None,
    against: str | os.PathLike[str] | None = None,
    metrics: Sequence[str] = (),
    margin: float = MARGIN,
    user: str | None = None,
    users: Any = None,
    items: Any = None,
    history: Any = None,
    reading: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    verify: bool = True,
    device: str = "cpu",
) -> dict[str, Any]:
    """The row count and the metrics of a run or an export on data that hold its targets.

    A metric that the data leave undefined is None. `reading` holds options such as `separator`.
    `users`, `items` and `history` are as for `Predictor.load`.

    `intervals`, `by`, `user` and `against` each add "intervals", "resampled_by" and "slices".
    `against` also adds "against", and "worse": whether any of `metrics` is, beyond chance, worse
    than the old model's by more than the share `margin` of it.
    """
    options = reading_of(reading)
    model = ServedModel.load(run, trust_code=trust_code, verify=verify, device=device)
    objective, rules = model.objective, model.encoder.schema.rules
    given = {"users": users, "items": items, "history": history}
    given = {name: expand(files, rules) for name, files in given.items() if files is not None}
    model.use(**given, reading=options)
    data, old, slicing = expand(data, rules), None, None
    if against is not None:
        old = ServedModel.load(against, trust_code=trust_code, verify=verify, device=device)
        make_rival(old, model, given, options)
    elif metrics or margin != MARGIN:
        raise SerrateError("--metric and --margin are for a comparison. Add --against OLD.")
    gate = Gate.of(model, metrics, margin)
    if intervals or by or user or old:
        slicing = objective.slicing(model.encoder, data, options, user, by)
        if slicing is None and (by or old):
            raise SerrateError("this kind of model has no slices or comparisons. Drop the flag.")
    found = measure(model, data, options, slicing)
    results = results_of(found.metrics, found.rows)
    if old is None:
        return results | (describe(found, slicing) if slicing else {})
    assert slicing
    del found.metrics  # The old model's rows take their room.
    former = measure(old, data, options, slicing, "The old model: ")
    return results | gate.compare(found, former, slicing)


def measure(
    model: ServedModel, data: Any, reading: Reading, slicing: Slicing | None = None, whose: str = ""
) -> Evaluation:
    try:
        found = model.objective.evaluate(model.runner, data, reading, slicing)
    except SerrateError as error:
        if whose:
            raise SerrateError(f"{whose}{error}") from error
        raise
    for note in found.notes:
        say(whose + note)
    if not found.rows:
        raise SerrateError("there are no rows to evaluate. Check the step that wrote the data.")
    return found


def results_of(metrics: Meter, rows: int) -> dict[str, Any]:
    """The metrics as JSON can hold them, having said why any is undefined."""
    values = metrics.compute(quiet=True)
    for note in metrics.notes:
        say(f"note: {note}")
    return {"rows": rows} | {name: v if math.isfinite(v) else None for name, v in values.items()}


def format_results(columns: Mapping[str, Mapping[str, Any]]) -> str:
    """A table with a line for each metric and a column for each set."""
    names = next(iter(columns.values()))
    rows = [[name, *(number(values[name]) for values in columns.values())] for name in names]
    return format_table(["", *columns], rows, right=range(1, len(columns) + 1))
