"""Files that appear whole or not at all, say which format they hold, and have one writer."""

import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from serrate.errors import SerrateError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or a folder; it becomes `path` if the block succeeds.

    A file replaces an older one. A folder may only replace an empty one.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            _flush(written)
        draft.replace(path)
        _flush(path.parent)
    finally:
        _remove(draft)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold the folder, making it if need be. The system frees the lock when a process dies."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise SerrateError(
            f"another process is using {folder}. Wait for it to end, or choose another folder."
        ) from error
    with held:
        yield


def remove_drafts(folder: Path) -> None:
    """Delete what a killed process left half-written in a folder that nobody else writes to."""
    for draft in list(folder.rglob(".partial-*")):
        _remove(draft)


def write_record(path: Path, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    """Write `fields` as JSON, marked with the name and version of their format."""
    with atomic(path) as draft:
        record = {"format": f"serrate.{kind}", "version": version, **fields}
        draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def read_record(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read what `write_record` wrote, refusing another format or a version above `newest`."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        found, too_new = record["format"], record["version"] > newest
    except (ValueError, KeyError, TypeError) as error:
        raise SerrateError(
            f"{path} is damaged, or is not a Serrate {kind} file ({error}). Restore it from a copy."
        ) from error
    if found != f"serrate.{kind}":
        raise SerrateError(f"{path} holds {found!r}, not a Serrate {kind}. Check the path.")
    if too_new:
        raise SerrateError(
            f"{path} has {kind} format version {record['version']}, and this Serrate reads up to"
            f" version {newest}. Upgrade Serrate."
        )
    return record


def checksum_of(contents: object) -> int:
    """Of JSON data, so that damage which still parses is found. Stored records depend on it."""
    return zlib.crc32(json.dumps(contents).encode())


def damaged(path: Path, cause: object, otherwise: str = "") -> SerrateError:
    fix = f"Restore it from a copy, or {otherwise}" if otherwise else "Restore it from a copy"
    return SerrateError(f"{path} is damaged ({cause}). {fix}.")


def _flush(path: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, nor flush a file opened for reading.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
