"""The one way from raw values to a model's inputs, for training, scoring, serving and exports."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.checkpoint.files import read_tensors, write_tensors
from serrate.data.arrays import Arrays, Bags
from serrate.data.events.context import Context
from serrate.data.events.tables import COLUMNS
from serrate.data.features.feature import (
    BagFeature,
    Encoding,
    IdFeature,
    ScalarFeature,
    SparseFeature,
    Tensors,
)
from serrate.data.features.history import History
from serrate.data.features.vector import Vector
from serrate.data.features.vocabulary import RESERVED, Index
from serrate.data.parsing import Keyed, Parsed, Parser
from serrate.data.schema import Schema
from serrate.data.values.chunks import Chunk, locate
from serrate.data.values.columns import Singles
from serrate.data.values.doubts import doubt
from serrate.data.values.frames import as_arrow, is_frame
from serrate.data.values.keys import Longs, Texts
from serrate.errors import SerrateError
from serrate.storage import atomic, read_record, write_record

if TYPE_CHECKING:
    from serrate.sparse import Batch

VERSION = 2


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    features: tuple[str, ...]


class Encoder:
    """A fitted schema and its vocabularies. It never changes, so threads may share it.

    Sparse features come in the order categories, buckets, crosses, lists. In every table, row 0 is
    for unknown values and row 1 for missing ones. With a `context`, rows need only their ids for
    what side tables and histories give.
    """

    def __init__(
        self, schema: Schema, vocabularies: Mapping[str, Texts], context: Context | None = None
    ) -> None:
        self.schema, self.vocabularies, self.context = schema, dict(vocabularies), context
        self.labels, self.weight, self.group = schema.labels, schema.weight, schema.group
        self.inputs = context.inputs(schema.inputs()) if context else schema.inputs()
        self.dense_names = [name for feature in schema.features for name in feature.dense()]
        self.vector_width = sum(len(vector.dense()) for vector in schema.of(Vector))
        self.version = VERSION if context else schema.version
        self.sparse = _sparse_features(schema)
        self.keys = [feature.name for feature in self.sparse]
        self.weighted = any(feature.weighted for feature in self.sparse)
        self.tables = _tables(schema, vocabularies, self.sparse)
        self.parser = Parser(schema, self.vocabularies)

        ids, bags = schema.of(IdFeature), schema.of(BagFeature)
        position = {vocabulary.table: at for at, vocabulary in enumerate(schema.vocabularies)}
        self._searched = np.array([position[f.table] for f in (*ids, *bags)], np.int64)
        self._looked_up, self._bags = len(ids), [feature.name for feature in bags]
        self._lists = [feature.name for feature in self.sparse if feature.kind == "list"]
        self._histories = schema.of(History)
        singles = self.keys[: len(self.keys) - len(self._lists)]
        self._places = {key: at for at, key in enumerate(singles)}
        numbers = {feature.name: at for at, feature in enumerate(schema.of(ScalarFeature))}
        sections = (list(run) for _, run in groupby(schema.features, attrgetter("section")))
        self._steps = [step for s in sections for step in s[0].steps(s, self._places, numbers)]

    def encode(self, rows: Any) -> "Batch":
        """Encode a list of dicts, an Arrow table or a data frame. Labels are not needed."""
        return self.encode_arrays(rows).to_batch(self.keys)

    def encode_arrays(self, rows: Any) -> Arrays:
        """As `encode`, without torch."""
        if isinstance(rows, list | tuple):
            return self.encode_joined(self.context.fill(rows) if self.context else rows)
        if not is_frame(rows):
            raise SerrateError(
                f"Rows come as a list of dicts, an Arrow table or a data frame, not as a"
                f" {type(rows).__name__}. Put one record in a list."
            )
        table = as_arrow(rows)
        for name in self.parser.absent_from(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
        names, context = table.column_names, self.context
        added = context.lacking(names, "the table") if context else []
        found = locate((name for name in self.inputs if name not in added), names, "the table")
        found |= locate(set(self.schema.inputs()) - {*added, *found}, names, "the table")
        columns = {name: table.column(at).combine_chunks() for name, at in found.items()}
        chunk = Chunk(columns, np.arange(len(table)))
        if context:
            chunk.attempt(partial(context.join, names=added, unmatched=Counter()), False)
        _, parsed = chunk.attempt(partial(self.parser.parse, labelled=False), False)
        for text in chunk.skipped.doubts:
            doubt(text)
        return self.encode_parsed(parsed)

    def encode_joined(self, records: Sequence[Any]) -> Arrays:
        """Records that hold all that the context gives already."""
        return self._look_up(self.parser.parse_records(records))

    def encode_parsed(self, parsed: Parsed) -> Arrays:
        return self._look_up(parsed.keyed())

    def assemble(
        self, ids: Longs | list[Longs], bags: dict[str, Bags], numbers: Singles, arrays: Tensors
    ) -> Arrays:
        """The model's inputs, from parsed rows whose texts are ids: [C, B], and in bags."""
        arrays = self.context.expand(arrays) if self.context else arrays
        for history in self._histories:
            assert self.context and self.context.histories is not None
            cut = arrays[history.name], history.length, history.positive, self._item_rows
            bags[history.name] = self.context.histories.bags(*cut)
        done = self._run_steps(ids, bags, numbers, arrays)
        lists = [bags[name] for name in self._lists]
        return Arrays.join(done.dense[0], done.ids, lists).with_fields(done.fields)

    def complete(self, categories: Longs | list[Longs], numbers: Singles) -> tuple[Singles, Longs]:
        """From the categories' rows [C, B] and the numbers [N, B]: the dense values, and the ids of
        all the features but the lists."""
        done = self._run_steps(categories, {}, numbers, {})
        return done.dense[0], done.ids

    def move_to(self, memory: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        """Keep the vocabularies and their index in the equal arrays that `memory` gives."""
        for table, texts in self.vocabularies.items():
            self.vocabularies[table] = Texts.checked(memory(texts.data), memory(texts.offsets))
        self._index.move_to(memory)

    def state(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """The stored form. Each vocabulary is in row order, and only ever grows at its end."""
        record, arrays = self.schema.state()
        for table, texts in self.vocabularies.items():
            arrays |= {f"{table}.text": texts.data, f"{table}.offsets": texts.offsets}
        if self.context:
            record["context"], own = self.context.state()
            arrays |= own
        return {"keys": self.keys, "dense": self.dense_names, **record}, arrays

    @classmethod
    def from_state(
        cls,
        record: Mapping[str, Any],
        arrays: Mapping[str, NDArray[Any]],
        name: str = "The stored encoder",
    ) -> "Encoder":
        try:
            schema = Schema.from_json(record, arrays)
            tables = [vocabulary.table for vocabulary in schema.vocabularies if not vocabulary.hash]
            texts = {t: Texts.checked(arrays[f"{t}.text"], arrays[f"{t}.offsets"]) for t in tables}
            context = record.get("context") and Context.from_state(record["context"], dict(arrays))
            return cls(schema, texts, context)
        except (KeyError, TypeError, ValueError) as error:
            raise SerrateError(f"{name} is damaged ({error!r}). Restore it from a copy.") from None

    def save(self, folder: Path) -> None:
        record, arrays = self.state()
        with atomic(folder / "encoder.safetensors") as draft:
            write_tensors(draft, arrays)
        write_record(folder / "encoder.json", "encoder", self.version, record)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        record = read_record(folder / "encoder.json", "encoder", VERSION)
        path = folder / "encoder.safetensors"
        arrays = read_tensors(path, "numpy", mapped=(COLUMNS,))
        return cls.from_state(record, arrays, f"{path}, or the encoder.json beside it,")

    @cached_property
    def _index(self) -> Index:
        """Built on first use: training reads the cache, and never needs it."""
        return Index([v.hash or self.vocabularies[v.table] for v in self.schema.vocabularies])

    @cached_property
    def _item_rows(self) -> Longs:
        """The table row of each item of the histories."""
        assert self.context and self.context.histories is not None
        keys = self.context.histories.items.keys()
        table = next(v for v in self.schema.vocabularies if v.table == self._histories[0].table)
        index = Index([table.hash or self.vocabularies[table.table]])
        return index.find(keys, np.zeros(1, np.int64), np.array([len(keys)]))

    def _look_up(self, keyed: Keyed) -> Arrays:
        keys, lists, numbers, arrays = keyed
        shape = self._looked_up, numbers.shape[1]
        counts = [shape[1]] * shape[0] + [sum(lengths.tolist()) for lengths, _ in lists]
        rows = self._index.find(keys, self._searched, np.array(counts, np.int64))
        start, bags = shape[0] * shape[1], {}
        ids = rows[:start].reshape(shape)
        for at, (lengths, weights) in enumerate(lists):
            end = start + counts[shape[0] + at]
            bags[self._bags[at]], start = Bags(rows[start:end], lengths, weights), end
        return self.assemble(ids, bags, numbers, arrays)

    def _run_steps(
        self, found: Longs | list[Longs], bags: dict[str, Bags], numbers: Singles, arrays: Tensors
    ) -> Encoding:
        """Let each kind finish its features. The dense values end as one array."""
        ids = np.empty((len(self._places), numbers.shape[1]), np.int64)
        if len(found):
            ids[: len(found)] = found
        encoding = Encoding(ids, self._places, bags, numbers, arrays, [], {})
        for step in self._steps:
            step(encoding)
        if len(encoding.dense) != 1:
            encoding.dense = [np.hstack([np.empty((ids.shape[1], 0), np.float32), *encoding.dense])]
        return encoding


def _sparse_features(schema: Schema) -> list[SparseFeature]:
    """Those that are looked up, then the others with one id a row, then the lists."""
    found: dict[str, SparseFeature] = {}
    for feature in sorted(schema.features, key=lambda f: not isinstance(f, IdFeature)):
        if sparse := feature.sparse(found):
            found[sparse.name] = sparse
    return sorted(found.values(), key=lambda sparse: sparse.kind == "list")


def _tables(
    schema: Schema, vocabularies: Mapping[str, Texts], sparse: Sequence[SparseFeature]
) -> list[Table]:
    rows = {t: RESERVED + size for f in schema.features for t, size in f.tables().items()}
    for v in schema.vocabularies:
        rows[v.table] = v.dynamic or RESERVED + (v.hash or len(vocabularies[v.table].offsets) - 1)
    readers: dict[str, list[str]] = {}
    for feature in sparse:
        readers.setdefault(feature.table, []).append(feature.name)
    return [Table(table, rows[table], tuple(names)) for table, names in readers.items()]
