"""The one way from raw values to a model's inputs, for training, scoring, serving and exports."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from serrate.checkpoint.files import read_tensors, write_tensors
from serrate.data.arrays import Arrays, Bags
from serrate.data.features.scaling import Scaler, Singles
from serrate.data.features.vocabulary import RESERVED, Index
from serrate.data.parsing import Parsed, parse
from serrate.data.records import Record, RecordParser
from serrate.data.schema import Schema
from serrate.data.values.chunks import Chunk, locate
from serrate.data.values.frames import as_arrow, is_frame
from serrate.data.values.keys import Keys, Longs, Texts, mixed
from serrate.errors import SerrateError
from serrate.storage import atomic, read_record, write_record

if TYPE_CHECKING:
    from serrate.sparse import Batch

VERSION = 1


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    features: tuple[str, ...]


@dataclass(frozen=True)
class SparseFeature:
    name: str
    table: str
    kind: Literal["category", "bucket", "cross", "list"]
    columns: tuple[str, ...]
    ordered: bool = False
    weighted: bool = False
    mean_length: float = 1.0


class Encoder:
    """A fitted schema and its vocabularies. It never changes, so threads may share it.

    Sparse features come in the order categories, buckets, crosses, lists. In every table, row 0 is
    for unknown values and row 1 for missing ones.
    """

    def __init__(self, schema: Schema, vocabularies: Mapping[str, Texts]) -> None:
        self.schema, self.vocabularies = schema, dict(vocabularies)
        self.labels, self.weight, self.group = schema.labels, schema.weight, schema.group
        self.inputs = schema.inputs()
        self.dense_names = [number.name for number in schema.numbers if number.scaling]
        self.sparse = _describe_features(schema)
        self.keys = [feature.name for feature in self.sparse]
        self.weighted = any(feature.weighted for feature in self.sparse)

        sizes = {
            v.table: v.hash or len(vocabularies[v.table].offsets) - 1 for v in schema.vocabularies
        }
        position = {table: at for at, table in enumerate(sizes)}
        sizes |= {number.table: len(number.edges) + 1 for number in schema.numbers if number.table}
        sizes |= {cross.table: cross.hash for cross in schema.crosses}
        readers: dict[str, list[str]] = {}
        for feature in self.sparse:
            readers.setdefault(feature.table, []).append(feature.name)
        rows = {table: RESERVED + size for table, size in sizes.items()}
        rows |= {v.table: v.dynamic for v in schema.vocabularies if v.dynamic}
        self.tables = [Table(t, rows[t], tuple(names)) for t, names in readers.items()]

        searched = [c.table for c in schema.categories] + [f.table for f in schema.lists]
        self._searched = np.array([position[table] for table in searched], np.int64)
        self._crossed = [list(map(self.keys.index, cross.features)) for cross in schema.crosses]
        self._scaler, self._records = Scaler(schema.numbers), RecordParser(schema)

    def encode(self, rows: Any) -> "Batch":
        """Encode a list of dicts, an Arrow table or a data frame. Labels are not needed."""
        return self.encode_arrays(rows).to_batch(self.keys)

    def encode_arrays(self, rows: Any) -> Arrays:
        """As `encode`, without torch."""
        if isinstance(rows, list | tuple):
            return self._encode_records(rows)
        if not is_frame(rows):
            raise SerrateError(
                f"Rows come as a list of dicts, an Arrow table or a data frame, not as a"
                f" {type(rows).__name__}. Put one record in a list."
            )
        table = as_arrow(rows)
        found = locate(self.inputs, table.column_names, "the table")
        columns = {name: table.column(at).combine_chunks() for name, at in found.items()}
        chunk = Chunk(columns, np.arange(len(table)))
        _, parsed = chunk.attempt(partial(parse, schema=self.schema, labelled=False), False)
        return self.encode_parsed(parsed)

    def encode_parsed(self, parsed: Parsed) -> Arrays:
        columns = [*parsed.categories, *(items.values for items in parsed.lists)]
        keys = np.concatenate([np.empty(0, np.uint64), *(column.keys for column in columns)])
        return self._finish(keys, [items[1:] for items in parsed.lists], parsed.numbers)

    def complete(self, categories: Longs | list[Longs], numbers: Singles) -> tuple[Singles, Longs]:
        """From the categories' rows [C, B] and the numbers [N, B]: the dense values, and the ids of
        all the features but the lists."""
        ids = np.empty((len(self.keys) - len(self.schema.lists), numbers.shape[1]), np.int64)
        if len(categories):
            ids[: len(categories)] = categories
        dense = self._scaler.apply(numbers, ids[len(categories) :])
        for at, sources in enumerate(self._crossed, -len(self._crossed)):
            key = np.zeros(ids.shape[1], np.uint64)
            for source in sources:
                key = mixed(key + ids[source].astype(np.uint64) + 1)
            ids[at] = RESERVED + key % self.schema.crosses[at].hash
        return dense, ids

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """The stored form. Each vocabulary is in row order, and only ever grows at its end."""
        arrays: dict[str, NDArray[Any]] = {}
        for table, texts in self.vocabularies.items():
            arrays |= {f"{table}.text": texts.data, f"{table}.offsets": texts.offsets}
        return {"keys": self.keys, "dense": self.dense_names, **asdict(self.schema)}, arrays

    @classmethod
    def from_state(cls, record: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> "Encoder":
        try:
            schema = Schema.from_json(record)
            tables = [vocabulary.table for vocabulary in schema.vocabularies if not vocabulary.hash]
            texts = {t: Texts.checked(arrays[f"{t}.text"], arrays[f"{t}.offsets"]) for t in tables}
            return cls(schema, texts)
        except (KeyError, TypeError, ValueError) as error:
            raise SerrateError(
                f"The stored encoder is damaged ({error!r}). Restore it from a copy."
            ) from None

    def save(self, folder: Path) -> None:
        record, arrays = self.state()
        with atomic(folder / "encoder.safetensors") as draft:
            write_tensors(draft, arrays)
        write_record(folder / "encoder.json", "encoder", VERSION, record)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        record = read_record(folder / "encoder.json", "encoder", VERSION)
        return cls.from_state(record, read_tensors(folder / "encoder.safetensors", "numpy"))

    @cached_property
    def _index(self) -> Index:
        """Built on first use: training reads the cache, and never needs it."""
        return Index([v.hash or self.vocabularies[v.table] for v in self.schema.vocabularies])

    def _encode_records(self, records: Sequence[Record]) -> Arrays:
        texts, lists, numbers = self._records.parse(records)
        return self._finish(texts.cells().keys(), lists, numbers)

    def _finish(
        self, keys: Keys, lists: Sequence[tuple[Longs, Singles | None]], numbers: Singles
    ) -> Arrays:
        shape = len(self.schema.categories), numbers.shape[1]
        counts = [shape[1]] * shape[0] + [int(lengths.sum()) for lengths, _ in lists]
        rows = self._index.find(keys, self._searched, np.array(counts, np.int64))
        start, bags = shape[0] * shape[1], []
        dense, ids = self.complete(rows[:start].reshape(shape), numbers)
        for (lengths, weights), count in zip(lists, counts[shape[0] :], strict=True):
            bags.append(Bags(rows[start : start + count], lengths, weights))
            start += count
        return Arrays.join(dense, ids, bags)


def _describe_features(schema: Schema) -> list[SparseFeature]:
    found = [SparseFeature(c.name, c.table, "category", (c.name,)) for c in schema.categories]
    found += [
        SparseFeature(n.name, n.table, "bucket", (n.column,)) for n in schema.numbers if n.table
    ]
    columns = {feature.name: feature.columns[0] for feature in found}
    for cross in schema.crosses:
        sources = tuple(dict.fromkeys(columns[name] for name in cross.features))
        found.append(SparseFeature(cross.name, cross.table, "cross", sources))
    for f in schema.lists:
        sources = (f.name, f.weights) if f.weights else (f.name,)
        found.append(
            SparseFeature(f.name, f.table, "list", sources, f.ordered, f.weighted, f.mean_length)
        )
    return found
