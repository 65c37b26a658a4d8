"""The one pass over the raw data: it gives each value a code, counts it, and writes the rows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags
from serrate.data.cache.dataset import DatasetWriter
from serrate.data.cache.holdout import Holdout
from serrate.data.features.feature import BagFeature, IdFeature, ScalarFeature
from serrate.data.features.plan import Plan
from serrate.data.features.vocabulary import Ints, Tally, hashed_rows
from serrate.data.parsing import Parsed, Parser
from serrate.data.schema import Schema
from serrate.data.settings import Reading
from serrate.data.sources import Source, parse_all
from serrate.data.values.chunks import Chunk, Skipped
from serrate.data.values.columns import Singles, Values
from serrate.data.values.keys import Texts

Mask = NDArray[np.bool_]

_UNIQUE_ROWS = 500_000  # A column with no repeat in this many is a row id: counting it stops.


class Stage:
    """Everything that is counted here is counted on the training rows alone."""

    def __init__(
        self, schema: Schema, plan: Plan, known: dict[str, Texts], writer: DatasetWriter
    ) -> None:
        self.schema, self.writer, self._parser = schema, writer, Parser(schema)
        self._ids, self._bags = schema.of(IdFeature), schema.of(BagFeature)
        numbers = len(schema.of(ScalarFeature))
        self._hashes = {v.table: v.hash for v in schema.vocabularies if v.hash and not v.coded}
        self._required = plan.required
        # A list of earlier clicks would earn rows for the clicked items alone, and leak the label.
        self._owned = {feature.table for feature in self._ids if schema.rules >= 2}
        self.tallies = {v.table: Tally(known.get(v.table)) for v in schema.vocabularies if v.coded}
        self.row_ids: set[str] = set()
        self.rows, self.skipped = 0, Skipped()
        self.items = np.zeros(len(self._bags), np.int64)
        self.label_sums = np.zeros((2, len(schema.labels)))  # of values, and of their squares
        self.lowest, self.highest = np.full((2, numbers), np.nan)
        self.has_gaps = np.zeros(numbers, np.bool_)

    def read(self, sources: Sequence[Source], reading: Reading, holdout: Holdout | None) -> int:
        """Stage the sources' rows, and count them. With no `holdout`, they all validate."""

        def work(chunk: Chunk) -> tuple[Parsed, Mask | None]:
            parsed = self._parser.parse(chunk, labelled=True)
            return parsed, holdout.late(chunk) if holdout else np.ones(len(chunk), np.bool_)

        names = [*self.schema.targets(), *self.schema.inputs()]
        also = [holdout.order.column] if holdout and holdout.order else []
        seen = 0
        with ThreadPoolExecutor(1) as scribe:  # It writes one chunk while the next is counted.
            writing = scribe.submit(lambda: None)
            for chunk, (parsed, held) in parse_all(sources, names, work, reading, also):
                if held is None:
                    assert holdout
                    held = holdout.drawn(seen, len(chunk))
                write = self._count(parsed, held)
                writing.result()
                writing = scribe.submit(write)
                self.skipped += chunk.skipped
                seen += len(chunk)
            writing.result()
        self.writer.finish()
        return seen

    def _count(self, parsed: Parsed, held: Mask) -> Callable[[], None]:
        """Count a chunk's values, and give the job that writes its rows."""
        training = ~held
        assert parsed.targets is not None
        codes = np.zeros((len(self._ids), len(held)), np.int32)
        for row, feature, values in zip(codes, self._ids, parsed.ids, strict=True):
            if feature.name not in self.row_ids:
                row[:] = self._code(feature.table, values, training)
        lists = []
        for at, (bag, items) in enumerate(zip(self._bags, parsed.bags, strict=True)):
            counted = np.repeat(training, items.lengths)
            earning = counted & (bag.table not in self._owned)
            lists.append(Bags(self._code(bag.table, items.values, earning), *items[1:]))
            self.items[at] += counted.sum()

        self._watch_numbers(parsed.numbers, training)
        labels = parsed.targets.labels[training].astype(np.float64)
        self.label_sums += labels.sum(0), np.square(labels).sum(0)
        self.rows += len(labels)
        if self.rows - len(labels) < _UNIQUE_ROWS <= self.rows:
            self.row_ids = {c.name for c in self._ids if self._is_row_id(c)}
        return partial(self.writer.write, held, codes, lists, parsed)

    def _code(self, table: str, values: Values, counted: Mask) -> Ints:
        if table in self._hashes:
            return hashed_rows(values.keys, self._hashes[table]).astype(np.int32)
        return self.tallies[table].add(*values, counted)

    def _watch_numbers(self, numbers: Singles, training: Mask) -> None:
        """Follow each number's range until it is seen not to be constant."""
        self.has_gaps |= (np.isnan(numbers) & training).any(axis=1)
        for at in np.flatnonzero(~(self.lowest < self.highest)):
            self.lowest[at] = np.fmin.reduce(numbers[at, training], initial=self.lowest[at])
            self.highest[at] = np.fmax.reduce(numbers[at, training], initial=self.highest[at])

    def _is_row_id(self, feature: IdFeature) -> bool:
        if feature.name in self._required:
            return False
        tally = self.tallies[feature.table]
        return tally.size >= self.rows and tally.totals() == (self.rows, self.rows)
