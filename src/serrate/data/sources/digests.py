"""Digests of data."""

import hashlib
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from serrate.data.sources.paths import expand
from serrate.data.sources.threads import in_order
from serrate.storage import atomic, cache_home

_PART_BYTES = 1 << 25  # Parts are hashed side by side.


def stamp_of(source: Path | pa.Table) -> str:
    """What changes whenever the data does. Unlike mtime, a file's ctime cannot be set back."""
    if not isinstance(source, Path):
        return _of_table(source)
    status = source.stat()
    facts = str(source), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ascii(facts)


def fingerprint(sources: Any) -> str:
    """A digest of the content, whatever the files are called and whichever host holds them."""
    found = expand(sources)
    parts = [_of_file(s.resolve()) if isinstance(s, Path) else _of_table(s) for s in found]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _of_file(path: Path) -> str:
    """A file is read again only if it has changed."""
    stamp = stamp_of(path)
    note = cache_home() / "digests" / hashlib.sha256(os.fsencode(path)).hexdigest()
    with suppress(OSError, UnicodeError):
        if (known := note.read_text()).startswith(stamp):
            return known.removeprefix(stamp)
    parts = (partial(_of_part, path, start) for start in range(0, path.stat().st_size, _PART_BYTES))
    digest = hashlib.sha256(b"".join(in_order(parts))).hexdigest()
    with suppress(OSError), atomic(note) as draft:  # The note only saves time.
        draft.write_text(stamp + digest)
    return digest


def _of_part(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PART_BYTES >> 18):
            digest.update(file.read(1 << 18))
    return digest.digest()


def _of_table(table: pa.Table) -> str:
    digest = hashlib.sha256(table.schema.serialize())
    for batch in table.to_batches(1 << 16):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:  # A stream holds dictionaries too.
            writer.write_batch(batch)
        digest.update(sink.getvalue())
    return digest.hexdigest()
