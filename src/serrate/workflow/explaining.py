"""What moves a stored model's scores, over all the rows of some data and in each."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from serrate.data.scores import write_scores
from serrate.data.sources import expand
from serrate.printing import format_table
from serrate.serving.served import ServedModel
from serrate.training.console import say, show
from serrate.workflow.predicting import reading_of, refuse_overwriting

_BAR = 30  # characters


def explain(
    run: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    keep: Sequence[str] = (),
    label: str | None = None,
    users: Any = None,
    items: Any = None,
    history: Any = None,
    reading: Mapping[str, Any] | None = None,
    **loading: Any,
) -> dict[str, Any]:
    """Do what `serrate explain` does: return "rows", "unit", "importance" and a few "examples",
    and write every row's explanation to `out`. The other arguments are as for `predict`."""
    model, options, rows = ServedModel.load(run, **loading), reading_of(reading), 0
    given = data, users, items, history
    found = [x if x is None else expand(x, model.encoder.schema.rules) for x in given]
    if out is not None:
        refuse_overwriting(Path(out), found)
    data, users, items, history = found
    model.use(users=users, items=items, history=history, reading=options)
    keep = [keep] if isinstance(keep, str) else keep
    with nullcontext() if out is None else write_scores(Path(out), None) as append:

        def write(scores: Any, columns: Any) -> None:
            nonlocal rows
            assert append
            append(scores, columns)
            show(f"explained {(rows := rows + len(scores)):,} rows")

        own = model.objective.explain(model.runner, data, options, append and write, keep, label)
    show("")
    for note in own.notes:
        say(note)
    examples = [example._asdict() for example in own.examples]
    return {"rows": own.rows, "unit": own.unit, "importance": own.importance, "examples": examples}


def format_explanation(found: Mapping[str, Any]) -> str:
    def table(title: str, values: Mapping[str, float], sign: str) -> str:
        most = max(map(abs, values.values()), default=0) or 1
        rows = [
            [
                name,
                f"{value:{sign}.4f}",
                "#" * round(_BAR * abs(value) / most if most < 1e300 else 0),
            ]
            for name, value in values.items()
        ]
        return f"{title}\n{format_table(['', '', ''], rows, right=[1])}".rstrip()

    title = f"The mean change in {found['unit']}, if a column is shuffled:"
    parts = [table(title, found["importance"], "")]
    for each in found["examples"]:
        title = f"{each['name']} has the score {each['score']:.4f}."
        title += f" Effects on {found['unit']}:" * bool(each["effects"])
        parts.append(table(title, each["effects"], "+"))
    return "\n\n".join(parts)
