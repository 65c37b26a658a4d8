"""Columns, or a server's records, as their features parse them, with every bad cell found."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serrate.data.features.category import respell_truth, respell_truths
from serrate.data.features.feature import (
    ArrayFeature,
    BagFeature,
    IdFeature,
    Items,
    Record,
    ScalarFeature,
)
from serrate.data.schema import Schema
from serrate.data.targets import Targets, read_targets
from serrate.data.values.cells import DASHES, respell, show
from serrate.data.values.chunks import Chunk, RecordError, find_column, fold
from serrate.data.values.columns import Column, Singles, Values, is_text, plain, refuse
from serrate.data.values.doubts import doubt
from serrate.data.values.keys import Keys, Longs, Texts
from serrate.errors import SerrateError

_ABSENT = "the field is absent. Give it a value, or null if there is none"
_MARKS = ",;| "
_NOT_UNICODE = "the text is not valid Unicode. Mend it"


class Keyed(NamedTuple):
    """Rows whose texts are reduced to keys. From here on, columns and records are alike."""

    keys: Keys  # Feature after feature, with the bags last.
    bags: list[tuple[Longs, Singles | None]]  # Lengths and weights.
    numbers: Singles  # [N, B]
    arrays: dict[str, NDArray[Any]]


@dataclass
class Parsed:
    ids: list[Values]
    bags: list[Items]
    numbers: Singles
    arrays: dict[str, NDArray[Any]]
    targets: Targets | None

    def keyed(self) -> Keyed:
        columns = [*self.ids, *(items.values for items in self.bags)]
        keys = np.concatenate([np.empty(0, np.uint64), *(column.keys for column in columns)])
        return Keyed(keys, [items[1:] for items in self.bags], self.numbers, self.arrays)


class Parser:
    def __init__(self, schema: Schema, vocabularies: Mapping[str, Texts] | None = None) -> None:
        self._vocabularies, self._unseen_marks = vocabularies or {}, dict[str, list[str]]()
        self._schema, self._inputs = schema, list(schema.inputs())
        self._ids, self._scalars = schema.of(IdFeature), schema.of(ScalarFeature)
        self._bags, self._arrays = schema.of(BagFeature), schema.of(ArrayFeature)
        spelt = ((at, schema.truths.get(feature.name)) for at, feature in enumerate(self._ids))
        self._truths = [(at, truth) for at, truth in spelt if truth]
        # A call for each run of one kind, since one for each feature would slow a single record.
        self._id_runs = [list(run) for _, run in groupby(self._ids, type)]
        self._scalar_runs = [list(run) for _, run in groupby(self._scalars, type)]

    def parse(self, chunk: Chunk, labelled: bool) -> Parsed:
        schema, respelled, targets = self._schema, self._schema.respelled, None
        if labelled:
            labels, gaps = schema.labels, len(schema.labels) > 1 and schema.rules >= 2
            targets = read_targets(chunk, labels, schema.weight, schema.group, respelled, gaps)
        numbers = np.empty((len(self._scalars), len(chunk)), np.float32)
        columns = (column for run in self._scalar_runs for column in run[0].parse(run, chunk))
        for row, column in zip(numbers, columns, strict=True):
            row[:] = column
        if labelled and schema.rules < 2:  # Such a run resumes without the rows that it skipped.
            for scalar in compress(self._scalars, map(np.any, np.isnan(numbers))):
                chunk.read(scalar.main_column(), _refuse_dashes)
        ids = [feature.parse(chunk, respelled) for feature in self._ids]
        for at, truth in self._truths:
            ids[at] = respell_truths(ids[at], truth)
        bags = [feature.parse(chunk, respelled) for feature in self._bags]
        for feature, items in zip(self._bags, bags, strict=True) if self._vocabularies else ():
            self._doubt_marks(feature, partial(_holds, items.values.cells.to_arrow()))
        arrays = {feature.name: feature.parse(chunk) for feature in self._arrays}
        return Parsed(ids, bags, numbers, arrays, targets)

    def absent_from(self, fields: Collection[str]) -> list[str]:
        """The optional columns that are not among these, however they are spelled."""
        absent = [name for name in self._schema.optional if name not in fields]
        others = {fold(name) for name in fields if name not in self._inputs} if absent else ()
        return [name for name in absent if not others or fold(name) not in others]

    def count_absent(self, rows: Any, shared: Record | None) -> dict[str, int]:
        """How many rows of a list or an Arrow table lack each optional column."""
        if not self._schema.optional:
            return {}
        if not isinstance(rows, list | tuple):
            return dict.fromkeys(self.absent_from([*rows.column_names, *(shared or ())]), len(rows))
        return Counter(name for row in rows for name in self.absent_from([*row, *(shared or ())]))

    def parse_records(self, records: Sequence[Record]) -> Keyed:
        if self._schema.optional:
            records = [
                {**dict.fromkeys(self.absent_from(r)), **r} if isinstance(r, Mapping) else r
                for r in records
            ]
        try:
            return self._parse_records(records)
        except (LookupError, TypeError, ValueError, OverflowError):
            # The quick way keeps no note of where it is, so go over the records again.
            return self._parse_records([self._check(*each) for each in enumerate(records)])

    def _parse_records(self, records: Sequence[Record]) -> Keyed:
        texts: list[str] = []
        numbers: list[float] = []
        for ids in self._id_runs:
            texts += ids[0].parse_records(ids, records)
        for at, truth in self._truths:
            for place in range(at * len(records), (at + 1) * len(records)):
                texts[place] = respell_truth(texts[place], truth)
        for scalars in self._scalar_runs:
            numbers += scalars[0].parse_records(scalars, records)
        bags = []
        for feature in self._bags:
            rows = list(map(feature.parse_record, records))
            texts += (found := [item for items, _ in rows for item in items])
            self._doubt_marks(feature, "".join(map(str.strip, found)).__contains__)
            weights = [weight for _, weights in rows for weight in weights]
            lengths = np.array([len(items) for items, _ in rows], np.int64)
            bags.append((lengths, np.array(weights, np.float32) if feature.weighted else None))
        arrays = {feature.name: feature.parse_records(records) for feature in self._arrays}
        if self._schema.respelled and ("+" in (joined := "".join(texts)) or not joined.isascii()):
            texts = list(map(respell, texts))
        keys = Texts.of(list(map(str.encode, texts))).cells().keys()
        matrix = np.array(numbers, np.float32).reshape(len(self._scalars), len(records))
        return Keyed(keys, bags, matrix, arrays)

    def _doubt_marks(self, feature: BagFeature, holds: Callable[[str], bool]) -> None:
        """An item with a separator that no known item has is probably a whole list."""
        if feature.table not in self._unseen_marks:
            known = self._vocabularies.get(feature.table)
            marks = _MARKS if known else _MARKS.strip()  # Hashed items may well have spaces.
            unseen = [mark for mark in marks if not (known and ord(mark) in known.data)]
            self._unseen_marks[feature.table] = unseen
        for mark in filter(holds, self._unseen_marks[feature.table]):
            doubt(
                f"an item of {feature.name!r} holds {mark!r}, and was not split there. If it is"
                " several items, write the list as in training, or as [1, 2, 3]."
            )

    def _check(self, row: int, record: Any) -> Record:
        """Raise what is wrong with a record, or give it with its fields named as the columns."""
        if not isinstance(record, Mapping):
            raise SerrateError(f"row {row} is {show(record)}. Give each row as a dict of fields.")
        fields, renamed = list(record), {}
        for name in self._inputs:
            found = (
                [name]
                if name in record
                else [fields[at] for at in find_column(name, fields, self._inputs)]
            )
            if len(found) != 1:
                raise RecordError(row, name, _ABSENT)
            renamed[name] = record[found[0]]
        checks: list[tuple[Sequence[Any], Callable[[Any], object]]] = [
            (self._ids, lambda f: "".join(f.parse_records([f], [renamed])).encode()),
            (self._scalars, lambda f: f.parse_records([f], [renamed])),
            (self._bags, lambda f: "".join(f.parse_record(renamed)[0]).encode()),
            (self._arrays, lambda f: f.parse_records([renamed])),
        ]
        for features, check in checks:
            for feature in features:
                try:
                    check(feature)
                except ValueError as error:
                    reason = _NOT_UNICODE if isinstance(error, UnicodeError) else str(error)
                    raise RecordError(row, feature.main_column(), reason) from None
        return renamed


def _holds(items: pa.Array, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(pc.ascii_trim_whitespace(items), mark)).as_py())


def _refuse_dashes(column: Column) -> None:
    if is_text((cells := plain(column)).type):
        dashes = pc.is_in(pc.utf8_trim_whitespace(cells), pa.array(DASHES))
        refuse(np.asarray(dashes), "a dash is not a number by `rules = 1`. Leave the cell empty")
