"""Memory for kernels: allocating it, and the one gate through which its address reaches them."""

import ctypes
import math
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import add, lt
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels import CACHE_LINE

HUGE = 4 << 20  # from this size up, NumPy asks Linux for huge pages
_PACKED = 1 << 18  # and from this size up, smaller tensors are packed into such pages
_SMALLEST, _LARGEST = 1 << 15, 1 << 24  # values in a block worth keeping
_KEPT = 1 << 24  # values kept in the free blocks of each size
_CPU = torch.device("cpu")
_PLAIN = {Tensor, torch.nn.Parameter}

FLOAT32, INT64 = frozenset([torch.float32]), frozenset([torch.int64])
FLOATS = FLOAT32 | {torch.float16, torch.bfloat16}
ROW_TYPES = FLOATS | {torch.uint8}

_free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
_lent: dict[int, tuple[NDArray[np.float32], object]] = {}  # by the id of the view's weak reference


class Unaddressable(SerrateError):
    """No kernel may take this tensor's address. A caller that has a plain path takes that."""


def addresses(
    *tensors: Tensor | None,
    of: Collection[torch.dtype] = FLOAT32 | INT64,
    on: torch.device | None = None,
    strided: bool = False,
) -> list[int]:
    """The way by which a tensor's address reaches a kernel; 0 for None.

    Each must have memory, be of one of the types `of`, lie on the device `on` (by default the CPU),
    and be contiguous, unless the kernel is told its strides. The caller checks that their shapes
    agree, and keeps them alive until the kernel has run.
    """
    found = []
    for tensor in tensors:
        if tensor is None:
            found.append(0)
        elif (
            tensor.dtype in of
            and (tensor.is_cpu if on is None else tensor.device == on)
            and (address := _address(tensor, strided)) is not None
        ):
            found.append(address)
        else:
            refuse_freed(tensor)
            raise Unaddressable(
                f"a kernel needs an ordinary{'' if strided else ', contiguous'} tensor of"
                f" {' or '.join(sorted(map(str, of)))} on {on or _CPU}, but got a"
                f" {type(tensor).__name__} of {tensor.dtype} and shape {tuple(tensor.shape)} on"
                f" {tensor.device}. Convert it, or copy it into a new tensor."
            )
    return found


class Snapshot:
    """All that the gate and the kernels go by, of tensors that have passed it.

    While it `matches` the tensors at hand, the addresses and shapes taken then still hold. It keeps
    none of their memory alive.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._types = list(map(type, tensors))
        # A class that watches its methods would take these questions for uses.
        plain = all(k in _PLAIN or getattr(k, "plain_memory", False) for k in set(self._types))
        self._facts = _facts(tensors) if plain else None

    def matches(self, tensors: Sequence[Any]) -> bool:
        try:
            alike = self._facts is not None and list(map(type, tensors)) == self._types
            return alike and _facts(tensors) == self._facts
        except RuntimeError:  # One has no storage.
            return False


def _facts(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [
        (
            tensor.data_ptr(),
            tensor.shape,
            tensor.dtype,
            tensor.is_contiguous(),
            tensor.is_neg(),
            tensor.storage_offset(),
            tensor.untyped_storage().nbytes(),
        )
        for tensor in tensors
    ]


def has_memory(tensor: Tensor) -> bool:
    """Whether its values lie in memory, as they read.

    Those of a sparse, batched, fake or distributed tensor do not, nor those of a negative view or
    of the zeros that are the gradient of `sgn`.
    """
    return _address(tensor, True) is not None


def plain_floats(tensor: Tensor) -> bool:
    """Whether a kernel may take its address as that of float32 values, side by side."""
    return tensor.dtype is torch.float32 and _address(tensor, False) is not None


def addressable(tensor: Tensor) -> Tensor:
    """Contiguous, and in memory if a copy can make it so."""
    if _address(tensor, False) is not None:
        return tensor
    refuse_freed(tensor)
    return tensor.to_dense().clone(memory_format=torch.contiguous_format)


def is_intercepted(tensor: Tensor) -> bool:
    """Whether its class runs every operator itself, as fake and distributed tensors do.

    One that only watches them, over memory of its own, says so with `plain_memory = True`.
    """
    kind = type(tensor)
    if kind in _PLAIN or getattr(kind, "plain_memory", False):
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def refuse_freed(*tensors: Tensor | None) -> None:
    """Raise if one's storage has been shrunk under it. torch's own operators would crash."""
    for tensor in tensors:
        if tensor is None or has_memory(tensor) or tensor.is_meta or is_intercepted(tensor):
            continue
        try:
            storage, needed = tensor.untyped_storage(), _end(tensor)
        except RuntimeError:  # It is of a kind that has no storage.
            continue
        # The zeros that `sgn` gives have no memory either, but cannot be resized.
        if storage.nbytes() < needed and storage.resizable():
            raise SerrateError(
                f"a tensor of shape {tuple(tensor.shape)} has only {storage.nbytes()} bytes of"
                " storage, as after untyped_storage().resize_(). Give it its memory back."
            )


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether two of them may share memory, and so cannot be written in one launch."""
    real = [t for t in tensors if type(t) in _PLAIN or not is_intercepted(t)]
    starts = [tensor.data_ptr() for tensor in real]
    ends = sorted(map(add, starts, [tensor.nbytes for tensor in real]))
    return any(map(lt, sorted(starts)[1:], ends))


