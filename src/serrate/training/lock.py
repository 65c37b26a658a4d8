"""One process at a time in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from serrate.errors import SerrateError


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
