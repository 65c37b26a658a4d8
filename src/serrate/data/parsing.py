"""A chunk's columns in the form that their roles need, with every bad cell found."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.features.scaling import LARGEST, Singles, part_of
from serrate.data.schema import List, Number, Schema
from serrate.data.targets import as_labels
from serrate.data.values.cells import BLANKS, respell, text_of
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import (
    BadCells,
    Column,
    Floats,
    as_cells,
    as_lists,
    as_moments,
    as_numbers,
    as_texts,
    for_each_value,
    refuse,
)
from serrate.data.values.keys import Cells, Keys, Longs

BAD_WEIGHT = "an item's weight is missing or infinite. Mend it"
UNEVEN_WEIGHTS = "the list and its weights differ in length. Give each item one weight"


class Values(NamedTuple):
    cells: Cells
    keys: Keys

    @classmethod
    def of(cls, column: Column, respelled: bool) -> "Values":
        cells = as_cells(column)
        keys, in_doubt = cells.keys_and_doubt()
        if not (respelled and in_doubt):
            return cls(cells, keys)
        texts = as_texts(column).cast(pa.large_binary())  # Parquet's may not be valid UTF-8.
        texts = for_each_value(texts, lambda text: respell(text_of(text)), pa.large_string())
        return cls.of(texts, respelled=False)


class Items(NamedTuple):
    """A list column: all its items end to end, and how many each row has."""

    values: Values
    lengths: Longs
    weights: Singles | None


class Targets(NamedTuple):
    labels: Singles  # [B, K]
    weights: Singles | None
    groups: Longs | None


@dataclass
class Parsed:
    categories: list[Values]
    lists: list[Items]
    numbers: Singles  # [N, B]
    targets: Targets | None


def parse(chunk: Chunk, schema: Schema, labelled: bool) -> Parsed:
    targets = _read_targets(chunk, schema) if labelled else None
    numbers, columns = np.empty((len(schema.numbers), len(chunk)), np.float32), {}
    for row, number in zip(numbers, schema.numbers, strict=True):
        if number.column not in columns:
            columns[number.column] = read_numbers(chunk, number)
        values = columns[number.column]
        row[:] = part_of(values, number.part) if number.part else values.clip(-LARGEST, LARGEST)
    as_values = partial(Values.of, respelled=schema.respelled)
    categories = [chunk.read(c.name, as_values) for c in schema.categories]
    lists = [_read_items(chunk, feature, schema.respelled) for feature in schema.lists]
    return Parsed(categories, lists, numbers, targets)


def read_numbers(chunk: Chunk, number: Number) -> Floats:
    """The column behind a number: seconds, if it is a timestamp."""
    if number.part:
        form = chunk.notation.date_format or number.format
        return chunk.read(number.column, partial(as_moments, date_format=form))
    return chunk.read(number.column, partial(as_numbers, notation=chunk.notation))


def _read_targets(chunk: Chunk, schema: Schema) -> Targets:
    def as_weights(column: pa.Array) -> Singles:
        weights = as_numbers(column, chunk.notation)
        valid = (weights >= 0) & (weights <= LARGEST)
        refuse(~valid, "a sample weight must be a finite number, 0 or more. Mend it")
        return weights.astype(np.float32)

    labels = np.empty((len(chunk), len(schema.labels)), np.float32)
    for at, label in enumerate(schema.labels):
        labels[:, at] = chunk.read(
            label.name, partial(as_labels, label=label, notation=chunk.notation)
        )
    weights = chunk.read(schema.weight, as_weights) if schema.weight else None
    as_values = partial(Values.of, respelled=schema.respelled)
    keys = chunk.read(schema.group, as_values).keys if schema.group else None
    return Targets(labels, weights, None if keys is None else (keys >> 1).astype(np.int64))


def _read_items(chunk: Chunk, feature: List, respelled: bool) -> Items:
    items, lengths = chunk.read(feature.name, partial(as_lists, separator=feature.separator))
    rows = np.repeat(np.arange(len(lengths)), lengths)

    def split(_: pa.Array) -> tuple[pa.Array, Floats | None]:
        try:
            texts = as_texts(items)
            if not feature.weight_separator:
                return texts, None
            pairs = pc.split_pattern(
                texts.fill_null(""), feature.weight_separator, max_splits=1, reverse=True
            )
            has_weight = pc.list_value_length(pairs).to_numpy() == 2
            lasts = pairs.flatten().take(pairs.offsets.to_numpy()[1:] - 1)
            return pc.list_element(pairs, 0), weigh(pc.if_else(has_weight, lasts, "1"))
        except BadCells as cells:
            raise BadCells(rows[cells.positions], str(cells)) from None

    def weights_beside(column: pa.Array) -> Floats:
        numbers, counts = as_lists(column, feature.separator)
        refuse(counts != lengths, UNEVEN_WEIGHTS)
        try:
            return weigh(numbers)
        except BadCells as cells:
            raise BadCells(rows[cells.positions], str(cells)) from None

    def weigh(column: pa.Array) -> Floats:
        weights = as_numbers(column, chunk.notation)
        refuse(~(np.abs(weights) <= LARGEST), BAD_WEIGHT)
        return weights

    texts, weights = chunk.read(feature.name, split)
    if feature.weights:
        weights = chunk.read(feature.weights, weights_beside)
    kept = np.asarray(pc.binary_length(pc.utf8_trim(texts, BLANKS)).fill_null(0)) > 0
    if feature.max_length:
        ends = np.cumsum(np.bincount(rows[kept], minlength=len(lengths)))
        kept &= ends[rows] - np.cumsum(kept) < feature.max_length
    return Items(
        Values.of(texts if kept.all() else texts.filter(pa.array(kept)), respelled),
        np.bincount(rows[kept], minlength=len(lengths)),
        None if weights is None else weights[kept].astype(np.float32),
    )