def _address(tensor: Tensor, strided: bool) -> int | None:
    try:
        if (type(tensor) not in _PLAIN and is_intercepted(tensor)) or tensor.is_neg():
            return None
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        start, size = storage.data_ptr(), storage.nbytes()
        if tensor.is_contiguous():
            fits = (start != 0 and address + tensor.nbytes <= start + size) or not tensor.nbytes
        else:
            fits = strided and start != 0 and _end(tensor) <= size
    except RuntimeError:  # It has no storage, or no strides.
        return None
    return address if fits else None


def _end(tensor: Tensor) -> int:
    """How many bytes of its storage it needs."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.numel() and (int(tensor.storage_offset()) + last + 1) * tensor.itemsize


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised, and starting on a cache line."""
    raw = np.empty(size + CACHE_LINE, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE :][:size]


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but on huge pages, where reading a random row seldom misses the TLB."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _PACKED:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = aligned_bytes(size) if size >= HUGE else _SLAB.take(size)
    return torch.frombuffer(memory, dtype=dtype).view(tuple(shape)).detach()


class _Slab:
    """Huge pages that small tables share. They are freed with the last of those."""

    def __init__(self) -> None:
        self._memory: Callable[[], NDArray[np.uint8] | None] = lambda: None
        self._used, self._lock = 0, threading.Lock()

    def take(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            memory = self._memory()
            if memory is None or self._used + size + CACHE_LINE > len(memory):
                memory = np.empty(8 * HUGE, np.uint8)
                self._memory, self._used = weakref.ref(memory), 0
            start = self._used + -(memory.ctypes.data + self._used) % CACHE_LINE
            self._used = start + size
        return memory[start : start + size]


_SLAB = _Slab()


def new_floats(*shape: int) -> Tensor:
    """An uninitialised float32 tensor, whose memory comes back once its last view is gone.

    The C library hands blocks of this size back to the system when they are freed, so that each
    step would otherwise fault in every page of every activation anew.
    """
    count = math.prod(shape)
    if not _SMALLEST < count <= _LARGEST:
        return torch.empty(shape, dtype=torch.float32, device=_CPU)
    return _lend(count, shape, np.float32)


def _lend(count: int, shape: Sequence[int], dtype: type) -> Tensor:
    """A tensor on `count` floats' worth of a block that is kept."""
    size = 1 << (count - 1).bit_length()  # Few sizes; pages past `count` stay untouched.
    try:
        block = _free[size].pop()
    except IndexError:
        block = aligned_bytes(4 * size).view(np.float32)
    view = np.ndarray(shape, dtype, block)
    watch = weakref.ref(view, _release)
    _lent[id(watch)] = block, watch
    return torch.from_numpy(view)


def keep_freed_blocks() -> None:
    """Spare torch's own temporaries those page faults too.

    Once glibc has freed a block of up to 32 MB, it keeps smaller ones in its heap. No page of this
    one is touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device=_CPU)


def drop_free_blocks() -> None:
    """Give back what `new_floats` keeps for its next calls."""
    _free.clear()


def trim_heap() -> None:
    """Have glibc give back the pages of what has been freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def new_integers(count: int, dtype: torch.dtype) -> Tensor:
    """As `new_floats`, for a list of int32 or int64."""
    floats = count * dtype.itemsize // 4
    if not _SMALLEST < floats <= _LARGEST:
        return torch.empty(count, dtype=dtype, device=_CPU)
    return _lend(floats, (count,), np.int64 if dtype is torch.int64 else np.int32)


def copied_ids(ids: Tensor) -> Tensor:
    """A contiguous int64 copy."""
    if ids.numel() > _SMALLEST // 2 and type(ids) is Tensor and ids.is_cpu and ids.ndim == 1:
        return new_integers(len(ids), torch.int64).copy_(ids)
    return (ids.clone() if ids.dtype is torch.int64 else ids.long()).contiguous()


def _release(watch: object) -> None:
    block, _ = _lent.pop(id(watch))
    if len(_free[block.size]) * block.size < _KEPT:
        _free[block.size].append(block)
