"""What a kind of feature provides: how it is recognised, parsed, fitted, encoded, stored and shown.

A kind is a dataclass, whose fields are its stored form. It extends the class that matches what it
takes from a row; counting, caching, vocabularies and batching then follow from that shape alone:

    IdFeature       one text, which a vocabulary turns into an id
    BagFeature      any number of such texts, perhaps with weights
    ScalarFeature   one float32, which is NaN if it is missing
    ArrayFeature    a fixed number of values of any type
    Feature         nothing: it is made from other features
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags, Field
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import Guess, Sample
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import Floats, Singles, Values
from serrate.data.values.frames import column_of
from serrate.data.values.keys import Longs

Record = Mapping[str, Any]
Tensors = Mapping[str, NDArray[Any]]
Places = Mapping[str, int]

JSON_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean", "null"]}


@dataclass(frozen=True)
class SparseFeature:
    name: str
    table: str
    kind: str  # "category", "bucket" or "cross", with one id a row; or "list", with any number.
    columns: tuple[str, ...]
    ordered: bool = False
    weighted: bool = False
    mean_length: float = 1.0


class Items(NamedTuple):
    """A list column: all its items end to end, and how many each row has."""

    values: Values
    lengths: Longs
    weights: Singles | None


@dataclass
class Observed:
    """What the training rows showed of one feature."""

    rows: int
    items: int = 0  # In all its bags.
    sample: Any = None  # Of its numbers [B] or arrays [B, width].
    has_gaps: bool = False  # Whether any of its numbers is missing.


@dataclass(slots=True)
class Encoding:
    """B rows on their way to a batch. What was parsed is here, with every text already an id."""

    ids: Longs  # [S, B], for each sparse feature with one id a row. Its kind fills any others.
    places: Places  # The row of `ids` that each of them has.
    bags: dict[str, Bags]  # For the sparse features with any number.
    numbers: Singles  # [N, B]
    arrays: Tensors  # [B, width] each
    dense: list[Singles]  # Kinds append their dense values, as [B, D],
    fields: dict[str, Field]  # and set what goes into `Batch.fields`.


class Description(NamedTuple):
    """A column's line in the summary, which adds what it knows of the table and the feature."""

    column: str
    role: str
    details: Sequence[str] = ()
    table: str | None = None
    feature: str | None = None


Step = Callable[[Encoding], None]


@dataclass
class Feature:
    name: str

    role: ClassVar[str]  # As recipes and summaries name the kind.
    section: ClassVar[str]  # Its list in `encoder.json`.
    keys: ClassVar[frozenset[str]] = frozenset()  # The settings that it takes from a recipe.
    derived_by: ClassVar[str | None] = None  # The setting that makes one where no column is.
    guesses_settings: ClassVar[bool] = False  # Whether it needs a guess even if given the role.
    json_schema: ClassVar[Record] = {}  # Of its fields in a request to the server.
    rules = 2  # Those of its schema, which sets and stores them.

    @classmethod
    def by_type(cls, sample: Sample) -> Guess | None:
        """The role of a column whose type or notation settles it, if this kind can tell."""
        return None

    @classmethod
    def by_text(cls, sample: Sample) -> Guess | None:
        """The role that a column's name and texts suggest. Asked if no kind knew it by type."""
        return None

    @classmethod
    def assume(cls, sample: Sample) -> Guess:
        """How to read a column that the user gave this role, and that did not look it."""
        return Guess(cls.role)

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> Iterable["Feature"]:
        """The features of a column with this role, not yet fitted."""
        return ()

    @classmethod
    def derive(cls, features: Sequence["Feature"], plan: Plan) -> Iterable["Feature"]:
        """Further features, once every column has its own."""
        return ()

    def fit(self, observed: Observed, plan: Plan) -> None:
        """Set the fields that follow from the training rows. Not called when a run is continued."""

    def inputs(self) -> dict[str, str]:
        """The columns that it reads, the main one first, with their roles."""
        return {self.name: self.role}

    def main_column(self) -> str:
        """The column that messages about it name."""
        return next(iter(self.inputs()), self.name)

    def dense(self) -> list[str]:
        """The names of the dense values that it gives."""
        return []

    def sparse(self, earlier: Mapping[str, SparseFeature]) -> SparseFeature | None:
        """The sparse feature that it gives, if any."""
        return None

    def tables(self) -> dict[str, int]:
        """Its tables that have no vocabulary, and their rows past the reserved ones."""
        return {}

    def encode(self, encoding: Encoding) -> None:
        """Turn what was parsed into dense values, ids or fields, for cache, files and server."""

    @classmethod
    def steps(cls, section: Sequence[Self], ids: Places, numbers: Places) -> list[Step]:
        """What encodes a section, given each feature's row of `Encoding.ids` and `.numbers`."""
        return [feature.encode for feature in section if type(feature).encode is not Feature.encode]

    def state(self) -> tuple[dict[str, Any], Tensors]:
        """What goes into `encoder.json`, and into `encoder.safetensors` under names of its own."""
        return asdict(self), {}

    @classmethod
    def from_state(cls, record: Record, tensors: Tensors) -> Self | None:
        """None if the record is that of another kind in the same section."""
        return cls(**record)

    def describe(self, features: Sequence["Feature"]) -> list[Description]:
        return [Description(self.name, self.role)]

    def recipe(self, features: Sequence["Feature"]) -> Settings:
        """The settings that spell out what was guessed."""
        return {}


@dataclass
class Lookup(Feature):
    """A feature whose texts are counted into a vocabulary, and looked up there."""

    table: str


class IdFeature(Lookup, ABC):
    @abstractmethod
    def parse(self, chunk: Chunk, respelled: bool) -> Values: ...

    @classmethod
    @abstractmethod
    def parse_records(cls, features: Sequence[Self], records: Sequence[Record]) -> list[str]:
        """The texts, feature after feature. Arrow would cost more than scoring one record does."""


class BagFeature(Lookup, ABC):
    @property
    def weighted(self) -> bool:
        return False

    @abstractmethod
    def parse(self, chunk: Chunk, respelled: bool) -> Items: ...

    @abstractmethod
    def parse_record(self, record: Record) -> tuple[list[str], list[float]]:
        """One row's items, and their weights if it has any."""


class ScalarFeature(Feature, ABC):
    @classmethod
    @abstractmethod
    def parse(cls, features: Sequence[Self], chunk: Chunk) -> Iterable[Floats]:
        """Each feature's numbers. They are parsed together, as several may share a column."""

    @classmethod
    @abstractmethod
    def parse_records(cls, features: Sequence[Self], records: Sequence[Record]) -> list[float]:
        """The same numbers, feature after feature."""


@dataclass
class ArrayFeature(Feature, ABC):
    width: int

    dtype: ClassVar[str] = "float32"

    @abstractmethod
    def parse(self, chunk: Chunk) -> NDArray[Any]:
        """The [B, width] values that the cache keeps."""

    def parse_records(self, records: Sequence[Record]) -> NDArray[Any]:
        """Records go through the code for columns, unless a kind has a quicker way."""
        columns = {name: column_of([record[name] for record in records]) for name in self.inputs()}
        return self.parse(Chunk(columns, np.arange(len(records))))
