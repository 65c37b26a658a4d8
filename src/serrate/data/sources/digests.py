"""Digests of data."""

import hashlib
import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from serrate.data.sources.files import File, Stream, reaching
from serrate.data.sources.paths import Input, expand
from serrate.data.sources.threads import in_order
from serrate.storage import atomic, cache_home

_PART_BYTES = 1 << 25  # Parts are hashed side by side.
_NOTED_BYTES = 1 << 20  # A smaller file is hashed in less time than a note takes to write.


def stamp_of(source: Input) -> str:
    """What changes whenever the data does."""
    return f"{source!s} {source.stamp()}" if isinstance(source, File) else _of_table(source)


def stamp_of_folder(name: str) -> list[str]:
    """The same for every file in a folder. A name that is no folder has none."""
    paths = sorted(Path(name).expanduser().resolve().rglob("*"))
    return [stamp_of(File(str(path), 0)) for path in paths if path.is_file()]


def fingerprint(sources: Any, rules: int = 2) -> str:
    """A digest of the content, whatever the files are called and whichever host holds them."""
    parts = []
    for source in expand(sources, rules):
        parts.append(_of_file(source) if isinstance(source, File) else _of_table(source))
        if isinstance(source, File) and source.partition and rules > 1:
            parts.append(ascii(source.partition))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _of_file(file: File) -> str:
    """A large file is read again only if it has changed."""
    parts = [partial(_of_part, file, start) for start in range(0, file.size, _PART_BYTES)]
    if file.size < _NOTED_BYTES:
        return hashlib.sha256(b"".join(part() for part in parts)).hexdigest()
    name, stamp = str(file) if file.filesystem else os.path.realpath(file.path), file.stamp() + " "
    note = cache_home() / "digests" / hashlib.sha256(os.fsencode(name)).hexdigest()
    with ExitStack() as held:
        with suppress(OSError, UnicodeError):
            held.enter_context(FileLock(note.with_suffix(".lock")))  # One rank reads for all.
            if (known := note.read_text("utf-8")).startswith(stamp):
                return known.removeprefix(stamp)
        digest = hashlib.sha256(b"".join(in_order(parts))).hexdigest()
        with suppress(OSError), atomic(note) as draft:  # The note only saves time.
            draft.write_text(stamp + digest, "utf-8")
    return digest


def _of_part(file: File, start: int) -> bytes:
    digest, step = hashlib.sha256(), 1 << (23 if file.filesystem else 18)  # A request is slow.
    with file.open() as opened, reaching(file):
        for at in range(start, end := min(start + _PART_BYTES, file.size), step):
            digest.update(opened.read_at(min(step, end - at), at))
    return digest.digest()


def _of_table(table: pa.Table | Stream) -> str:
    digest = hashlib.sha256(table.schema.serialize())
    for batch in table.to_batches(1 << 16):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:  # A stream holds dictionaries too.
            writer.write_batch(batch)
        digest.update(sink.getvalue())
    return digest.hexdigest()
