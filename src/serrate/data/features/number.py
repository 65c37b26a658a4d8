"""Numbers, as dense values of about unit scale and as buckets."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any, ClassVar, Literal, Self

import numpy as np

from serrate.data.features.feature import (
    JSON_SCALAR,
    Description,
    Encoding,
    Feature,
    Observed,
    Places,
    Record,
    ScalarFeature,
    SparseFeature,
    Step,
)
from serrate.data.features.integers import FEW_VALUES, are_long_ids, are_quantities
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import Guess, Sample, are_marked, share
from serrate.data.features.vocabulary import MISSING, RESERVED
from serrate.data.values.cells import is_truth, number_of
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import LARGEST, Floats, Singles, as_numbers
from serrate.data.values.compiling import inlined, kernel
from serrate.data.values.doubts import doubt
from serrate.data.values.keys import Longs

Scaling = Literal["standard", "log", "quantile", "none"]

_ID_WORDS = (
    "id|uid|uuid|guid|sku|code|zip|zipcode|postcode|key|idx|type|category|cat|class|hash|sparse"
)
_THINGS = (
    "user|item|movie|product|customer|session|ad|campaign|publisher|advertiser|site|app|device|shop"
    "|store|brand|author|artist|city|country|region|state|occupation|gender|genre|channel|ip|os|pos"
)
_QUANTITY_WORDS = (
    "n|num|count|counts|cnt|total|sum|amount|price|cost|age|qty|quantity|duration|length|size|score"
    "|income|salary|balance|distance|days|hours|minutes|seconds|views|clicks|dense"
)
_FRAME_INDEX = re.compile(r"unnamed_0|Unnamed: 0(\.\d)?|__index_level_0__|index")
_SERIAL_REMARK = "looks like a spreadsheet's dates; if so, give it the role timestamp in a recipe"
_TRUTH = "holds numbers, and true or false in it was read as 1 or 0. Give a number."
_INFINITE = "holds an infinite value, read as the most extreme number. If it is missing, give none."
_PLAIN = int, float
_TILE = 512
_REACH = 8.0  # Standardised values are held within this many deviations.
_SCORES = np.linspace(-4, 4, 129)
_QUANTILES = np.array([NormalDist().cdf(score) for score in _SCORES])


@dataclass
class Number(ScalarFeature):
    """It gives a dense value if it has a `scaling`, and a bucket if it has a `table`."""

    column: str
    part: str | None = None  # This and `format` are set only in a `Timestamp`.
    format: str | None = None
    scaling: Scaling | None = None
    knots: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    table: str | None = None
    edges: list[float] = field(default_factory=list)

    role, section = "numeric", "numbers"
    keys = frozenset({"scaling", "buckets"})
    json_schema: ClassVar[Record] = JSON_SCALAR | {"description": "A number, or its text."}

    @classmethod
    def by_type(cls, sample: Sample) -> Guess | None:
        return Guess(cls.role) if sample.declared == "float" and not sample.nested else None

    @classmethod
    def by_text(cls, sample: Sample) -> Guess | None:
        if (numbers := sample.numbers) is not None:
            if _FRAME_INDEX.fullmatch(sample.name):
                return Guess("ignore", "a data frame's index")
            role = cls.role if _is_quantity(sample, numbers) else "categorical"
            return Guess(role, _SERIAL_REMARK if may_be_serial_days(sample.words, numbers) else "")
        if len(sample.common) > 10 and share(sample.common, r"-?[\d.,]+ ?%|\d+:\d\d:\d\d") > 0.5:
            return Guess("categorical", "looks like numbers, some in another form; mend those")
        return None

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> Iterable[Self]:
        scaling = settings.get("scaling", "quantile")
        return [cls(name, name, scaling=scaling, table=plan.table("buckets", name))]

    def inputs(self) -> dict[str, str]:
        return {self.column: self.role}

    def read(self, chunk: Chunk) -> Floats:
        """Its column, at full precision."""
        return chunk.read(self.column, partial(as_numbers, notation=chunk.notation))

    @classmethod
    def parse(cls, features: Sequence[Self], chunk: Chunk) -> Iterable[Floats]:
        for feature in features:
            truths: list[str] = []
            read = partial(as_numbers, notation=chunk.notation, truths=truths)
            yield feature._bounded(chunk.read(feature.column, read), bool(truths))

    @classmethod
    def parse_records(cls, features: Sequence[Self], records: Sequence[Record]) -> list[float]:
        return [
            value
            if type(value := record[feature.column]) in _PLAIN and abs(value) < LARGEST
            else feature._parse_cell(value)
            for feature in features
            for record in records
        ]

    def _parse_cell(self, value: Any) -> float:
        if value is None:
            return np.nan
        number = number_of(value)
        if (truth := number in (0, 1) and is_truth(value)) or abs(number) > LARGEST:
            return float(self._bounded(np.array([number]), truth)[0])
        return number

    def _bounded(self, numbers: Floats, has_truths: bool) -> Floats:
        if has_truths and not np.isin(np.nan_to_num(self.knots or numbers), (0, 1)).all():
            doubt(f"{self.column!r} {_TRUTH}")
        if (np.abs(numbers) > LARGEST).any():
            doubt(f"{self.column!r} {_INFINITE}")
        return numbers.clip(-LARGEST, LARGEST)

    def fit(self, observed: Observed, plan: Plan) -> None:
        sample, rows = observed.sample, observed.rows
        if self.scaling and self.scaling != "none":
            self.knots, self.levels = _fit_scaling(sample, self.scaling)
        buckets = self.buckets(plan)
        crossed = self.name in plan.needed_ids
        few = len(np.unique(sample)) <= min(FEW_VALUES, rows // 20)
        if buckets:
            self.edges = fit_edges(sample, buckets)
        elif few and (buckets is None or crossed):
            self.edges = fit_edges(sample, FEW_VALUES)
        elif crossed:
            self.edges = fit_edges(sample, int(np.clip(rows**0.5 / 10, 4, 64)))
        elif not observed.has_gaps:  # With gaps, one bucket tells missing from average.
            self.table = None

    def buckets(self, plan: Plan) -> int | None:
        """How many were asked for."""
        asked: int | None = plan.settings.get(self.column, {}).get("buckets", plan.data["buckets"])
        return asked

    def dense(self) -> list[str]:
        return [self.name] if self.scaling else []

    def sparse(self, earlier: Mapping[str, SparseFeature]) -> SparseFeature | None:
        if not self.table:
            return None
        return SparseFeature(self.name, self.table, "bucket", (self.column,))

    def tables(self) -> dict[str, int]:
        return {self.table: len(self.edges) + 1} if self.table else {}

    @classmethod
    def steps(cls, section: Sequence[Self], ids: Places, numbers: Places) -> list[Step]:
        """One call of a kernel serves them all."""
        layout, points, width = [], list[float](), 0
        for number in section:
            # Knots, levels and edges lie end to end in `points`; -1 marks an output it lacks.
            outputs = width if number.scaling else -1, ids.get(number.name, -1)
            sizes = len(points), len(number.knots), len(number.edges)
            layout.append((*outputs, *sizes, number.scaling == "log", numbers[number.name]))
            points += number.knots + number.levels + number.edges
            width += bool(number.scaling)
        return [partial(_encode, np.array(layout, np.int64), np.array(points, np.float64), width)]

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        details = [f"{self.scaling} scaling" if self.scaling != "none" else "unscaled"]
        details += [f"{len(self.edges) + 1} buckets"] * bool(self.edges)
        return [Description(self.column, self.role, details, self.table, self.name)]


def may_be_serial_days(words: str, numbers: Floats) -> bool:
    """Whether they all lie between 1990 and 2040, as a spreadsheet counts days. So may prices."""
    if _is_named_as_id(words) or re.search(rf"\b({_QUANTITY_WORDS})\b", words):
        return False
    return bool(32_874 <= np.nanmin(numbers) < np.nanmax(numbers) < 51_136)


def _is_named_as_id(words: str) -> bool:
    return bool(re.fullmatch(rf"{_ID_WORDS}|({_THINGS})id", words.rpartition(" ")[2]))


def _is_quantity(sample: Sample, numbers: Floats) -> bool:
    words, common, target = sample.words, sample.common, sample.target
    known = np.isfinite(numbers)
    values = numbers[known]
    last = words.rpartition(" ")[2]
    spelled_as_ids = share(common, r"0\d+|\d+e\d+|(?i:true|false)")
    if spelled_as_ids or _is_named_as_id(words):
        return False
    named_as_quantity = re.search(rf"\b({_QUANTITY_WORDS})\b", words)
    if (
        sample.rules >= 2
        and not named_as_quantity
        and (are_versions(common) or are_long_ids(values))
    ):
        return False
    if are_marked(common) or (values != np.round(values)).any():
        return True
    if np.abs(values).max() >= 2**53:
        return False
    if named_as_quantity:
        return len(np.unique(values)) != 2
    if re.fullmatch(_THINGS, last):
        return False
    return are_quantities(values, None if target is None else target[known])


def may_be_versions(common: list[str]) -> bool:
    """No version is 10.05."""
    plain = len(common) <= FEW_VALUES and share(common, r"\d+(\.(0|[1-9]\d*))?") == 1
    return plain and any("." in text for text in common)


def are_versions(common: list[str]) -> bool:
    """As numbers, 10.1 and 10.10 would be one."""
    return may_be_versions(common) and any("." in text and f"{text}0" in common for text in common)


def _fit_scaling(sample: Singles, scaling: Scaling) -> tuple[list[float], list[float]]:
    """The points of the broken line that maps a number, or its logarithm, to a dense value."""
    values = np.sort(sample[np.isfinite(sample)]).astype(np.float64)
    if not len(values):
        return [0.0], [0.0]
    if scaling == "quantile":
        knots = np.unique(values[(_QUANTILES * len(values)).astype(np.int64)])
        ranks = np.searchsorted(values, knots, "left") + np.searchsorted(values, knots, "right")
        return knots.tolist(), [NormalDist().inv_cdf(rank / 2 / len(values)) for rank in ranks]
    if scaling == "log":
        values = np.sign(values) * np.log1p(np.abs(values))
    mean, reach = float(values.mean()), _REACH * float(values.std() or 1)
    return [mean - reach, mean + reach], [-_REACH, _REACH]


def fit_edges(sample: Singles, buckets: int) -> list[float]:
    """Where each bucket but the first begins, so that they hold about equal shares of the rows.

    A value that would fill several, such as the zeros of a count, takes one, and leaves the others
    to the remaining values.
    """
    values, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    if len(values) > buckets:
        shares = counts.astype(np.float64)
        for _ in range(20):
            shares = np.minimum(counts, shares.sum() / buckets)
        bucket = np.floor((np.cumsum(shares) - shares / 2) / shares.sum() * buckets)
        values = values[np.diff(bucket, prepend=-1) > 0]
    return [float(edge) for edge in values[1:]]


def _encode(layout: Longs, points: Floats, width: int, encoding: Encoding) -> None:
    """From finite or NaN numbers, fill in the buckets' ids and add the dense values."""
    dense = np.empty((encoding.numbers.shape[1], width), np.float32)
    work = np.empty(_TILE, np.float64), np.empty(_TILE, np.int64)
    _scale(layout, points, encoding.numbers, dense, encoding.ids, *work)
    encoding.dense.append(dense)


