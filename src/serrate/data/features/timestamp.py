"""Timestamps, as numbers: the time itself, and buckets for parts such as the hour."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.features.feature import Description, Feature, Observed, Record, Tensors
from serrate.data.features.number import Number, fit_edges, may_be_serial_days
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import MOST, Guess, Sample, commonest, lenient_numbers, share
from serrate.data.values.cells import DAY_FIRST, MONTH_FIRST, BadCell, moment_of, show
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import Floats, as_moments
from serrate.errors import SerrateError

_USUAL_PARTS = ("time", "hour", "weekday")
_PART_VALUES = {"hour": range(24), "weekday": range(7), "day": range(1, 32), "month": range(1, 13)}
_TIME_WORDS = "time|timestamp|ts|date|datetime|dt|epoch|created|updated|at|day|hour"
_DATE = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?![\d.])"
    r"|\d\d?[- ][A-Z][a-z]+[- ]\d{4}|[A-Z][a-z]+ \d\d?, \d{4}"
)


@dataclass
class Timestamp(Number):
    """One `part` of a column of timestamps."""

    role = "timestamp"
    keys = Number.keys | {"format", "parts"}
    guesses_settings = True
    json_schema: ClassVar[Record] = {
        "type": ["string", "number", "null"],
        "description": "A time, as in training.",
    }

    @classmethod
    def by_type(cls, sample: Sample) -> Guess | None:
        kind = sample.typed.type
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
            return Guess(cls.role)
        return cls.by_text(sample) if sample.declared == "float" and not sample.nested else None

    @classmethod
    def by_text(cls, sample: Sample) -> Guess | None:
        words = sample.words
        if dated := _guess_format(sample, bool(re.search(rf"\b({_TIME_WORDS})\b", words))):
            return dated
        named = re.search(r"\b(date|datetime|timestamp)\b|\b(at|dt|ts)$", words)
        if named and sample.numbers is not None and may_be_serial_days(words, sample.numbers):
            return Guess(cls.role)
        return None

    @classmethod
    def assume(cls, sample: Sample) -> Guess:
        return (None if sample.nested else _guess_format(sample, named=True)) or Guess(cls.role)

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> Iterator[Self]:
        for part in dict.fromkeys(settings.get("parts") or _USUAL_PARTS):
            feature = cls(f"{name}.{part}", name, part, settings.get("format"))
            if feature.name in plan.columns:
                raise SerrateError(
                    f"Column {feature.name!r} is also a part of {name!r}. Rename it."
                )
            plan.required.update([feature.name] if settings.get("parts") else [])
            usual = "quantile" if plan.data["rules"] < 2 else None
            feature.scaling = settings.get("scaling", usual) if part == "time" else None
            feature.table = plan.table("buckets", feature.name)
            yield feature

    def read(self, chunk: Chunk) -> Floats:
        """Its column, as seconds since 1970."""
        form = chunk.notation.date_format or self.format
        settle = partial(chunk.date_form, self.column)
        return chunk.read(self.column, partial(as_moments, date_format=form, settle=settle))

    @classmethod
    def parse(cls, features: Sequence[Self], chunk: Chunk) -> Iterable[Floats]:
        columns = {feature.column: feature for feature in features}
        seconds = {column: feature.read(chunk) for column, feature in columns.items()}
        return (_part_of(seconds[feature.column], feature.part) for feature in features)

    @classmethod
    def parse_records(cls, features: Sequence[Self], records: Sequence[Record]) -> list[float]:
        columns = {feature.column: feature.format for feature in features}
        seconds = {c: [moment_of(r[c], form) for r in records] for c, form in columns.items()}
        return [_part_of(moment, f.part) for f in features for moment in seconds[f.column]]

    def fit(self, observed: Observed, plan: Plan) -> None:
        if self.part in _PART_VALUES:
            self.edges = [float(value) for value in _PART_VALUES[self.part][1:]]
        elif self.scaling:
            super().fit(observed, plan)
        else:  # All that is to come falls in the last bucket, so no trend is drawn out past it.
            usual = int(np.clip(observed.rows**0.5 / 20, 4, 32))
            self.edges = fit_edges(observed.sample, self.buckets(plan) or usual)

    @classmethod
    def from_state(cls, record: Record, tensors: Tensors) -> Self | None:
        return cls(**record) if record.get("part") else None

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        details = self._parts(features) + [f"read as {self.format}"] * bool(self.format)
        return [Description(self.column, self.role, details, None, self.name)]

    def recipe(self, features: Sequence[Feature]) -> Settings:
        return {"parts": self._parts(features)} | ({"format": self.format} if self.format else {})

    def _parts(self, features: Sequence[Feature]) -> list[str]:
        """The parts of its column that are in use."""
        timestamps = (feature for feature in features if isinstance(feature, Timestamp))
        return [str(other.part) for other in timestamps if other.column == self.column]


def _part_of(seconds: Any, part: str | None) -> Any:
    """One part of a moment, or of an array of them. Monday is weekday 0; `time` counts days."""
    if part == "time":
        return seconds / 86400
    if part in ("hour", "weekday"):  # NumPy's floor is many times faster than its // and %.
        unit, first, period = (3600, 0, 24) if part == "hour" else (86400, 3, 7)
        count = np.floor(np.floor(seconds) / unit) + first
        return count - period * np.floor(count / period)
    days = np.asarray(np.nan_to_num(seconds // 86400)).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    count = months.astype(np.int64) % 12 if part == "month" else (days - months).astype(np.int64)
    return np.where(np.isnan(seconds), np.nan, count + 1)


def _guess_format(sample: Sample, named: bool) -> Guess | None:
    """How to read the texts as moments, if they are. Bare digits need a name that says so."""
    name, texts, common, date_format = sample.name, sample.texts, sample.common, sample.date_format
    if date_format and _share_of_dates(common, date_format) > _share_of_dates(common, None):
        return _read_as(date_format)
    first = "9" if sample.rules < 2 else "[1-9]" if named else "[6-9]"  # 1998, 1973 or 1989 on
    if share(common, rf"({first}\d{{8}}|[12]\d{{9}})(\d{{3}}){{0,3}}(\.\d+)?") == 1:
        return _read_as(None) if named or _is_unnamed_clock(name, lenient_numbers(texts)) else None
    if named and share(common, r"\d{8}") == 1:
        forms: Sequence[str | None] = ["%Y%m%d"] * (share(common, "(19|20).*") == 1) + ["%y%m%d%H"]
        form = next((form for form in forms if _share_of_dates(common, form) == 1), None)
        return _read_as(form) if form else None
    if share(common, f"({_DATE.pattern}).*") < MOST:
        return None
    if _share_of_dates(common, None) >= MOST:
        return _read_as(None)
    days = commonest(pc.list_element(pc.split_pattern(texts, " "), 0), 3000)
    if share(days, r"\d\d\.\d\d\.\d\d") == 1 == _share_of_dates(days, "%d.%m.%y"):
        return _read_as("%d.%m.%y")
    for day_first, month_first in zip(DAY_FIRST, MONTH_FIRST, strict=True):
        by_day, by_month = _share_of_dates(days, day_first), _share_of_dates(days, month_first)
        if by_day == by_month >= MOST:
            if form := sample.settle():
                return _read_as(form)
            raise SerrateError(
                f"Column {name!r} holds dates such as {show(common[0])}, which may be day first or"
                f" month first. Say which with --date-format '{day_first}' or '{month_first}'."
            )
        if max(by_day, by_month) >= MOST:
            return _read_as(day_first if by_day > by_month else month_first)
    return None


def _read_as(date_format: str | None) -> Guess:
    return Guess(Timestamp.role, settings={"format": date_format})


def _is_unnamed_clock(name: str, times: Floats) -> bool:
    """Unix times are mostly distinct, far apart, and within a few years of each other."""
    low, high = np.nanmin(times), np.nanmax(times)
    spread = len(np.unique(times)) > len(times) / 2 and 100 * len(times) < high - low < low / 2
    return bool(spread and re.fullmatch(r"c\d+", name))


def _share_of_dates(texts: list[str], date_format: str | None) -> float:
    read = 0
    for text in texts:
        with suppress(BadCell):
            moment_of(text, date_format)
            read += 1
    return read / max(len(texts), 1)
