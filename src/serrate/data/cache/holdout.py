"""Which rows validate: a random share, or those from a moment on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from serrate.data.features.number import Number
from serrate.data.features.sample import Sample
from serrate.data.features.timestamp import Timestamp
from serrate.data.planning import guess_role
from serrate.data.schema import Schema
from serrate.data.settings import DataSettings, Reading
from serrate.data.sources import Source, parse_all
from serrate.data.sources.source import read_head
from serrate.data.values.chunks import Chunk, find_column
from serrate.data.values.columns import Floats, refuse
from serrate.data.values.keys import mixed
from serrate.errors import SerrateError

_SAMPLED_TIMES = 1_000_000
_WHOLE = 1_000_000  # A share is counted in these parts.


@dataclass
class Holdout:
    share: float
    seed: int = 0
    order: Number | None = None  # The column of times, if the latest rows are held out.
    start: float | None = None

    @classmethod
    def latest(cls, sources: Sequence[Source], schema: Schema, data: DataSettings) -> "Holdout":
        return cls(data.holdout, 0, _order_column(sources, schema, data))

    def find_start(self, sources: Sequence[Source], reading: Reading) -> None:
        """Leave about the last share of the rows. Rows with the same time stay on the same side."""
        if not self.order or self.start is not None:
            return
        times, seen, step = np.empty(0), 0, 1
        for _, more in parse_all(sources, [self.order.column], self.times, reading, together=True):
            times, seen = np.append(times, more[-seen % step :: step]), seen + len(more)
            while len(times) > _SAMPLED_TIMES:
                times, step = times[::2], 2 * step
        times = np.sort(times)
        if not len(times) or times[0] == times[-1]:
            raise SerrateError(
                f"Column {self.order.column!r} is constant. Give another --split-by."
            )
        later = np.searchsorted(times, times[0], "right")
        held = max(round(self.share * len(times)), 1)
        self.start = float(times[max(len(times) - held, later)])

    def times(self, chunk: Chunk) -> Floats:
        assert self.order
        times = self.order.read(chunk)
        refuse(np.isnan(times), "the row has no time to be split by. Fill it in", self.order.column)
        return times

    def drawn(self, first: int, count: int) -> NDArray[np.bool_]:
        """Which rows from `first` on are held out: one, at random, from each run of 1 / share."""
        held, parts = np.zeros(count, np.bool_), max(round(self.share * _WHOLE), 1)
        if self.share:
            runs = np.arange(first * parts // _WHOLE, (first + count) * parts // _WHOLE + 1)
            starts, ends = -(-runs * _WHOLE // parts), -(-(runs + 1) * _WHOLE // parts)
            draws = mixed(runs.astype(np.uint64) + mixed(np.array([self.seed % 2**64], np.uint64)))
            rows = starts + (draws >> 1).astype(np.int64) % (ends - starts) - first
            held[rows[(rows >= 0) & (rows < count)]] = True
        return held


def _order_column(sources: Sequence[Source], schema: Schema, data: DataSettings) -> Number:
    """How to read the column that the data is split by: as timestamps, or else as numbers."""
    name = str(data.split_by)
    for timestamp in schema.of(Timestamp):
        if find_column(name, [timestamp.column]):
            return timestamp
    parts = [chunk.columns[name] for chunk in read_head(sources, [name])]
    guess = guess_role(Sample(name, parts, None, data.date_format, data.rules)) if parts else None
    if guess and guess.role == Timestamp.role:
        return Timestamp(name, name, "time", guess.settings.get("format"))
    return Number(name, name)
