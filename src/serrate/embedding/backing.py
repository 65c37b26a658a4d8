"""Where a cached table's rows live, and the tensor through which everyone else sees them."""

import copy
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from serrate.errors import SerrateError
from serrate.kernels.memory import allocate


class Home:
    """A tensor of zeros in host memory, or in a scratch file in `folder`.

    The file has no name, so it goes with the process and is never part of a checkpoint.
    """

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, folder: str | os.PathLike[str] | None
    ) -> None:
        self.file: mmap.mmap | None = None
        size = math.prod(shape) * dtype.itemsize
        if folder is None or not size:
            self.tensor = allocate(shape, dtype, torch.device("cpu")).zero_()
            return
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                # A disk that filled later, under a mapping, would kill the process with no message.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                file.truncate(size)
                self.file = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise SerrateError(
                f"a row cache needs a file of {size:,} bytes in {folder}: {error.strerror}. Choose"
                " a folder that can be written to and has room."
            ) from error
        self.tensor = torch.frombuffer(self.file, dtype=dtype).view(tuple(shape)).detach()
        # Pages that Linux reads ahead come in blocks of up to 2 MB, and a write to one row would
        # then send its whole block to the disk. Touched one by one, they stay apart.
        self.expect(scattered=True)
        np.frombuffer(self.file, np.uint8)[:: mmap.PAGESIZE].max()

    def expect(self, scattered: bool) -> None:
        """Reading ahead speeds a pass over the file, and wastes memory on scattered rows."""
        if self.file is not None and hasattr(mmap, "MADV_RANDOM"):
            self.file.madvise(mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL)

    def request(self, rows: NDArray[np.int64]) -> None:
        """Ask the disk for many rows at once, where page faults would wait for each in turn."""
        if self.file is not None and hasattr(mmap, "MADV_WILLNEED"):
            size = self.tensor.stride(0) * self.tensor.itemsize
            for start in (np.sort(rows) * size).tolist():
                before = start % mmap.PAGESIZE
                self.file.madvise(mmap.MADV_WILLNEED, start - before, before + size)


def blocks_read() -> int:
    """How many 512-byte blocks this process has read from disks, where the system says."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class WriteBack(Protocol):
    def write_back(self) -> None: ...
    def forget_values(self) -> None: ...
    def maker(self) -> Callable[[Tensor], Tensor]: ...


class Backed(Tensor):
    """A cached table's weight, an optimizer's state for it, or a view of either.

    It acts as the whole tensor: the cache is written back before any operation reads it, and read
    again after one has written it. Results that are not views are ordinary tensors.
    """

    cache: WriteBack
    home: Home | None  # None for a view

    @staticmethod
    def of(tensor: Tensor, cache: WriteBack, home: Home | None) -> "Backed":
        backed = tensor.as_subclass(Backed)
        backed.cache, backed.home = cache, home
        return backed

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter) and self.home is not None:
            return self.cache.maker(), (plain(self),)
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter) and self.home is not None:
            return self.cache.maker()(plain(self))
        return copy.deepcopy(plain(self), memo)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            attribute = func.__self__.__name__
            if (name, attribute) == ("__set__", "data"):  # The rows must stay where they are.
                return args[0].detach().copy_(args[1])
            name = "size" if attribute not in ("data", "T", "mT", "H", "mH", "real") else name
        with torch._C.DisableTorchFunctionSubclass():
            if name in _READ_NO_ROWS:
                return func(*args, **kwargs)
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Backed)]
            for operand in operands:
                operand.cache.write_back()
            versions = [operand._version for operand in operands]
            result = func(*args, **kwargs)
            for operand, version in zip(operands, versions, strict=True):
                if operand._version != version or name in _GIVE_THE_MEMORY:
                    operand.cache.forget_values()
            caches = {operand.untyped_storage().data_ptr(): operand.cache for operand in operands}

            def watched(tensor: Tensor) -> Tensor:
                if type(tensor) is not Tensor or tensor.layout != torch.strided:
                    return tensor
                cache = caches.get(tensor.untyped_storage().data_ptr())
                return tensor if cache is None else Backed.of(tensor, cache, None)

            return tree_map_only(Tensor, watched, result) if name != "tolist" else result


_READ_NO_ROWS = {
    "__hash__", "__len__", "dim", "element_size", "is_contiguous", "is_floating_point",
    "is_inference", "numel", "requires_grad_", "size", "stride",
}  # fmt: skip
_GIVE_THE_MEMORY = {"__array__", "__dlpack__", "data_ptr", "numpy", "storage", "untyped_storage"}


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, which is up to date until the table next trains."""
    if not isinstance(tensor, Backed):
        return tensor
    tensor.cache.write_back()
    with torch._C.DisableTorchFunctionSubclass():
        data = tensor.detach()
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
