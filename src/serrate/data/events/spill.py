"""Columns that may be larger than memory. They are written to the cache as they come, and mapped.

Such a file has no name, so the system frees it with its last array, or when the process dies.
"""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serrate.data.events.timeline import State, load_texts, store_texts
from serrate.errors import SerrateError
from serrate.storage import cache_home, writing

HELD_BYTES = 16 << 20  # Less than this stays in memory. It is also the size of a run of rows.

_ALIGNMENT = 64
_ENDS = ".offsets", ".lists"


def spilled(batches: Iterable[Sequence[pa.Array]]) -> list[list[pa.Array]]:
    """The same batches of columns, whose types may differ from one to the next."""

    def serialized(columns: Sequence[pa.Array]) -> Iterator[Any]:
        batch, sink = pa.record_batch(columns, [""] * len(columns)), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        yield sink.getvalue()

    runs = _kept(map(serialized, batches))
    return [pa.ipc.open_stream(run).read_next_batch().columns for run in runs]


def gathered(batches: Iterable[Sequence[pa.Array]]) -> list[pa.Array]:
    """Each column of a side table in one piece, from at least one batch of its rows."""
    columns = list(zip(*spilled(batches), strict=True))
    firsts = [store_column("", parts[0]) for parts in columns]

    def blocks(parts: Sequence[pa.Array], name: str) -> Iterator[NDArray[Any]]:
        arrays = (store_column("", part)[1][name] for part in parts)
        return _joined_offsets(arrays) if name in _ENDS else arrays

    pairs = zip(columns, firsts, strict=True)
    runs = iter(_kept(blocks(parts, name) for parts, (_, first) in pairs for name in first))

    def like(first: NDArray[Any]) -> NDArray[Any]:
        return np.frombuffer(next(runs), first.dtype).reshape(-1, *first.shape[1:])

    return [load_column("", form, {n: like(a) for n, a in first.items()}) for form, first in firsts]


def rows_at_once(columns: Iterable[pa.Array]) -> int:
    """How many rows of these columns make a run. Parsing a cell takes a few words of its own."""
    width = sum(column.nbytes // max(len(column), 1) + 16 for column in columns)
    return max(HELD_BYTES // max(width, 1), 256)


def store_column(name: str, column: pa.Array) -> tuple[str, State]:
    """The form of a side table's column, and its arrays, which share its memory."""
    if pa.types.is_large_list(column.type):
        ends = column.offsets.to_numpy()
        items = store_texts(name, column.flatten())
        return "lists", {f"{name}.lists": ends - ends[0] if ends[0] else ends, **items}
    if pa.types.is_fixed_size_list(column.type):
        return "vectors", {name: matrix_of(column)}
    if pa.types.is_timestamp(column.type):
        ticks = np.frombuffer(column.buffers()[1], np.int64, len(column), 8 * column.offset)
        return "moments", {name: ticks, f"{name}.known": np.asarray(pc.is_valid(column))}
    if pa.types.is_floating(column.type):
        return "numbers", {name: column.to_numpy()}
    return "texts", store_texts(name, column)


def load_column(name: str, form: str, state: State) -> pa.Array:
    if form == "texts":
        return load_texts(name, state)
    if form == "lists":
        column = pa.LargeListArray.from_arrays(state[f"{name}.lists"], load_texts(name, state))
        if np.diff(state[f"{name}.lists"]).min(initial=0) < 0:
            raise ValueError(f"the lists of {name} do not fit their items")
        return column
    if form == "moments":
        known = state[f"{name}.known"]
        buffers = map(pa.py_buffer, (np.packbits(known, bitorder="little"), state[name]))
        return pa.Array.from_buffers(pa.timestamp("us"), len(known), list(buffers))
    return {"vectors": vectors_column, "numbers": pa.array}[form](state[name])


def vectors_column(vectors: NDArray[Any]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def matrix_of(column: pa.Array) -> Any:
    return column.flatten().to_numpy().reshape(-1, column.type.list_size)


def _joined_offsets(parts: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    yield (end := np.zeros(1, np.int64))
    for offsets in parts:
        yield offsets[1:] + end
        end = end + offsets[-1]


def _kept(runs: Iterable[Iterable[Any]]) -> list[pa.Buffer]:
    """Each run's blocks of bytes end to end: in memory if they are few, or else mapped."""
    spans, size = [], 0

    def padded() -> Iterator[Any]:
        nonlocal size
        for run in runs:
            start = size
            for block in map(pa.py_buffer, run):
                size += block.size
                yield block
            spans.append((start, size - start))
            yield (padding := bytes(-size % _ALIGNMENT))
            size += len(padding)

    held, blocks = [], padded()
    for block in blocks:
        held.append(block)
        if size > HELD_BYTES:
            whole = pa.py_buffer(_mapped(chain(held, blocks)))
            break
    else:
        whole = pa.py_buffer(b"".join(held))
    return [whole.slice(*span) for span in spans]


def _mapped(blocks: Iterable[Any]) -> mmap.mmap:
    home = cache_home()
    try:
        home.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=home)  # noqa: SIM115
    except OSError as error:
        raise SerrateError(
            f"A large side table cannot be written to {home} ({error.strerror}). Set SERRATE_CACHE"
            " to another folder."
        ) from error
    with writing(home), file:
        file.writelines(blocks)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
