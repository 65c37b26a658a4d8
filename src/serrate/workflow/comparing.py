"""Intervals and slices as `evaluate` gives them, and its verdict on a model against an old one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from serrate.data.settings import Reading
from serrate.errors import SerrateError
from serrate.metrics.intervals import Estimate
from serrate.metrics.metrics import direction_of
from serrate.objectives.evaluation import Evaluation, Slice, Slicing
from serrate.printing import format_table
from serrate.recipe import suggest
from serrate.serving.served import ServedModel

FALSE_ALARMS = 0.01  # the most for a model that is as good, over all the metrics that are watched
MARGIN = 1e-4  # above what rounding does to a model in another format
DETAILS = "intervals", "resampled_by", "slices", "against", "worse"

_SIGNS = {"min": 1, "max": -1}  # of a change for the worse


def make_rival(
    old: ServedModel, new: ServedModel, given: Mapping[str, Any], reading: Reading
) -> None:
    """Give the old model the new one's targets, and those of the `given` files that it reads."""
    if old.objective is not new.objective:
        raise SerrateError(
            f"the old model was trained for {old.spec.objective}, and the new one for"
            f" {new.spec.objective}. Compare models of one kind."
        )
    context = old.encoder.context
    read = [*context.tables, *["history"] * (context.histories is not None)] if context else []
    old.use(**{name: files for name, files in given.items() if name in read}, reading=reading)
    old.runner.encoder = old.objective.as_rival(old.encoder, new.encoder)


@dataclass(frozen=True)
class Gate:
    metrics: Sequence[str]
    margin: float

    @classmethod
    def of(cls, model: ServedModel, metrics: Sequence[str], margin: float) -> Self:
        """A misspelt metric should not wait for the data."""
        metrics = [metrics] if isinstance(metrics, str) else metrics
        if not margin >= 0:
            raise SerrateError(f"--margin is {margin}. Give a share of 0 or more, such as 0.002.")
        known = model.objective.metrics(model.encoder).compute(quiet=True) if metrics else {}
        for name in metrics:
            if name not in known or not direction_of(name):
                hint = suggest(name, [each for each in known if direction_of(each)])
                raise SerrateError(f"the models cannot be compared by {name!r}. {hint}")
        return cls(metrics or model.objective.gates, margin)

    def compare(self, new: Evaluation, old: Evaluation, slicing: Slicing) -> dict[str, Any]:
        if new.rows != old.rows:
            raise SerrateError(
                f"the new model read {new.rows:,} rows and the old one {old.rows:,}, so they cannot"
                " be paired. Mend or remove the rows that one of them skips."
            )
        against, verdicts = _differences(new.estimates, old.estimates), {}
        # Of several labels, each is watched by itself: their mean could hide a ruined one.
        watched = [key for key in against if {key, key.partition("/")[0]} & {*self.metrics}]
        watched = [key for key in watched if not any(k.startswith(f"{key}/") for k in watched)]
        for key in watched:
            ours, theirs = new.estimates[key], old.estimates[key]
            change, sign = ours - theirs, _SIGNS[direction_of(key) or ""]
            margin = self.margin * abs(theirs.value)
            if not math.isfinite(theirs.value):
                continue
            chance = change.p_value(sign, margin) if math.isfinite(ours.value) else 0.0
            if not math.isnan(chance) or sign * change.value <= margin:
                verdicts[key] = chance
        if not verdicts:
            raise SerrateError(
                f"these data cannot tell whether the model is worse in {', '.join(self.metrics)}:"
                " they have too few users, or the old model has no such value. Give more data, or"
                " another --metric."
            )
        for key, chance in verdicts.items():
            worse = chance < FALSE_ALARMS / len(verdicts)
            against[key] |= {"p_value": _plain(chance), "worse": worse}
        results, former = describe(new, slicing), {each.value: each for each in old.slices}
        for record, own in zip(results["slices"][len(new.novelty) :], new.slices, strict=True):
            if own.value in former:
                record["against"] = _differences(own.estimates, former[own.value].estimates)
        worse = any(against[key]["worse"] for key in verdicts)
        return results | {"against": against, "worse": worse}


