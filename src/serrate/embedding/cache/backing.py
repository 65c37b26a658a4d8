"""The memory behind a cached tensor: the host's, or a scratch file."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.memory import allocate


class ScratchFile:
    """A mapped file of zeros. Having no name, it goes with the process and is in no checkpoint."""

    def __init__(self, folder: str | os.PathLike[str], size: int) -> None:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:  # A refused file gives back the room that it did get.
                self.handle = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                # A disk that filled later, under a mapping, would kill the process with no message.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self.handle.fileno(), 0, size)
                self.handle.truncate(size)
                self.mapping = mmap.mmap(self.handle.fileno(), size)
                weakref.finalize(self, stack.pop_all().close)
        except OSError as error:
            raise SerrateError(
                f"a row cache needs a file of {size:,} bytes in {folder}: {error.strerror}. Choose"
                " a folder that can be written to and has room."
            ) from error
        self.bytes = torch.frombuffer(self.mapping, dtype=torch.uint8)
        self.expect(scattered=False)

    def window(self, start: int, size: int) -> Tensor:
        """A part that is about to be filled, mapped again so that it alone comes in huge pages."""
        mapping = mmap.mmap(self.handle.fileno(), size, offset=start)
        _advise(mapping, "MADV_HUGEPAGE", "MADV_RANDOM")
        return torch.frombuffer(mapping, dtype=torch.uint8)

    def expect(self, scattered: bool) -> None:
        """Reading in large blocks speeds a pass over the file, and wastes memory on single rows."""
        if scattered:
            _advise(self.mapping, "MADV_NOHUGEPAGE", "MADV_RANDOM")
        else:
            _advise(self.mapping, "MADV_HUGEPAGE", "MADV_NORMAL")

    def request(self, starts: NDArray[np.int64], size: int) -> None:
        """Ask the disk for many spans at once, where page faults would wait for each in turn."""
        if hasattr(mmap, "MADV_WILLNEED"):
            for start in np.sort(starts).tolist():
                before = start % mmap.PAGESIZE
                self.mapping.madvise(mmap.MADV_WILLNEED, start - before, before + size)


class Backing:
    """A tensor of zeros in host memory, or in a scratch file in `folder`."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, folder: str | os.PathLike[str] | None
    ) -> None:
        self.file: ScratchFile | None = None
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if folder is None or not math.prod(shape):
            self.tensor = allocate(shape, dtype, torch.device("cpu")).zero_()
            return
        self.file = ScratchFile(folder, shape[0] * self.row_bytes)
        self.tensor = torch.frombuffer(self.file.mapping, dtype=dtype).view(tuple(shape)).detach()


def blocks_read() -> int:
    """How many 512-byte blocks this process has read from disks, where the system says."""
    if not find_spec("resource"):
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _advise(mapping: mmap.mmap, *hints: str) -> None:
    for hint in hints:
        with suppress(AttributeError, OSError):  # Not every system knows every hint.
            mapping.madvise(getattr(mmap, hint))
