"""One file, here or in an object store, and one Arrow stream."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from serrate.errors import FileError, SerrateError

# From a Delta table, an Arrow dataset or scanner, an Iceberg scan or a lazy Polars frame.
_STEPS_TO_A_STREAM = (
    "to_pyarrow_dataset",
    "scanner",
    "to_reader",
    "to_arrow_batch_reader",
    "collect_batches",
)


@dataclass(frozen=True)
class File:
    path: str
    size: int
    filesystem: Any = None  # One of `pyarrow.fs`, or None for this machine's.
    scheme: str = ""  # Such as "s3://". Messages show no more of a URI, which may hold keys.
    partition: Mapping[str, str | None] = field(default_factory=dict)  # From its folders' names.
    doubtful: bool = False  # Whether it was found in a folder, under a name that notes have too.

    def __str__(self) -> str:
        return self.scheme + self.path

    def open(self) -> pa.NativeFile:
        with reaching(self):
            if self.filesystem:
                return self.filesystem.open_input_file(self.path)
            return pa.OSFile(os.fsencode(self.path))

    def stamp(self) -> str:
        """What changes whenever the data does. Unlike mtime, a file's ctime cannot be set back."""
        if self.filesystem:
            with self.open() as file:
                tag = file.metadata().get("ETag") or self.filesystem.get_file_info(self.path).mtime
                return ascii((file.size(), str(tag)))
        status = Path(self.path).stat()
        return ascii((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


class Stream:
    """Batches that may come only once, kept in a temporary file for as long as this object."""

    def __init__(self, source: Any) -> None:
        for step in _STEPS_TO_A_STREAM:
            if hasattr(type(source), step) and not hasattr(source, "__arrow_c_stream__"):
                source = getattr(source, step)()
        descriptor, self._path = tempfile.mkstemp(".arrows", "serrate-")
        os.close(descriptor)
        weakref.finalize(self, Path(self._path).unlink, missing_ok=True)
        try:
            with (
                pa.RecordBatchReader.from_stream(source) as reader,
                pa.ipc.new_stream(self._path, reader.schema) as writer,
            ):
                self.schema, self.num_rows = reader.schema, 0
                for batch in reader:
                    writer.write_batch(batch)
                    self.num_rows += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise SerrateError(
                f"The stream could not be copied to {self._path} ({error}). Check the step that"
                " gives it or, if that disk is full, set TMPDIR to another."
            ) from error

    @classmethod
    def of(cls, source: Any) -> Self | None:
        """None for what is no stream, and for a frame that is in memory already."""
        kind = type(source)
        if any(hasattr(kind, name) for name in ("num_rows", "iloc", "n_chunks")):
            return None
        steps = "__arrow_c_stream__", *_STEPS_TO_A_STREAM
        return cls(source) if any(hasattr(kind, step) for step in steps) else None

    def to_batches(self, max_chunksize: int) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(self._path) as file:
            for batch in pa.ipc.open_stream(file):
                yield from pa.table(batch).to_batches(max_chunksize)


@contextmanager
def reaching(place: object) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno and "://" not in str(place):
            raise SerrateError(FileError.of(error, error.filename or place, "read")) from None
        raise SerrateError(
            f"{place} cannot be read ({error}). Check the path, and your right to read it."
        ) from None
