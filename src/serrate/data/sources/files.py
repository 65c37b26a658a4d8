"""One file, here or in an object store, and one Arrow stream."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from serrate.data.values.frames import as_stream, is_frame
from serrate.errors import FileError, SerrateError
from serrate.storage import lock_folder

_STREAM_FOLDER = "serrate-stream-"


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
        for left in Path(tempfile.gettempdir()).glob(f"{_STREAM_FOLDER}*/batches"):
            with suppress(SerrateError, OSError), lock_folder(left.parent):  # Its owner was killed.
                shutil.rmtree(left.parent)
        weakref.finalize(self, (held := ExitStack()).close)
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix=_STREAM_FOLDER)))
        held.enter_context(lock_folder(folder))
        self._path = str(folder / "batches")
        try:
            with (
                pa.RecordBatchReader.from_stream(as_stream(source)) as reader,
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
        in_memory = any(hasattr(type(source), name) for name in ("num_rows", "iloc", "n_chunks"))
        return (
            None if in_memory or isinstance(source, list) or not is_frame(source) else cls(source)
        )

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
