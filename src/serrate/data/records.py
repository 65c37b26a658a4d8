"""Dicts, as a server receives them, in the form that `parsing` gives to columns.

Building Arrow arrays would cost more than scoring one record, so this is plain Python over the
same `cells` functions, ending in the same kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from serrate.data.features.scaling import LARGEST, Singles, part_of
from serrate.data.parsing import BAD_WEIGHT, UNEVEN_WEIGHTS
from serrate.data.schema import List, Schema
from serrate.data.values.cells import (
    BLANKS,
    BadCell,
    items_of,
    moment_of,
    number_of,
    respell,
    show,
    text_of,
)
from serrate.data.values.chunks import RecordError, find_column
from serrate.data.values.keys import Longs, Texts
from serrate.errors import SerrateError

Record = Mapping[str, Any]
Bag = tuple[list[str], list[float]]

_ABSENT = "the field is absent. Give it a value, or null if there is none"


class RecordParser:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._inputs = list(schema.inputs())
        self._categories = [category.name for category in schema.categories]
        self._numbers = [(n.column, n.part, n.format) for n in schema.numbers]

    def parse(
        self, records: Sequence[Record]
    ) -> tuple[Texts, list[tuple[Longs, Singles | None]], Singles]:
        """All the texts, feature after feature with the lists last; each list's lengths and
        weights; and the numbers, as [N, B]."""
        try:
            return self._parse(records)
        except (LookupError, TypeError, ValueError, OverflowError):
            # The quick way keeps no note of where it is, so go over the records again.
            return self._parse([self._check(at, record) for at, record in enumerate(records)])

    def _parse(
        self, records: Sequence[Record]
    ) -> tuple[Texts, list[tuple[Longs, Singles | None]], Singles]:
        texts = [
            value
            if type(value := r[name]) is str
            else str(value)
            if type(value) is int
            else text_of(value)
            for name in self._categories
            for r in records
        ]
        lists = []
        for feature in self._schema.lists:
            bags = [_bag_of(record, feature) for record in records]
            texts += [item for items, _ in bags for item in items]
            weights = [weight for _, weights in bags for weight in weights]
            lengths = np.array([len(items) for items, _ in bags], np.int64)
            lists.append((lengths, np.array(weights, np.float32) if feature.weighted else None))
        numbers = [
            part_of(moment_of(r[name], form), part)
            if part
            else value
            if type(value := r[name]) in (int, float) and -LARGEST < value < LARGEST
            else _bounded(value)
            for name, part, form in self._numbers
            for r in records
        ]
        matrix = np.array(numbers, np.float32).reshape(len(self._numbers), len(records))
        if self._schema.respelled and ("+" in (joined := "".join(texts)) or not joined.isascii()):
            texts = list(map(respell, texts))
        return Texts.of(list(map(str.encode, texts))), lists, matrix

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
        checks: list[tuple[str, Callable[[Any], object]]] = [
            *((name, lambda value: text_of(value).encode()) for name in self._categories),
            *(
                (n, partial(moment_of, date_format=f) if p else number_of)
                for n, p, f in self._numbers
            ),
            *((f.name, partial(_check_bag, renamed, f)) for f in self._schema.lists),
        ]
        for name, check in checks:
            try:
                check(renamed[name])
            except UnicodeError:
                raise RecordError(row, name, "the text is not valid Unicode. Mend it") from None
            except ValueError as error:
                raise RecordError(row, name, str(error)) from None
        return renamed


def _bounded(value: Any) -> float:
    if value is None:
        return np.nan
    number = number_of(value)
    return LARGEST if number > LARGEST else -LARGEST if number < -LARGEST else number


def _check_bag(record: Record, feature: List, _: object) -> None:
    "".join(_bag_of(record, feature)[0]).encode()


def _bag_of(record: Record, feature: List) -> Bag:
    items, given = items_of(record[feature.name], feature.separator), []
    if feature.weights:
        given = items_of(record[feature.weights], feature.separator)
        if len(given) != len(items):
            raise BadCell(UNEVEN_WEIGHTS)
    elif feature.weight_separator:
        pairs = [[*item.rsplit(feature.weight_separator, 1), "1"] for item in items]
        items, given = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    weights = list(map(number_of, given))
    if not all(abs(weight) <= LARGEST for weight in weights):
        raise BadCell(BAD_WEIGHT)
    kept = [at for at, item in enumerate(items) if item.strip(BLANKS)][-(feature.max_length or 0) :]
    return [items[at] for at in kept], [weights[at] for at in kept] if weights else []
