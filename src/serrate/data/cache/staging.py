"""The one pass over the raw data: it gives each value a code, counts it, and writes the rows.

After each file it marks how far it is, so that a pass that was killed goes on from there.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags
from serrate.data.cache.dataset import DatasetWriter
from serrate.data.cache.holdout import Holdout
from serrate.data.cache.journal import Journal
from serrate.data.cache.sharing import Piece, PieceJobs, Shelf
from serrate.data.features.feature import BagFeature, IdFeature, ScalarFeature
from serrate.data.features.plan import Plan
from serrate.data.features.vocabulary import Ints, Tally, hashed_rows
from serrate.data.parsing import Parsed, Parser
from serrate.data.schema import Schema
from serrate.data.settings import Reading
from serrate.data.sources.source import Source, parse_runs
from serrate.data.sources.threads import in_order
from serrate.data.targets import LABEL_SUMS, label_sums
from serrate.data.values.chunks import Chunk, Skipped
from serrate.data.values.columns import Floats, Singles, Values
from serrate.data.values.keys import Longs, Texts

Mask = NDArray[np.bool_]

_UNIQUE_ROWS = 500_000  # A column with no repeat in this many is a row id: counting it stops.
_MARK_SECONDS = 0.05  # Files that are finished quicker than this share a mark.
_PLAIN: dict[type, Callable[[Any], Any]] = {int: int, set: list, np.ndarray: np.ndarray.tolist}


@dataclass
class Pass:
    """What is to be read, and how. Its work in progress lies in `home`."""

    schema: Schema
    train: Sequence[Source]
    valid: Sequence[Source]
    reading: Reading
    holdout: Holdout
    home: Path

    @cached_property
    def folder(self) -> Path:
        """Work that was done for another schema is of no use."""
        facts = json.dumps([self.schema.state()[0], [s.name for s in self.train]], default=str)
        return self.home / hashlib.sha256(facts.encode()).hexdigest()[:16]

    @cached_property
    def shelf(self) -> Shelf:
        return Shelf(self.folder / "pieces")

    def files(self) -> list[PieceJobs]:
        """The jobs of each source, or run of small ones. One that lacks a column fails here."""
        parser, order = Parser(self.schema), self.holdout.order
        names = [*self.schema.targets(), *self.schema.inputs()]

        def parse(validates: bool, chunk: Chunk) -> tuple[Parsed, bool, Floats | None]:
            times = self.holdout.times(chunk) if order and not validates else None
            return parser.parse(chunk, labelled=True), validates, times

        def pieces(job: Callable[[], list[tuple[Chunk, Any]]]) -> list[Piece]:
            return [Piece._make((*result, chunk.skipped)) for chunk, result in job()]

        also = [order.column] if order else []
        files = parse_runs(self.train, names, partial(parse, False), self.reading, also, True)
        files += parse_runs(self.valid, names, partial(parse, True), self.reading, (), True)
        return [(partial(pieces, job) for job in jobs) for jobs in files]


class Stage:
    """Everything that is counted here is counted on the training rows alone."""

    def __init__(self, work: Pass, plan: Plan, known: dict[str, Texts]) -> None:
        self._work, self._journal = work, Journal(work.folder / "rows")
        self.schema = schema = work.schema
        self.writer = DatasetWriter(self._journal, schema)
        self._ids, self._bags = schema.of(IdFeature), schema.of(BagFeature)
        numbers = len(schema.of(ScalarFeature))
        self._hashes = {v.table: v.hash for v in schema.vocabularies if v.hash and not v.coded}
        self._required = plan.required
        # A list of earlier clicks would earn rows for the clicked items alone, and leak the label.
        self._owned = {feature.table for feature in self._ids if schema.rules >= 2}
        self.tallies = {v.table: Tally(known.get(v.table)) for v in schema.vocabularies if v.coded}
        self._marked = {table: tally.size for table, tally in self.tallies.items()}
        self.skipped = Skipped()
        # A mark keeps each public attribute that is an int, a set or an array.
        self.row_ids: set[str] = set()
        self.files = self.rows = self.held_rows = self.valid_rows = 0
        self.items = np.zeros(len(self._bags), np.int64)
        self.label_sums = np.zeros((LABEL_SUMS, len(schema.labels)))
        self.lowest, self.highest = np.full((2, numbers), np.nan)
        self.has_gaps = np.zeros(numbers, np.bool_)

    def read(self) -> None:
        """Stage the rows of every source that is not staged yet."""
        work, files = self._work, self._work.files()
        if self._journal.facts:
            self._restore(self._journal.facts)
        work.holdout.find_start(work.train, work.reading)

        def jobs() -> Iterator[Callable[[], Sequence[Piece | None]]]:
            for file in range(self.files, len(files)):
                yield from work.shelf.take(file, files[file])
                yield lambda: [None]

        marked, when = self.files, time.monotonic()
        with ThreadPoolExecutor(1) as scribe:  # It writes one chunk while the next is counted.
            writing = scribe.submit(lambda: None)
            for piece in chain.from_iterable(in_order(jobs())):
                if piece:
                    write = self._count(piece.parsed, self._held(piece))
                    self.skipped += piece.skipped
                else:
                    self.files += 1
                    if self.files == len(files) or time.monotonic() < when + _MARK_SECONDS:
                        continue
                    write = self._mark(range(marked, self.files))
                    marked, when = self.files, time.monotonic()
                writing.result()
                writing = scribe.submit(write)
            writing.result()
        self.writer.flush()

    def sightings(self, split: str) -> dict[str, Longs]:
        """For each table, how often the rows that are written hold each code."""
        counts = {table: np.zeros(1 + t.size, np.int64) for table, t in self.tallies.items()}
        tables = {feature.name: feature.table for feature in self._ids}
        tables |= {bag.name: bag.table for bag in self._bags if bag.table not in self._owned}
        for name, codes in self.writer.codes(split):
            if tables.get(name) in counts:
                np.add.at(counts[tables[name]], codes, 1)
        return counts

    def _held(self, piece: Piece) -> Mask:
        holdout, rows = self._work.holdout, piece.parsed.numbers.shape[1]
        if piece.validates:
            self.valid_rows += rows
            return np.ones(rows, np.bool_)
        if piece.times is None or holdout.start is None:
            held = holdout.drawn(self.rows + self.held_rows, rows)
        else:
            held = piece.times >= holdout.start
        self.held_rows += int(held.sum())
        return held

    def _mark(self, files: range) -> Callable[[], None]:
        """The job that marks the pass as it is now. Of the tallies it keeps just the new texts:
        their counts follow from the rows."""
        counts = {
            name: _PLAIN[type(value)](value)
            for name, value in vars(self).items()
            if name[0] != "_" and type(value) in _PLAIN
        }
        start = self._work.holdout.start
        facts = {"counts": counts, "skipped": asdict(self.skipped), "start": start}
        texts = {}
        for at, (table, tally) in enumerate(self.tallies.items()):
            texts[at] = tally.texts(1 + np.arange(self._marked[table], tally.size))
            self._marked[table] = tally.size

        def write() -> None:
            self.writer.flush()
            for at, (data, offsets) in texts.items():
                self._journal.append(f"{at}.text", data)
                self._journal.append(f"{at}.lengths", np.diff(offsets).astype(np.int32))
            self._journal.mark(facts)
            self._work.shelf.discard(files)

        return write

    def _restore(self, facts: dict[str, Any]) -> None:
        for name, value in facts["counts"].items():
            if isinstance(blank := getattr(self, name), np.ndarray):
                blank[...] = value
            else:
                setattr(self, name, type(blank)(value))
        self.skipped, self._work.holdout.start = Skipped(**facts["skipped"]), facts["start"]
        folder = self._journal.folder
        for at, (table, tally) in enumerate(self.tallies.items()):
            offsets = np.append(0, np.fromfile(folder / f"{at}.lengths", np.int32)).cumsum()
            cells = Texts.checked(np.fromfile(folder / f"{at}.text", np.uint8), offsets).cells()
            tally.add(cells, cells.keys(), np.zeros(len(cells.starts), np.bool_))
            self._marked[table] = tally.size
        for table, counts in self.sightings("train").items():
            self.tallies[table].add_sightings(counts)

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
        self.label_sums += label_sums(parsed.targets.labels, training)
        before, self.rows = self.rows, self.rows + int(training.sum())
        if before < _UNIQUE_ROWS <= self.rows:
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
