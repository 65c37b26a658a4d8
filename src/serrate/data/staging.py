"""The one pass over the raw data: it counts values and spills every row as provisional codes.

Rows cannot be encoded until the last one is counted, and parsing twice would double the time. So
each value gets a code when first met, and `fitting` maps the codes to rows afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags
from serrate.data.chunks import Chunk, Skipped
from serrate.data.columns import Floats, refuse
from serrate.data.keys import Texts
from serrate.data.parsing import Parsed, Targets, parse, read_numbers
from serrate.data.roles import Plan
from serrate.data.sampling import Reservoir, held_out
from serrate.data.scaling import Singles
from serrate.data.schema import Number
from serrate.data.settings import Reading
from serrate.data.sources import Source, parse_all
from serrate.data.vocabulary import Ints, Tally, hashed_rows
from serrate.errors import SerrateError

Mask = NDArray[np.bool_]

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
        sample = Reservoir(1_000_000)
        for _, times in parse_all(sources, [order.column], lambda c: _times(c, order), reading):
            sample.add(times[None])
        times = np.sort(sample.sample()[0])
        if not len(times) or times[0] == times[-1]:
            raise SerrateError(f"Column {order.column!r} is constant. Give another --split-by.")
        later = np.searchsorted(times, times[0], "right")
        return cls(
            share, 0, order, times[max(len(times) - max(round(share * len(times)), 1), later)]
        )


@dataclass
class Staged:
    """A chunk's rows, with codes in place of texts."""

    held: Mask
    codes: Ints  # [C, B]
    numbers: Singles  # [N, B]
    targets: Targets
    lists: list[Bags]


class Stage:
    """Everything that is counted here is counted on the training rows alone."""

    def __init__(self, plan: Plan, known: dict[str, Texts], spill: IO[bytes]) -> None:
        self._schema = schema = plan.schema
        self._spill, self._chunks = spill, 0
        self._hashes = {v.table: v.hash for v in schema.vocabularies if v.hash}
        self._required = plan.required
        self.tallies = {
            v.table: Tally(known.get(v.table)) for v in schema.vocabularies if not v.hash
        }
        self.row_ids: set[str] = set()
        self.rows, self.skipped = 0, Skipped()
        self.items = np.zeros(len(schema.lists), np.int64)
        self.label_sums = np.zeros((2, len(schema.labels)))  # of values, and of their squares
        self.sample = Reservoir(max(min(20_000_000 // (len(schema.numbers) + 1), 200_000), 2000))
        self.lowest, self.highest = np.full((2, len(schema.numbers)), np.nan)
        self.has_gaps = np.zeros(len(schema.numbers), np.bool_)

    def read(self, sources: Sequence[Source], reading: Reading, holdout: Holdout | None) -> int:
        """Stage the sources' rows, and count them. With no `holdout`, they all validate."""
        order = holdout and holdout.order

        def work(chunk: Chunk) -> tuple[Parsed, Floats | None]:
            return parse(chunk, self._schema, labelled=True), order and _times(chunk, order)

        names = [
            *self._schema.targets(),
            *self._schema.inputs(),
            *([order.column] if order else []),
        ]
        seen = 0
        for chunk, (parsed, times) in parse_all(sources, names, work, reading):
            if holdout is None:
                held = np.ones(len(chunk), np.bool_)
            elif times is None:
                held = held_out(seen, len(chunk), holdout.share, holdout.seed)
            else:
                held = times >= holdout.start
            self._add(parsed, held)
            self.skipped += chunk.skipped
            seen += len(chunk)
        return seen

    def replay(self) -> Iterator[Staged]:
        def load(present: object = True) -> Any:
            return np.load(self._spill) if present else None

        schema = self._schema
        self._spill.seek(0)
        for _ in range(self._chunks):
            held, codes, numbers = load(), load(), load()
            targets = Targets(load(), load(schema.weight), load(schema.group))
            lists = [Bags(load(), load(), load(feature.weighted)) for feature in schema.lists]
            yield Staged(held, codes, numbers, targets, lists)

    def _add(self, parsed: Parsed, held: Mask) -> None:
        schema, training = self._schema, ~held
        assert parsed.targets is not None
        self.rows += int(training.sum())
        codes = np.zeros((len(schema.categories), len(held)), np.int32)
        for row, category, texts in zip(codes, schema.categories, parsed.categories, strict=True):
            if category.name not in self.row_ids:
                row[:] = self._code(category.table, texts, training)
        arrays = [held, codes, parsed.numbers, *parsed.targets]
        for at, (feature, items) in enumerate(zip(schema.lists, parsed.lists, strict=True)):
            counted = np.repeat(training, items.lengths)
            arrays += [
                self._code(feature.table, items.texts, counted),
                items.lengths,
                items.weights,
            ]
            self.items[at] += counted.sum()
        for array in arrays:
            if array is not None:
                np.save(self._spill, array)
        self._chunks += 1

        numbers = parsed.numbers.compress(training, axis=1)
        self.sample.add(numbers)
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(numbers, axis=1, initial=np.nan))
        self.highest = np.fmax(self.highest, np.fmax.reduce(numbers, axis=1, initial=np.nan))
        self.has_gaps |= np.isnan(numbers).any(axis=1)
        labels = parsed.targets.labels[training].astype(np.float64)
        self.label_sums += labels.sum(0), np.square(labels).sum(0)
        if self.rows - training.sum() < _UNIQUE_ROWS <= self.rows:
            for category in schema.categories:
                if (
                    category.name not in self._required
                    and self.tallies[category.table].size >= self.rows
                ):
                    counts = self.tallies[category.table].counts()[1]
                    self.row_ids.update([category.name] if counts.max() == 1 else [])

    def _code(self, table: str, texts: Texts, counted: Mask) -> Ints:
        if table in self._hashes:
            return hashed_rows(texts.keys(), self._hashes[table])
        return self.tallies[table].add(texts, counted)


def _times(chunk: Chunk, order: Number) -> Floats:
    times = read_numbers(chunk, order)
    reason = "the row has no time to be split by. Fill it in"
    chunk.read(order.column, lambda _: refuse(np.isnan(times), reason))
    return times
