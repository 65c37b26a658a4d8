"""Small files, parsed together: a chunk costs a millisecond or more, however few rows it has."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from serrate.data.values.chunks import Chunk, Skipped
from serrate.data.values.columns import Column, as_array
from serrate.data.values.keys import Bytes, Cells

_SMALL_BYTES, _RUN_BYTES = 1 << 16, 1 << 19


def runs(sources: Sequence[Any]) -> list[list[int]]:
    """The positions of the sources, in runs of small files. Any other is a run by itself."""
    found: list[list[int]] = []
    room = 0
    for at, source in enumerate(sources):
        size = getattr(source, "text_bytes", None) or _SMALL_BYTES
        if size >= _SMALL_BYTES or size > room:
            found.append([])
            room = _RUN_BYTES * (size < _SMALL_BYTES)
        found[-1].append(at)
        room -= size
    return found


def merged(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, list[Chunk]]]:
    """Neighbours of one notation as one chunk, which cannot say where a row stood, with them."""
    for _, group in groupby(chunks, lambda chunk: chunk.notation):
        parts, blocks = list(group), dict[tuple[int, ...], Bytes]()
        columns = {
            name: _join([p.columns[name] for p in parts], blocks) for name in parts[0].columns
        }
        rows, skipped = np.arange(sum(map(len, parts))), sum((p.skipped for p in parts), Skipped())
        yield replace(parts[0], columns=columns, positions=rows, place=None, skipped=skipped), parts


def _join(parts: list[Column], blocks: dict[tuple[int, ...], Bytes]) -> Column:
    """Columns that point into the same `blocks` of text share one copy of them."""
    if not all(isinstance(part, Cells) and part.gap == parts[0].gap for part in parts):
        return pa.concat_arrays(map(as_array, parts))
    datas, starts, ends, gaps = zip(*parts, strict=True)
    if (key := tuple(map(id, datas))) not in blocks:
        blocks[key] = np.frombuffer(b"".join(datas), np.uint8)
    shifts = np.cumsum([0, *map(len, datas[:-1])], dtype=np.int32).repeat(list(map(len, starts)))
    return Cells(
        blocks[key], np.concatenate(starts) + shifts, np.concatenate(ends) + shifts, gaps[0]
    )
