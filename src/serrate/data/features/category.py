"""Categories: one text a row, such as an id, which has a row of a table to itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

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
from serrate.data.values.cells import show, text_of
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import Values
from serrate.data.values.keys import Texts

_NAME = attrgetter("name")
# By the way in which training spelt truth: the other spellings, and what they stand for.
_TRUTHS = {"true": {"0": "false", "1": "true"}, "1": {"false": "0", "true": "1"}}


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
        if sample.rules >= 2 and re.search(r"\b(version|ver)$", sample.words):
            plain |= share(sample.common, r"\d+(\.\d+)+") > 0.5
        plain |= sample.declared == "token"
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
            fix = '--text encodes it, and separator = " " makes it a list'
            return Guess(cls.role, f"looks like free text; {fix}")
        words = [text for text in common if not re.search(r"\d", text)]
        if len(common) > 100 and words and share(common, r"-?\d+[.,]\d+") > 0.5:
            return Guess(cls.role, f"looks like numbers; empty the cells such as {show(words[0])}")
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


def truth_of(sample: Sample) -> str | None:
    """How a column of truth values spells true."""
    found = set() if sample.nested else {text.lower().removesuffix(".0") for text in sample.common}
    if not found or not found <= {"0", "1", "false", "true"}:
        return None
    return "1" if found <= {"0", "1"} else "true"


def respell_truths(values: Values, truth: str) -> Values:
    for key, spelling in _keyed(truth).items():
        if (found := values.keys == key).any():
            values = Values.of(pc.if_else(found, spelling, values.cells.to_arrow()), False)
    return values


def respell_truth(text: str, truth: str) -> str:
    """The same for one text. Most are spelt as in training, and need no key."""
    if text in _TRUTHS[truth].values():
        return text
    return _keyed(truth).get(_key(text), text)


@cache
def _keyed(truth: str) -> dict[int, str]:
    return {_key(other): spelling for other, spelling in _TRUTHS[truth].items()}


def _key(text: str) -> int:
    return int(Texts.of([text.encode()]).cells().keys()[0])
