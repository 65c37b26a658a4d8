"""What an evaluation finds, and the slices that a column cuts its rows into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.events.timeline import Ids, values_of_ids
from serrate.data.values.columns import Floats, as_texts, for_each_value
from serrate.data.values.keys import Longs
from serrate.errors import SerrateError
from serrate.metrics import Meter
from serrate.metrics.intervals import Estimate
from serrate.objectives.base import Bar

MOST_SLICES = 50
_COMMONEST, _RANGES, _SAMPLE = 20, 10, 1 << 18


class Slice(NamedTuple):
    column: str
    value: str
    rows: int
    estimates: dict[str, Estimate]

    def bar(self, metric: str) -> Bar:
        own = self.estimates[metric]
        return Bar(f"{self.column}: {self.value}", own.value, own.interval())


@dataclass
class Evaluation:
    metrics: Meter
    rows: int
    notes: list[str]
    estimates: dict[str, Estimate] = field(default_factory=dict)
    novelty: list[Slice] = field(default_factory=list)  # known and new "users" and "items"
    slices: list[Slice] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Cuts:
    """A slice for each value of a column. If those are many: for ranges of numbers, for days,
    months or years, or else for the commonest. The last two `names` are for all that is left."""

    column: str
    names: list[str]
    edges: Floats | None = None
    prefix: int | None = None  # how many characters of a date count

    @classmethod
    def fit(cls, column: str, parts: Iterable[pa.Array]) -> Self:
        texts, rest = _sample(parts), ["(others)", "(missing)"]
        names = _by_count(texts)
        numbers = _numbers(texts)
        if not np.isnan(numbers).any() and len(names) > MOST_SLICES:
            edges = np.unique(np.quantile(numbers, np.linspace(0, 1, _RANGES + 1), method="lower"))
            inner = [f"{edge:.10g}" for edge in edges[1:-1].tolist() or edges[-1:].tolist()]
            names = [f"under {inner[0]}", *(f"{a} to under {b}" for a, b in pairwise(inner))]
            return cls(column, [*names, f"{inner[-1]} or more", *rest], np.array(inner, float))
        if (
            len(names) > MOST_SLICES
            and pc.all(pc.match_substring_regex(texts, r"^\d{4}-\d\d-\d\d")).as_py()
        ):
            for prefix in (10, 7, 4):
                if len(days := _by_count(pc.utf8_slice_codeunits(texts, 0, prefix))) <= MOST_SLICES:
                    return cls(column, [*sorted(days), *rest], prefix=prefix)
        if len(names) > MOST_SLICES:
            return cls(column, [*names[:_COMMONEST], *rest])
        order = np.lexsort((np.array(names, str), _numbers(pa.array(names, pa.string()))))
        return cls(column, [*(names[at] for at in order), *rest])

    def codes(self, values: pa.Array) -> Longs:
        """Each value's place in `names`."""
        texts, others = as_texts(values), len(self.names) - 2
        if self.prefix:
            texts = pc.utf8_slice_codeunits(texts, 0, self.prefix)
        keys = values_of_ids(texts).keys
        if self.edges is None:
            found = Ids(pa.array(self.names[:others], pa.large_string()), "string").find(keys)
        else:
            numbers = _numbers(texts)
            found = np.where(np.isnan(numbers), -1, np.searchsorted(self.edges, numbers, "right"))
        return np.where(keys == 0, others + 1, np.where(found < 0, others, found))


@dataclass(frozen=True, eq=False)
class Slicing:
    """It follows from the new model and the data, and serves an old model too."""

    user: str | None  # the column to resample by; with none, each row stands alone
    by: Cuts | None


def sampler() -> np.random.Generator:
    """The same in every run. A usual seed may have made the data, and would pick rows by value."""
    return np.random.default_rng(0x5E44A7E)


def single_values(name: str, values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type):
        raise SerrateError(f"{name!r} holds lists. Name a column of single values.")
    return values


def _sample(parts: Iterable[pa.Array]) -> pa.Array:
    """Of the values that are not missing."""
    random, share, kept = sampler(), 1.0, [pa.array([], pa.large_string())]
    for part in parts:
        texts = as_texts(part.filter(random.random(len(part)) < share)).cast(pa.large_string())
        kept.append(texts.filter(values_of_ids(texts).keys != 0))
        if (count := sum(map(len, kept))) > 2 * _SAMPLE:
            kept, share = [pa.concat_arrays(kept).filter(random.random(count) < 0.5)], share / 2
    return pa.concat_arrays(kept)


def _by_count(texts: pa.Array) -> list[str]:
    """The distinct values as first spelt, the commonest first, and enough to tell if too many."""
    _, firsts, counts = np.unique(values_of_ids(texts).keys, return_index=True, return_counts=True)
    chosen = firsts[np.argsort(-counts, kind="stable")[: MOST_SLICES + 1]]
    return [text.strip() for text in texts.take(chosen).to_pylist()]


def _numbers(texts: pa.Array) -> Floats:
    """NaN for what is no number."""

    def number_of(text: str | None) -> float:
        try:
            return float((text or "").replace(",", "."))
        except ValueError:
            return np.nan

    try:
        return np.asarray(texts.cast(pa.float64()))
    except pa.ArrowInvalid:
        return np.asarray(for_each_value(texts, number_of, pa.float64()))
