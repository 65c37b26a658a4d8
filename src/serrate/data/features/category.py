"""Categories: one text a row, such as an id, which has a row of a table to itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Self

import pyarrow as pa

from serrate.data.features.feature import (
    JSON_SCALAR,
    Description,
    Feature,
    IdFeature,
    Record,
    SparseFeature,
)
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import MOST, Guess, Sample, share
from serrate.data.features.vocabulary import VOCABULARY_KEYS
from serrate.data.values.cells import text_of
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import Values

_NAME = attrgetter("name")


@dataclass
class Category(IdFeature):
    role, section = "categorical", "categories"
    keys = VOCABULARY_KEYS | {"table"}
    json_schema = JSON_SCALAR | {"description": "A category. Unseen ones are scored too."}

    @classmethod
    def by_type(cls, sample: Sample) -> Guess | None:
        if sample.nested:
            return Guess("ignore", "nested fields are not read; save each as a column")
        plain = not sample.common or pa.types.is_dictionary(sample.typed.type)
        return Guess(cls.role) if plain else None

    @classmethod
    def by_text(cls, sample: Sample) -> Guess:
        """Whatever no other kind takes, with a remark if it nearly was something else."""
        texts, common = sample.texts, sample.common
        if len(common) > 10 and share(common, r"\d\d([-/.])\d\d\1\d\d.*") >= MOST:
            return Guess(cls.role, "looks like dates; give their form with --date-format")
        if len(common) > 10 and share(common, r"-?[\d.,]+ [^\W\d]{1,3}") > 0.2:
            return Guess(cls.role, "looks like numbers with units; remove them")
        if len(common) > 100 and share(common, r"\d+:[0-5]\d") >= MOST:
            return Guess(cls.role, "looks like times; as H:MM:SS they are read as numbers")
        if share(common, r"\S+ \S+ \S.*") > 0.2 and len(texts.unique()) > max(len(texts) / 2, 50):
            return Guess(cls.role, 'looks like free text; separator = " " makes it a list')
        return Guess(cls.role)

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> list[Self]:
        return [cls(name, plan.vocabulary(name, settings))]

    def parse(self, chunk: Chunk, respelled: bool) -> Values:
        return chunk.read(self.name, partial(Values.of, respelled=respelled))

    @classmethod
    def parse_records(cls, features: Sequence[Self], records: Sequence[Record]) -> list[str]:
        return [
            value
            if type(value := record[name]) is str
            else str(value)
            if type(value) is int
            else text_of(value)
            for name in map(_NAME, features)
            for record in records
        ]

    def sparse(self, earlier: Mapping[str, SparseFeature]) -> SparseFeature:
        return SparseFeature(self.name, self.table, "category", (self.name,))

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        return [Description(self.name, self.role, (), self.table, self.name)]
