"""Samples of the data that do not depend on how it was cut into files and chunks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serrate.data.sources.source import Source, find_jobs
from serrate.data.targets import is_settled
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import as_texts
from serrate.data.values.keys import mixed

HEAD_ROWS = 16_000
_SEARCHED_ROWS = 1_000_000
_WHOLE = 1_000_000  # A share is counted in these parts.


def read_head(sources: Sequence[Source], names: Sequence[str]) -> list[Chunk]:
    """The first rows, from which roles are inferred."""
    chunks, wanted = [], HEAD_ROWS
    for job in find_jobs(sources, names):
        if len(chunk := job()):
            columns = {name: chunk.array(name)[:wanted] for name in chunk.columns}
            chunks.append(replace(chunk, columns=columns, positions=chunk.positions[:wanted]))
            wanted -= len(chunks[-1])
        if not wanted:
            break
    return chunks


def read_filled(sources: Sequence[Source], names: Sequence[str]) -> dict[str, list[pa.Array]]:
    """The first values of columns that are empty at the top, as one added to a log later is."""
    found: dict[str, list[pa.Array]] = {name: [] for name in names}
    rows = 0
    for job in find_jobs(sources, names) if names else ():
        chunk = job()
        for name, parts in found.items():
            room = HEAD_ROWS - sum(map(len, parts))
            if len(values := chunk.array(name).drop_null()[:room]):
                parts.append(values)
        rows += len(chunk)
        if rows > _SEARCHED_ROWS or all(sum(map(len, p)) == HEAD_ROWS for p in found.values()):
            break
    return found


def count_labels(
    sources: Sequence[Source], name: str, head: Sequence[Chunk]
) -> Counter[str | None]:
    """How often each text occurs: in the head if that settles the label, else in all the rows,
    since a file may be sorted by it."""

    def count(chunk: Chunk) -> Counter[str | None]:
        _, texts = chunk.attempt(lambda chunk: chunk.read(name, as_texts), skip_bad_rows=False)
        return Counter({row["values"]: row["counts"] for row in pc.value_counts(texts).to_pylist()})

    counts = sum(map(count, head), Counter[str | None]())
    if sum(map(len, head)) == HEAD_ROWS and not is_settled(counts):
        counts.clear()
        for job in find_jobs(sources, [name]):
            counts += count(job())
            if len(counts) > 1000:
                break
    return counts


def held_out(first: int, count: int, share: float, seed: int) -> NDArray[np.bool_]:
    """Which rows from `first` on are held out: one, at random, from each run of 1 / share."""
    held, parts = np.zeros(count, np.bool_), max(round(share * _WHOLE), 1)
    if share:
        runs = np.arange(first * parts // _WHOLE, (first + count) * parts // _WHOLE + 1)
        starts, ends = -(-runs * _WHOLE // parts), -(-(runs + 1) * _WHOLE // parts)
        draws = mixed(runs.astype(np.uint64) + mixed(np.array([seed % 2**64], np.uint64)))
        rows = starts + (draws >> 1).astype(np.int64) % (ends - starts) - first
        held[rows[(rows >= 0) & (rows < count)]] = True
    return held
