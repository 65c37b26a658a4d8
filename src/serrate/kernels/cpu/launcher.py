"""Compiling kernels, and running jobs on torch's number of threads.

A kernel is `kernel(job, part, scratch) -> faults`, all int64. `job` is the address of a record
from `job_type`, and the kernel does one of that job's `parts`. Jobs of any mix of kernels
share a launch. No two parts write the same place, so the number of threads changes no result.
"""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from serrate.kernels import CACHE_LINE
from serrate.kernels.caching import cached_cfunc, cached_jit
from serrate.kernels.intrinsics import call, fetch_add, pointer
from serrate.kernels.memory import aligned_bytes

Kernel = Callable[[int, int, int], int]
Job = tuple[int, ...]  # the fields of a record that has only integers

SMALL = 1 << 15  # below about this many values, waking a second thread costs more than it saves

_KERNELS: list[Any] = []  # compiled code lives only as long as its Python object
_pool = threading.Lock()
_local = threading.local()


def record_type(integers: str, floats: str = "") -> np.dtype[np.void]:
    """A record with these fields, each list separated by spaces. Addresses are integers."""
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields)


def job_type(integers: str, floats: str = "") -> np.dtype[np.void]:
    """A record that begins with the address of its `kernel`, and its number of `parts`."""
    return record_type(f"kernel parts {integers}", floats)


def compile_kernel(kernel: Kernel, *variant: object) -> int:
    """Compile `kernel`, or load it from Numba's cache, and give its address.

    `variant` must tell apart every closure made from the same text.
    """
    _KERNELS.append(function := cached_cfunc("int64(int64, int64, int64)", kernel, *variant))
    return int(function.address)


@cache
def compiled(kernel: Kernel) -> int:
    """The address of a kernel that is no closure, or a closure over numbers alone."""
    return compile_kernel(kernel, *(cell.cell_contents for cell in kernel.__closure__ or ()))


def job(kernel: Kernel, parts: int, *fields: int) -> Job:
    return (compiled(kernel), parts, *fields)


def run(jobs: Sequence[Job], scratch_bytes: int = 0) -> None:
    """Launch independent jobs whose parts are each worth a thread."""
    if jobs:
        launch(job_table(jobs), np.inf if len(jobs) > 1 or jobs[0][1] > 1 else 0, scratch_bytes)


def job_table(jobs: Sequence[Job]) -> NDArray[np.int64]:
    longest = max(map(len, jobs))
    return np.array([fields + (0,) * (longest - len(fields)) for fields in jobs], np.int64)


def launch(jobs: NDArray[Any], size: float, scratch_bytes: int = 0) -> int:
    """Run every part of `jobs`, in their order, and give the sum of what the parts returned.

    They are records, or rows of int64. `size` is roughly how many values they move. Each thread
    gets `scratch_bytes` of its own.
    """
    threads = thread_count(size)
    # Numba's fallback threading layer must not be entered twice, so a second caller runs alone.
    if threads > 1 and not _pool.acquire(blocking=False):
        threads = 1
    try:
        each = -(-scratch_bytes // CACHE_LINE) * CACHE_LINE
        counters = np.zeros(2, np.int64)  # parts handed out, and faults
        arguments = jobs.ravel().view(np.int64), len(jobs), counters, _scratch(threads * each)
        if threads == 1:
            _work(*arguments)
        else:
            _size_pool(threads)
            _work_in_parallel(*arguments, each, threads)
        return int(counters[1])
    finally:
        if threads > 1:
            _pool.release()


def thread_count(size: float) -> int:
    return 1 if size < SMALL else int(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _size_pool(threads: int) -> None:
    if getattr(_local, "threads", None) != threads:
        # Where both use one OpenMP, starting Numba's pool overwrites torch's thread count.
        theirs = torch.get_num_threads()
        numba.set_num_threads(threads)
        if torch.get_num_threads() != theirs:
            torch.set_num_threads(theirs)
        _local.threads = threads
        _close_pool_to_forks()


@cache
def _close_pool_to_forks() -> None:
    """A forked child has none of the pool's threads, and Numba would end it for asking."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def _scratch(size: int) -> int:
    """Kept between calls, as fresh memory would cost a page fault every 4 KB."""
    if getattr(_local, "size", -1) < size:
        _local.size = size + size // 4
        _local.buffer = aligned_bytes(_local.size + 1)  # An empty slice would not be aligned.
        _local.start = address(_local.buffer)
    return int(_local.start)


@cached_jit(nogil=True)
def _work(words: Any, count: int, counters: Any, scratch: int) -> None:
    """Take the next part until none is left, so that threads stay balanced whatever the sizes."""
    next_part, faults = np.int64(counters.ctypes.data), 0
    job, before, ticket = np.int64(words.ctypes.data), 0, fetch_add(next_part, 1)
    for _ in range(count):
        header = pointer(job, np.int64)
        while ticket < before + header[1]:
            faults += call(header[0], job, ticket - before, scratch)
            ticket = fetch_add(next_part, 1)
        before += header[1]
        job += len(words) // count * 8
    fetch_add(next_part + 8, faults)


@cached_jit(nogil=True, parallel=True)
def _work_in_parallel(
    words: Any, count: int, counters: Any, scratch: int, each: int, threads: int
) -> None:
    for thread in numba.prange(threads):
        _work(words, count, counters, scratch + np.int64(thread) * each)
