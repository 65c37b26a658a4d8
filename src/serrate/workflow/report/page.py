"""The sections of the report, as HTML."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from itertools import filterfalse
from pathlib import Path
from typing import Any

from serrate.data.summary import ColumnSummary, is_warning
from serrate.metrics import Meter
from serrate.objectives.base import Bars, Exhibit, Line, Listing
from serrate.storage import atomic
from serrate.training.hooks.logs import read_log
from serrate.workflow.report.charts import bar_chart, chart

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_NOT_METRICS = {"phase", "epoch", "step", "rows", "seconds"}
_MOST_COLUMNS = 7
_HOOK_WORK = {"Checkpoint": "checkpoints", "MovingAverage": "moving average"}


class _Share(float):
    """A part of a whole, which a table draws as a bar."""


class _Number(str):
    """Text that a table aligns to the right."""


def write_report(
    path: Path,
    *,
    title: str,
    log: Path,
    evaluations: Mapping[str, Meter],
    features: Sequence[ColumnSummary],
    seconds: Mapping[str, float],
    facts: Mapping[str, str],
    best_step: int | None = None,
    exhibits: Iterable[Exhibit] = (),
    notes: Sequence[str] = (),
) -> None:
    """`log` is the run's JsonLog, and `seconds` the time that was spent outside the Trainer."""
    records = read_log(log)
    end = records[-1] if records and records[-1]["phase"] == "end" else {}
    terms = "".join(
        f"<div><dt>{escape(name)}</dt> <dd>{escape(str(value))}</dd></div>"
        for name, value in {**facts, **_training_facts(records, end)}.items()
    )
    shown = list(exhibits)
    figures = {"Curves": list(_learning_curves(records, best_step))}
    for each in shown:
        if not isinstance(each, Listing):
            drawn = bar_chart(each) if isinstance(each, Bars) else chart(*each[:4])
            figures.setdefault(each.section, []).append(drawn)
    sections = {
        "Warnings": _paragraphs(filter(is_warning, notes), "warning"),
        "Results": _results(evaluations),
        **{section: _figures(own) for section, own in figures.items()},
        **{
            each.title: _table(each.header, each.rows)
            for each in shown
            if isinstance(each, Listing)
        },
        "Features": _features(features) + _paragraphs(filterfalse(is_warning, notes), "note"),
        "Time": _time({**seconds, **end.get("seconds", {})}),
    }
    body = "\n".join(f"<h2>{escape(name)}</h2>\n{part}" for name, part in sections.items() if part)
    style = files("serrate.workflow.report").joinpath("style.css").read_text(encoding="utf-8")
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)} · Serrate</title>
<style>
{style}</style>
<h1>{escape(title)}</h1>
<dl>{terms}</dl>
{body}
</html>
"""
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _training_facts(records: list[dict[str, Any]], end: Mapping[str, Any]) -> dict[str, str]:
    phases = [record for record in records if record["phase"] == "train"]
    if not phases:
        return {}
    rows, seconds = (sum(phase[key] for phase in phases) for key in ("rows", "seconds"))
    return {
        "epochs": f"{phases[-1]['epoch'] + 1:,}",
        "steps": f"{phases[-1]['step']:,}",
        "speed": f"{rows / max(seconds, 1e-9):,.0f} rows/s",
        **({"stopped because": end["stop_reason"]} if end.get("stop_reason") else {}),
    }


def _results(evaluations: Mapping[str, Meter]) -> str:
    values = {part: metrics.compute(quiet=True) for part, metrics in evaluations.items()}
    names = list({name: None for measured in values.values() for name in measured})
    tables = ""
    for start in range(0, len(names), _MOST_COLUMNS):
        own = names[start : start + _MOST_COLUMNS]
        rows = [[part, *(_number(found.get(n)) for n in own)] for part, found in values.items()]
        tables += _table(["data", *own], rows)
    notes = [f"{part}: {note}" for part, metrics in evaluations.items() for note in metrics.notes]
    return tables + _paragraphs(notes, "note")


def _paragraphs(notes: Iterable[str], kind: str) -> str:
    return "".join(f'<p class="{kind}">{escape(note)}</p>' for note in notes)


def _learning_curves(records: list[dict[str, Any]], best_step: int | None) -> Iterator[str]:
    def series(phase: str, name: str) -> tuple[list[float], list[float]]:
        found = [r for r in records if r["phase"] == phase and isinstance(r.get(name), int | float)]
        return [record["step"] for record in found], [record[name] for record in found]

    steps, phases = series("step", "loss"), series("train", "loss")
    training = steps if len(steps[0]) > len(phases[0]) else phases
    losses = [Line("valid", *series("valid", "loss"), "dotted"), Line("train", *training, "faint")]
    yield chart("loss", "step", losses, best_step=best_step)

    by_metric: dict[str, list[str]] = {}
    for name in {name: None for r in records if r["phase"] == "valid" for name in r}:
        if name not in _NOT_METRICS | {"loss"}:
            by_metric.setdefault(name.partition("/")[0], []).append(name)
    for metric, names in by_metric.items():
        names = [name for name in names if "/" in name] or names  # Tasks, rather than their mean.
        lines = [Line(n.partition("/")[2] or "valid", *series("valid", n), "dotted") for n in names]
        if len(lines) > 1 or not _repeats(lines[0], losses[0]):
            yield chart(metric, "step", lines, best_step=best_step)


def _repeats(line: Line, other: Line) -> bool:
    """As log loss does the loss, unless there are weights or several tasks."""
    pairs = zip(line.y, other.y, strict=False)
    return all(math.isclose(one, two, rel_tol=1e-5) for one, two in pairs)


def _features(features: Sequence[ColumnSummary]) -> str:
    rows = [
        [
            column.name,
            column.role,
            _number(column.rows or None, ","),
            _number(column.missing if column.rows or column.missing else None, ".1%"),
            _number(column.unknown if column.rows else None, ".1%"),
            column.detail,
        ]
        for column in features
    ]
    return _table(["column", "role", "table rows", "missing", "unknown", "details"], rows)


def _time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1.0
    shown = {name: spent for name, spent in seconds.items() if spent >= total / 500}
    ordered = sorted(shown.items(), key=lambda item: -item[1])
    if len(shown) < len(seconds):
        ordered.append(("all else", max(total - sum(shown.values()), 0)))
    rows = [
        [
            _HOOK_WORK.get(name, name),
            _number(spent, ",.2f"),
            _number(spent / total, ".1%"),
            _Share(spent / total),
        ]
        for name, spent in ordered
    ]
    return _table(["activity", "seconds", "share", ""], rows)


def _figures(charts: Iterable[str]) -> str:
    drawn = "".join(charts)
    return drawn and f'<div class="figures">{drawn}</div>'


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    titles = [
        _Number(title) if isinstance(first, _Number) else title
        for title, first in zip(header, rows[0], strict=True)
    ]
    lines = ["".join(_cell("th", title) for title in titles)]
    lines += ["".join(_cell("td", value) for value in row) for row in rows]
    return f'<div class="card"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _cell(tag: str, value: object) -> str:
    if isinstance(value, _Share):
        return f'<td class="share"><i class="series0" style="width: {value:.2%}"></i></td>'
    kind = ' class="number"' if isinstance(value, _Number) else ""
    return f"<{tag}{kind}>{escape(str(value))}</{tag}>"


def _number(value: float | None, form: str | None = None) -> _Number:
    form = form or ("," if isinstance(value, int) else ",.4f")
    return _Number("" if value is None else "NaN" if math.isnan(value) else format(value, form))
