"""The one pass over the raw data: it gives each value a code, counts it, and writes the rows."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags
from serrate.data.cache.dataset import DatasetWriter
from serrate.data.features.scaling import Singles
from serrate.data.features.vocabulary import Ints, Tally, hashed_rows
from serrate.data.parsing import Parsed, Values, parse, read_numbers
from serrate.data.planning import Plan
from serrate.data.schema import Category, Number
from serrate.data.settings import Reading
from serrate.data.sources import Source, parse_all
from serrate.data.sources.sampling import held_out
from serrate.data.values.chunks import Chunk, Skipped
from serrate.data.values.columns import Floats, refuse
from serrate.data.values.keys import Texts
from serrate.errors import SerrateError

Mask = NDArray[np.bool_]

_SAMPLED_TIMES = 1_000_000
_UNIQUE_ROWS = 500_000  # A column with no repeat in this many is a row id: counting it stops.


@dataclass(frozen=True)
class Holdout:
    """Which rows validate: a random share, or those from a moment on."""

    share: float
    seed: int = 0
    order: Number | None = None
    start: float = 0.0

    @classmethod
    def latest(
        cls, sources: Sequence[Source], order: Number, share: float, reading: Reading
    ) -> "Holdout":
        """About the last `share` of the rows. Rows with the same time stay on the same side."""
        times, seen, step = np.empty(0), 0, 1
        for _, more in parse_all(sources, [order.column], lambda c: _times(c, order), reading):
            times, seen = np.append(times, more[-seen % step :: step]), seen + len(more)
            while len(times) > _SAMPLED_TIMES:
                times, step = times[::2], 2 * step
        times = np.sort(times)
        if not len(times) or times[0] == times[-1]:
            raise SerrateError(f"Column {order.column!r} is constant. Give another --split-by.")
        later = np.searchsorted(times, times[0], "right")
        held = max(round(share * len(times)), 1)
        return cls(share, 0, order, times[max(len(times) - held, later)])


class Stage:
    """Everything that is counted here is counted on the training rows alone."""

    def __init__(self, plan: Plan, known: dict[str, Texts], writer: DatasetWriter) -> None:
        self._schema = schema = plan.schema
        self.writer = writer
        self._hashes = {v.table: v.hash for v in schema.vocabularies if v.hash and not v.coded}
        self._required = plan.required
        self.tallies = {v.table: Tally(known.get(v.table)) for v in schema.vocabularies if v.coded}
        self.row_ids: set[str] = set()
        self.rows, self.skipped = 0, Skipped()
        self.items = np.zeros(len(schema.lists), np.int64)
        self.label_sums = np.zeros((2, len(schema.labels)))  # of values, and of their squares
        self.lowest, self.highest = np.full((2, len(schema.numbers)), np.nan)
        self.has_gaps = np.zeros(len(schema.numbers), np.bool_)

    def read(self, sources: Sequence[Source], reading: Reading, holdout: Holdout | None) -> int:
        """Stage the sources' rows, and count them. With no `holdout`, they all validate."""
        order = holdout.order if holdout else None

        def work(chunk: Chunk) -> tuple[Parsed, Floats | None]:
            parsed = parse(chunk, self._schema, labelled=True)
            return parsed, _times(chunk, order) if order else None

        names = [*self._schema.targets(), *self._schema.inputs()]
        also = [order.column] if order else []
        seen = 0
        with ThreadPoolExecutor(1) as scribe:  # It writes one chunk while the next is counted.
            writing = scribe.submit(lambda: None)
            for chunk, (parsed, times) in parse_all(sources, names, work, reading, also):
                if holdout is None:
                    held = np.ones(len(chunk), np.bool_)
                elif times is None:
                    held = held_out(seen, len(chunk), holdout.share, holdout.seed)
                else:
                    held = times >= holdout.start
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
        schema, training = self._schema, ~held
        assert parsed.targets is not None
        codes = np.zeros((len(schema.categories), len(held)), np.int32)
        for row, category, values in zip(codes, schema.categories, parsed.categories, strict=True):
            if category.name not in self.row_ids:
                row[:] = self._code(category.table, values, training)
        lists = []
        for at, (feature, items) in enumerate(zip(schema.lists, parsed.lists, strict=True)):
            counted = np.repeat(training, items.lengths)
            lists.append(Bags(self._code(feature.table, items.values, counted), *items[1:]))
            self.items[at] += counted.sum()

        self._watch_numbers(parsed.numbers, training)
        labels = parsed.targets.labels[training].astype(np.float64)
        self.label_sums += labels.sum(0), np.square(labels).sum(0)
        self.rows += len(labels)
        if self.rows - len(labels) < _UNIQUE_ROWS <= self.rows:
            self.row_ids = {c.name for c in schema.categories if self._is_row_id(c)}
        return partial(self.writer.write, held, codes, parsed.numbers, lists, parsed.targets)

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

    def _is_row_id(self, category: Category) -> bool:
        if category.name in self._required:
            return False
        tally = self.tallies[category.table]
        return tally.size >= self.rows and tally.totals() == (self.rows, self.rows)


def _times(chunk: Chunk, order: Number) -> Floats:
    times = read_numbers(chunk, order)
    reason = "the row has no time to be split by. Fill it in"
    chunk.read(order.column, lambda _: refuse(np.isnan(times), reason))
    return times
