"""Files that appear whole or not at all, say which format they hold, and have one writer."""

import errno
import json
import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from serrate.errors import FileError, SerrateError

DRAFT = re.compile(r"(\.partial-[0-9a-f]{8}-(.+?))(\.lock)?")
LOCK = ".lock"
_WRITING = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def draft_of(path: Path) -> Path:
    """A new name beside `path`, which marks what bears it as ours and unfinished."""
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def atomic(path: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield a path at which to build a file or a folder; it becomes `path` if the block succeeds.

    A file replaces an older one. A folder may only replace an empty one.
    """
    path = path.resolve()
    draft = draft or draft_of(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            for written in [*draft.rglob("*"), draft]:
                _flush(written)
            draft.replace(path)
            _flush(path.parent)
        finally:
            _remove(draft)


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """As `atomic`, in a folder that is not ours, and that nothing else would tidy."""
    with scratch(path.resolve()) as draft, atomic(path, draft):
        yield draft


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yield a draft's name, having removed the drafts that killed writers left beside `path`.

    A writer holds a lock beside its draft, which the system frees when the process dies.
    """
    from filelock import FileLock

    for found in path.parent.glob(".partial-*"):
        if (match := DRAFT.fullmatch(found.name)) and (match[3] or match[2] == path.name):
            with suppress(OSError):  # It may be another user's.
                _remove_unless_held(found.with_name(match[1]))
    draft = draft_of(path)
    lock = Path(f"{draft}{LOCK}")
    try:
        with writing(path), FileLock(lock):
            yield draft
    finally:
        _remove(draft)
        _remove(lock)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Blame `path` for a full disk, which the system reports with no name, and for its drafts."""
    try:
        yield
    except OSError as error:
        if error.errno in _WRITING or DRAFT.search(str(error.filename)):
            raise FileError.of(error, path, "write") from error
        raise


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold the folder, making it if need be. The system frees the lock when a process dies."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise SerrateError(
            f"another process is using {folder}. Wait for it to end, or choose another folder."
        ) from error
    with held:
        yield


def cache_home() -> Path:
    """The folder in which what is derived from data is kept."""
    if chosen := os.environ.get("SERRATE_CACHE"):
        return Path(chosen)
    with suppress(RuntimeError):  # There is no home folder.
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "serrate")
        if is_writable(home):
            return home
    try:
        return temporary_home()
    except OSError as error:
        raise FileError(
            f"neither the home folder nor the temporary one takes a cache ({error}). Set"
            " SERRATE_CACHE to a folder that can be written to."
        ) from error


def temporary_home() -> Path:
    """This user's own folder among temporary files. Its name is fixed, for later runs to find."""
    if not hasattr(os, "getuid"):  # Windows gives each user a temporary folder.
        return Path(tempfile.gettempdir(), "serrate")
    home = Path(tempfile.gettempdir(), f"serrate-{os.getuid()}")
    home.mkdir(0o700, exist_ok=True)
    if (status := home.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{home} is not this user's alone")
    return home


@cache
def is_writable(folder: Path) -> bool:
    """Found by trying, which makes the folder: its permissions do not tell on every system."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        (probe := draft_of(folder / "probe")).touch()
        probe.unlink(missing_ok=True)
        return True
    return False


def remove_drafts(folder: Path) -> None:
    """Delete what a killed process left half-written in a folder that we hold."""
    for found in list(folder.rglob(".partial-*")):
        if (match := DRAFT.fullmatch(found.name)) and found.exists():
            _remove_unless_held(found.with_name(match[1]))


def remove_files(folder: Path, pattern: str) -> None:
    """Delete the files whose whole names match, and then the folder if nothing else is in it."""
    if folder.is_dir():
        for file in list(folder.iterdir()):
            if re.fullmatch(pattern, file.name):
                file.unlink()
        with suppress(OSError):
            folder.rmdir()


def write_record(
    path: Path, kind: str, version: int, fields: Mapping[str, Any], sealed: bool = False
) -> None:
    """Write `fields` as JSON, marked with their format, and if `sealed` with their checksum."""
    record = {"format": f"serrate.{kind}", "version": version, **fields}
    if sealed:
        record["seal"] = checksum_of(record)
    with atomic(path) as draft:
        draft.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def read_record(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read what `write_record` wrote, refusing another format or a version above `newest`."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        found, too_new = record["format"], record["version"] > newest
    except (ValueError, KeyError, TypeError) as error:
        raise SerrateError(
            f"{path} is damaged, or is not a Serrate {kind} file ({error}). Check the path, or"
            " restore it from a copy."
        ) from error
    if found != f"serrate.{kind}":
        raise SerrateError(f"{path} holds {found!r}, not a Serrate {kind}. Check the path.")
    if too_new:
        raise SerrateError(
            f"{path} has {kind} format version {record['version']}, and this Serrate reads up to"
            f" version {newest}. Upgrade Serrate."
        )
    if "seal" in record and record.pop("seal") != checksum_of(record):
        raise damaged(path, "it does not match its checksum")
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
        except OSError as error:  # Some file systems, such as SMB's, cannot flush a folder.
            if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EBADF)):
                raise
        finally:
            os.close(descriptor)


def _remove_unless_held(draft: Path) -> None:
    from filelock import FileLock, Timeout

    lock = Path(f"{draft}{LOCK}")
    with suppress(Timeout):
        if lock.exists():
            FileLock(lock).acquire(blocking=False).lock.release()
        _remove(draft)
        _remove(lock)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)