@inlined
def _count_up_to(points: Floats, values: Floats, counts: Longs) -> None:
    """How many of the sorted points are at most each value.

    All the binary searches take each step together, so that none waits on a branch or a load.
    """
    counts[:] = 0
    size = len(points)
    while size:
        half = max(size >> 1, 1)
        ahead = half if size > 1 else 0
        for i in range(len(counts)):
            counts[i] += half * (points[np.uint64(counts[i] + ahead)] <= values[i])
        size -= half


@kernel
def _scale(
    layout: Longs,
    points: Floats,
    numbers: Singles,
    dense: Singles,
    buckets: Longs,
    work: Floats,
    found: Longs,
) -> None:
    for first in range(0, numbers.shape[1], _TILE):
        size = min(_TILE, numbers.shape[1] - first)
        values, counts = work[:size], found[:size]
        for n in range(len(layout)):
            column, table, start, source = layout[n, 0], layout[n, 1], layout[n, 2], layout[n, 6]
            middle, end = start + layout[n, 3], start + 2 * layout[n, 3]
            knots, levels = points[start:middle], points[middle:end]
            for i in range(size):
                values[i] = numbers[source, np.uint64(first + i)]
            if table >= 0:
                _count_up_to(points[end : end + layout[n, 4]], values, counts)
                for i in range(size):
                    row = MISSING if np.isnan(values[i]) else RESERVED + counts[i]
                    buckets[table, np.uint64(first + i)] = row
            if column < 0:
                continue
            for i in range(size if layout[n, 5] else 0):
                values[i] = np.sign(values[i]) * np.log1p(abs(values[i]))
            _count_up_to(knots, values, counts)
            for i in range(size):
                value = values[i]
                if len(knots):
                    low = np.uint64(max(counts[i] - 1, 0))
                    high = np.uint64(min(counts[i], len(knots) - 1))
                    share = (value - knots[low]) / max(knots[high] - knots[low], 1e-200)
                    value = levels[low] + share * (levels[high] - levels[low])
                dense[np.uint64(first + i), column] = 0.0 if np.isnan(value) else value


_scale.or_plainly(lambda layout, points, numbers, *_: 30 * numbers.size)