def describe(found: Evaluation, slicing: Slicing) -> dict[str, Any]:
    """As JSON can hold it."""
    slices = list(map(describe_slice, [*found.novelty, *found.slices]))
    return {
        "intervals": _intervals(found.estimates),
        "resampled_by": slicing.user,
        "slices": slices,
    }


def describe_slice(own: Slice) -> dict[str, Any]:
    values = {name: _plain(estimate.value) for name, estimate in own.estimates.items()}
    named = {"column": own.column, "value": own.value, "rows": own.rows}
    return named | values | {"intervals": _intervals(own.estimates)}


def _intervals(estimates: Mapping[str, Estimate]) -> dict[str, list[float] | None]:
    """No metric is negative, and none that is best at its highest is over 1."""
    return {
        name: _interval(estimate, 0, 1 if direction_of(name) == "max" else math.inf)
        for name, estimate in estimates.items()
    }


def _differences(new: Mapping[str, Estimate], old: Mapping[str, Estimate]) -> dict[str, Any]:
    changes = {name: new[name] - old[name] for name in new if name in old}
    return {
        name: {
            "old": _plain(old[name].value),
            "difference": _plain(change.value),
            "interval": _interval(change, -math.inf, math.inf),
        }
        for name, change in changes.items()
    }


def _interval(estimate: Estimate, least: float, most: float) -> list[float] | None:
    low, high = estimate.interval()
    return [max(low, least), min(high, most)] if math.isfinite(low + high) else None


def _plain(value: float) -> float | None:
    return value if math.isfinite(value) else None


def format_details(results: Mapping[str, Any]) -> str:
    """The tables and the verdict, for results with intervals."""
    intervals, against = results["intervals"], results.get("against", {})
    header = [
        "",
        "value",
        "95% interval",
        *["old", "difference", "95% interval", ""] * bool(against),
    ]
    rows = [
        [name, number(value), _span(intervals.get(name))]
        + (_change(against[name]) if name in against else [])
        for name, value in results.items()
        if name not in DETAILS
    ]
    parts = [format_table(header, rows, right=range(1, 6))]
    for paired in (False, True):
        if slices := [each for each in results["slices"] if not paired or "against" in each]:
            header, rows = tabulate_slices(slices, paired)
            parts.append(format_table(header, rows, right=range(2, len(header))))
    user = results["resampled_by"]
    parts.append(
        f"Intervals are resampled by {user!r}."
        if user
        else "Intervals take the rows as independent. If users have several, name --user COLUMN."
    )
    if against:
        watched = {name: each["worse"] for name, each in against.items() if "worse" in each}
        names = ", ".join(name for name, worse in watched.items() if worse == results["worse"])
        verdict = "WORSE than" if results["worse"] else "not worse than"
        parts[-1] += f"\nThe model is {verdict} the old one beyond chance, in {names}."
    return "\n\n".join(parts)


def tabulate_slices(
    slices: Sequence[Mapping[str, Any]], paired: bool = False
) -> tuple[list[str], list[list[str]]]:
    """A header and rows: of the values or, if `paired`, of their differences from the old ones."""
    names = [name for name in slices[0]["intervals"] if not paired or name in slices[0]["against"]]

    def cell(own: Mapping[str, Any], name: str) -> str:
        value, interval = own[name], own["intervals"][name]
        if paired:
            value, interval = own["against"][name]["difference"], own["against"][name]["interval"]
        reach = max(interval[1] - value, value - interval[0]) if interval else None
        return number(value, "+" * paired) + (f" ± {number(reach)}" if interval else "")

    rows = [
        [own["column"], own["value"], number(own["rows"]), *(cell(own, name) for name in names)]
        for own in slices
    ]
    return ["new - old" if paired else "slice", "", "rows", *names], rows


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "n/a"
    return f"{value:,}" if isinstance(value, int) else f"{value:{sign}.4f}"


def _span(interval: Sequence[float] | None, sign: str = "") -> str:
    return " to ".join(number(end, sign) for end in interval or ())


def _change(against: Mapping[str, Any]) -> list[str]:
    change = number(against["difference"], "+"), _span(against["interval"], "+")
    return [number(against["old"]), *change, "worse" * against.get("worse", False)]
