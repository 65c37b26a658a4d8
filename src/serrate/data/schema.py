"""Which features the columns give, and all that was fitted for them but the vocabularies.

These records are the stored form too: `encoder.json` is a `Schema`, field for field.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Scaling = Literal["standard", "log", "quantile", "none"]
Part = Literal["time", "hour", "weekday", "day", "month"]


@dataclass
class Vocabulary:
    """How a table gives rows to texts: those seen often enough, or all by a hash.

    With `dynamic`, the hash gives raw ids, and the model's table maps them to so many rows.
    """

    table: str
    min_count: int = 1
    max_values: int | None = None
    hash: int | None = None
    dynamic: int | None = None
    eviction: Literal["lru", "lfu"] = "lru"

    @property
    def coded(self) -> bool:
        """Whether the cache holds a code for each value, and a map from codes to ids."""
        return bool(self.dynamic or not self.hash)


@dataclass
class Category:
    name: str
    table: str


@dataclass
class List:
    name: str
    table: str
    separator: str = "|"
    ordered: bool = False
    max_length: int | None = None  # The last items are kept.
    weights: str | None = None  # A column with a weight for each item,
    weight_separator: str | None = None  # or what stands between an item and its weight.
    mean_length: float = 1.0

    @property
    def weighted(self) -> bool:
        return bool(self.weights or self.weight_separator)


@dataclass
class Number:
    """A column of numbers, or one part of a column of timestamps.

    It gives a dense value if it has a `scaling`, and a bucket if it has a `table`.
    """

    name: str
    column: str
    part: Part | None = None
    format: str | None = None
    scaling: Scaling | None = None
    knots: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    table: str | None = None
    edges: list[float] = field(default_factory=list)


@dataclass
class Cross:
    name: str
    table: str
    features: list[str]
    hash: int


@dataclass
class Label:
    """What is predicted. A binary label with no `negative` is `positive` against all the rest."""

    name: str
    kind: Literal["binary", "regression"]
    positive: str | None = None
    negative: str | None = None
    mean: float = 0.0
    std: float = 1.0


@dataclass
class Schema:
    categories: list[Category] = field(default_factory=list)
    numbers: list[Number] = field(default_factory=list)
    crosses: list[Cross] = field(default_factory=list)
    lists: list[List] = field(default_factory=list)
    vocabularies: list[Vocabulary] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    headerless_width: int | None = None  # How many columns the training files had, if no names.
    unknown_rates: dict[str, float] = field(default_factory=dict)  # As seen in training.
    respelled: bool = False  # Whether categories go through `cells.respell`.

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Schema":
        parts = {
            "categories": Category,
            "numbers": Number,
            "crosses": Cross,
            "lists": List,
            "vocabularies": Vocabulary,
            "labels": Label,
        }
        record = {"respelled": False, **record}
        fields = {name: record[name] for name in cls.__dataclass_fields__}
        for name, part in parts.items():
            fields[name] = [part(**item) for item in record[name]]
        return cls(**fields)

    def inputs(self) -> dict[str, str]:
        """The role of each column that scoring needs."""
        roles = {category.name: "categorical" for category in self.categories}
        roles |= {n.column: "timestamp" if n.part else "numeric" for n in self.numbers}
        for feature in self.lists:
            roles |= {name: "list" for name in (feature.name, feature.weights) if name}
        return roles

    def targets(self) -> list[str]:
        """The further columns that training and evaluation need."""
        return [label.name for label in self.labels] + [n for n in (self.weight, self.group) if n]
