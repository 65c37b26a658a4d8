"""A stored folder's files, checked in one pass and kept from changing under whoever maps them.

Writing over a mapped file changes its reader's numbers, and truncating it kills the reader. So a
model in service maps a copy in the cache, or else among temporary files, which is made in the pass
that checks it. Processes that load the same files share that copy, and so its memory; the last to
let go removes it.
"""

import hashlib
import os
import shutil
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO
from warnings import warn

import numpy as np
from filelock import FileLock

from serrate.checkpoint.files import BLOCK_BYTES, bytes_of
from serrate.errors import FileError, SerrateError
from serrate.storage import LOCK, cache_home, damaged, temporary_home

Checksums = Mapping[str, int | None]  # by file name; None where none was recorded

_sharing = False


def checksums_of(folder: Path) -> dict[str, int]:
    checksums = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            checksums[path.relative_to(folder).as_posix()] = _stream(file)
    return checksums


class Pinned:
    """While this lives, `folder` holds the files as they were checked, or `check` raises."""

    def __init__(self, source: Path, checksums: Checksums, copy: bool) -> None:
        self.folder = self.source = source
        self._checksums, self._opened = checksums, ExitStack()
        weakref.finalize(self, self._opened.close)
        self._files = {name: self._open(name) for name in checksums}
        self._stamps = {name: _stamp(file) for name, file in self._files.items()}
        if copy and find_spec("fcntl"):  # Windows has none, and lets nobody cut a mapped file.
            try:
                self.folder = self._copy()
            except OSError as error:
                warn(
                    f"{source} is used in place, so do not write over it: neither the cache nor"
                    f" the temporary folder takes a copy ({error}). Set SERRATE_CACHE to a folder"
                    " with room.",
                    stacklevel=1,
                )
        if self.folder == source:
            for name in checksums:
                self._verify(name)
        self.check()
        if self.folder != source:
            while self._files:
                self._files.popitem()[1].close()

    def check(self) -> None:
        """Raise if a file that is used in place has been written over."""
        for name, file in self._files.items():
            if _stamp(file) != self._stamps[name]:
                raise SerrateError(
                    f"{self.source / name} was written over while in use. Load the model again."
                )

    @contextmanager
    def named(self) -> Iterator[Path]:
        """Yield `folder`, and let errors name the user's files in place of their copies."""
        try:
            yield self.folder
        except SerrateError as error:
            raise SerrateError(str(error).replace(str(self.folder), str(self.source))) from error

    def _open(self, name: str) -> BinaryIO:
        path = self.source / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
            raise damaged(path, "it is missing from its folder", "export again")
        try:
            return self._opened.enter_context(path.open("rb"))
        except OSError as error:
            raise FileError.of(error, path, "read") from error

    def _verify(self, name: str, copy: BinaryIO | None = None) -> None:
        expected = self._checksums[name]
        if expected is None and copy is None:
            return
        if expected not in (_stream(self._files[name], copy), None):
            raise damaged(self.source / name, "it does not match its checksum", "export again")

    def _copy(self) -> Path:
        try:
            return self._copy_into(cache_home().absolute() / "models")
        except OSError:
            return self._copy_into(temporary_home() / "models")

    def _copy_into(self, home: Path) -> Path:
        changed = [os.fstat(file.fileno()).st_ctime_ns for file in self._files.values()]
        facts = ascii([self._checksums, self._stamps, changed])
        with ExitStack() as held:
            folder = _held_copy(home, facts.encode(), held)
            with FileLock(folder / LOCK):
                present = [name for name in self._files if (folder / name).exists()]
                for name in (name for name in self._files if name not in present):
                    self._copy_file(name, folder / name)
            for name in present:  # Processes do this side by side.
                self._verify(name)
            self._opened.push(held.pop_all())
        return folder

    def _copy_file(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if (size := self._stamps[name][0]) > shutil.disk_usage(target.parent).free:
            raise OSError(f"{name} needs {size:,} bytes")
        with (draft := target.with_name(".draft")).open("wb") as file:
            self._verify(name, file)
        draft.replace(target)


def share_among_workers() -> None:
    """From now on, `shared` has its effect in this process."""
    global _sharing
    _sharing = find_spec("fcntl") is not None


def shared(array: Any) -> Any:
    """An equal array or host tensor in memory that workers share, for what each derives alike."""
    if not _sharing or array.nbytes < BLOCK_BYTES // 4:
        return array
    data = bytes_of(array)
    try:
        with ExitStack() as held:
            folder = _held_copy(cache_home().absolute() / "models", data, held)
            with FileLock(folder / LOCK):
                if not (file := folder / "array").exists():
                    (draft := folder / ".draft").write_bytes(data)
                    draft.replace(file)
            mapped = np.memmap(file, mode="c")
            weakref.finalize(mapped.base, held.pop_all().close)
    except OSError:  # With no room, each worker keeps its own.
        return array
    if isinstance(array, np.ndarray):
        return np.asarray(mapped).view(array.dtype).reshape(array.shape)
    import torch

    return torch.from_numpy(mapped).view(array.dtype).view(array.shape)


def _held_copy(home: Path, facts: bytes | memoryview, held: ExitStack) -> Path:
    """The folder named after `facts`, which stays while any process holds it."""
    _remove_unheld(home)  # So a copy that is found was made since the machine started.
    folder = home / f"copy-{hashlib.sha256(facts).hexdigest()[:32]}"
    held.callback(_remove_unheld, home)
    _hold(folder, held)
    return folder


def remove_unused_copies() -> None:
    """Those of processes that ended without a word."""
    for home in (cache_home, temporary_home):
        with suppress(OSError, RuntimeError):
            _remove_unheld(home() / "models")


def has_zeros(path: Path, count: int) -> bool:
    """Whether it holds so many zero bytes in a row, which is what a lost write leaves."""
    with path.open("rb") as file:
        window = b""
        while block := file.read(BLOCK_BYTES // 8):
            if bytes(count) in (window := window[-count:] + block):
                return True
    return False


def _stream(file: BinaryIO, copy: BinaryIO | None = None) -> int:
    checksum = file.seek(0)
    while block := file.read(BLOCK_BYTES // 8):  # Small enough to stay in the processor's cache.
        checksum = zlib.crc32(block, checksum)
        if copy:
            copy.write(block)
    return checksum


def _stamp(file: BinaryIO) -> tuple[int, ...]:
    """What a write changes, and moving or deleting the file does not."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns, status.st_dev, status.st_ino


def _lock(folder: Path, held: ExitStack, alone: bool) -> bool:
    """Whether the folder that is now locked is still the one of that name."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    return os.path.samestat(os.fstat(descriptor), folder.stat())


def _hold(folder: Path, held: ExitStack) -> None:
    while True:  # Until it is locked, another process may remove it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if _lock(folder, held, alone=False):
                return


def _remove_unheld(home: Path) -> None:
    for folder in home.glob("copy-" + "[0-9a-f]" * 32):
        with suppress(OSError), ExitStack() as held:
            if _lock(folder, held, alone=True):
                shutil.rmtree(folder)
