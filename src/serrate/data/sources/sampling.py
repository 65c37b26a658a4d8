"""Samples of the data that do not depend on how it was cut into files and chunks."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from serrate.data.sources.source import Source, find_jobs
from serrate.data.values.chunks import Chunk

HEAD_ROWS = 16_000
_SEARCHED_ROWS = 1_000_000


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
