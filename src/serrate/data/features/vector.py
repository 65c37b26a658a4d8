"""Vectors: a fixed count of numbers a row, such as an embedding of the item's picture."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.features.feature import (
    ArrayFeature,
    Description,
    Encoding,
    Feature,
    Observed,
    Record,
)
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import MOST, Guess, Sample, share
from serrate.data.values.cells import MISSING_NUMBERS, PLAIN, BadCell, Notation, number_of, text_of
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import (
    LARGEST,
    BadCells,
    Column,
    Floats,
    Singles,
    as_numbers,
    as_texts,
    for_each_value,
    is_list,
    plain,
    refuse,
    values_of,
)
from serrate.errors import SerrateError

_WRAPPING = re.compile(r"^(array|tensor)|np\.\w+\(|,\s*(dtype|shape|device)=.*", re.DOTALL)
_TWO_NUMBERS = r".*?\d[.)]?[\s,;|]+(np\.\w+\()?[-+.\d].*"
_BRACKETS = str.maketrans(dict.fromkeys("[](){}\"'", " "))
_INFINITE = "the vector holds an infinite number. Mend it"
_REACH = 8.0  # Standardised values are held within this many deviations.
_LOUDEST = (
    16  # A wider vector weighs as much as this many numbers, lest it drown the other columns.
)


@dataclass
class Vector(ArrayFeature):
    """It gives a dense value for each number and, if training met gaps, one that marks them."""

    mean: list[float] = field(default_factory=list)
    inverse_deviation: list[float] = field(default_factory=list)
    gain: float = 1.0
    missing: float = 0.0  # The share of training rows.

    role, section = "vector", "vectors"
    keys = frozenset({"width"})
    guesses_settings = True
    json_schema: ClassVar[Record] = {
        "type": ["array", "string", "null"],
        "items": {"type": ["number", "null"]},
        "description": "A vector, of the length that it had in training.",
    }

    @classmethod
    def by_type(cls, sample: Sample) -> Guess | None:
        """Lists of one length that hold fractions, or nothing but 0 and 1."""
        declared = sample.declared == "float_seq"
        if sample.rules < 2 or (sample.declared and not declared):
            return None
        if pa.types.is_temporal(sample.typed.type) or not (vectors := _first_vectors(sample)):
            return None
        lengths = Counter(map(len, vectors))
        [(width, count)] = lengths.most_common(1)
        numbers = np.unique(np.concatenate(vectors))
        numbers = numbers[np.isfinite(numbers)]
        even = count >= MOST * len(vectors)
        # Two lengths are a mistake to be named, where many are a list's weights.
        shaped = even or (len(lengths) == 2 and min(lengths) > 1)
        if not sample.nested and (width == 1 or sample.numbers is not None):
            return None  # Such as 1,234.5
        fractions = 2 * np.count_nonzero(numbers % 1) > len(numbers)
        marks = even and width > 2 and numbers.tolist() == [0, 1]
        if marks or (shaped and (fractions or declared)):
            return Guess(cls.role, settings={"width": width})
        return Guess("ignore", "its lists of numbers differ in length") if declared else None

    @classmethod
    def assume(cls, sample: Sample) -> Guess:
        lengths = Counter(map(len, _first_vectors(sample, least=0)))
        return Guess(cls.role, settings={"width": max(lengths, key=lengths.__getitem__, default=0)})

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> list[Self]:
        if not settings["width"]:
            raise SerrateError(
                f"The first rows of column {name!r} hold no vector such as [0.1, 0.2]. If later"
                " ones do, give its `width` in a recipe. A column of words belongs in --text."
            )
        return [cls(name, settings["width"])]

    def parse(self, chunk: Chunk) -> Singles:
        """[B, width], with NaN for what is missing."""
        return chunk.read(self.name, partial(self.read, notation=chunk.notation))

    def read(self, column: Column, notation: Notation) -> Singles:
        if not is_list((column := plain(column)).type):
            convert = partial(vector_of, notation=notation)
            column = for_each_value(as_texts(column), convert, pa.large_list(pa.float64()))
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if (uneven := (lengths > 0) & (lengths != self.width)).any():
            refuse(uneven, self._uneven(lengths[uneven][0]))
        rows = np.flatnonzero(lengths)
        try:
            numbers = as_numbers(column.flatten(), notation)
            refuse(np.abs(numbers) > LARGEST, _INFINITE)
        except BadCells as cells:
            raise BadCells(rows[cells.positions // self.width], str(cells)) from None
        vectors = np.full((len(lengths), self.width), np.nan, np.float32)
        vectors[rows] = numbers.reshape(-1, self.width)
        return vectors

    def parse_records(self, records: Sequence[Record]) -> Singles:
        vectors = np.full((len(records), self.width), np.nan, np.float32)
        for row, record in zip(vectors, records, strict=True):
            if len(numbers := vector_of(record[self.name])):
                if len(numbers) != self.width:
                    raise BadCell(self._uneven(len(numbers)))
                row[:] = numbers
        return vectors

    def _uneven(self, length: int) -> str:
        return (
            f"the vector has {length:,} number(s), where this column's have {self.width:,}. Give"
            " them all that length"
        )

    def fit(self, observed: Observed, plan: Plan) -> None:
        sample = np.ma.masked_invalid(observed.sample.astype(np.float64))
        self.mean = sample.mean(axis=0).filled(0).astype(np.float32).tolist()
        self.inverse_deviation = (1 / sample.std(axis=0)).filled(0).clip(0, LARGEST).tolist()
        self.gain = min(1.0, (_LOUDEST / self.width) ** 0.5)
        self.missing = float(np.isnan(observed.sample).all(axis=1).mean())

    def dense(self) -> list[str]:
        parts = [*range(self.width), *["missing"] * bool(self.missing)]
        return [f"{self.name}.{part}" for part in parts]

    def encode(self, encoding: Encoding) -> None:
        vectors, (mean, inverse) = encoding.arrays[self.name], self._scaling
        scaled = ((vectors - mean) * inverse).clip(-_REACH, _REACH) * self.gain
        scaled[gaps := np.isnan(vectors)] = 0
        encoding.dense.append(scaled)
        if self.missing:
            encoding.dense.append(np.asarray(gaps.all(axis=1, keepdims=True), np.float32))

    @cached_property
    def _scaling(self) -> Singles:
        return np.array([self.mean, self.inverse_deviation], np.float32)

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        return [Description(self.name, self.role, [f"{self.width:,} numbers"], None, self.name)]

    def recipe(self, features: Sequence[Feature]) -> Settings:
        return {"width": self.width} if "width" in self.keys else {}


def vector_of(value: Any, notation: Notation = PLAIN) -> Floats:
    """A real list, `0.1|0.2`, `0.1 0.2`, or one as JSON, Python, NumPy, torch or SQL prints it.

    A missing vector is empty.
    """
    if not isinstance(value, list | tuple | np.ndarray):
        text = _WRAPPING.sub("", text_of(value).strip()).translate(_BRACKETS).strip()
        if "..." in text:
            raise BadCell("a vector was cut short with '...' when it was saved. Save it whole")
        separator = next(filter(text.__contains__, "|;,"), None)
        value = [] if text.lower() in MISSING_NUMBERS else text.split(separator)
    try:
        numbers = np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        numbers = np.array([number_of(item, notation) for item in value])
    if numbers.ndim != 1:
        raise BadCell("the vector holds further lists. Flatten it")
    if (np.abs(numbers) > LARGEST).any():
        raise BadCell(_INFINITE)
    return numbers


def _first_vectors(sample: Sample, least: float = MOST) -> list[Floats]:
    """Some cells from all over the sample, if at least this share of them are vectors."""
    cells: list[Any] = []
    if is_list(sample.typed.type):
        lists = [part.drop_null() for part in sample.parts if is_list(part.type)]
        step = sum(map(len, lists)) // 300 + 1
        cells = [cell for part in lists for cell in values_of(part[::step])]
    elif not sample.nested and (not least or share(sample.common, _TWO_NUMBERS) > 0.5):
        cells = sample.common
    read = []
    for cell in cells:
        with suppress(BadCell):
            read.append(vector_of(cell, Notation(comma="decimal")))
    return [vector for vector in read if len(vector)] if len(read) >= least * len(cells) else []
