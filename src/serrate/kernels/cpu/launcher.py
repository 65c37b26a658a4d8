"""Compiling kernels, and running jobs on torch's number of threads.

A kernel is `kernel(job, part, scratch) -> faults`, all int64. `job` is the address of a record
from `job_type`, and the kernel does one of that job's `parts`. Jobs of any mix of kernels
share a launch. No two parts write the same place, so the number of threads changes no result.
"""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.kernels import CACHE_LINE
from serrate.kernels.caching import cached_cfunc, cached_jit
from serrate.kernels.cpu.team import TEAM
from serrate.kernels.intrinsics import call, fetch_add, pointer, record
from serrate.kernels.memory import aligned_bytes

Kernel = Callable[[int, int, int], int]
Job = tuple[int, ...]  # the fields of a record that has only integers

SMALL = 1 << 15  # below about this many values, waking a second thread costs more than it saves

_KERNELS: list[Any] = []  # compiled code lives only as long as its Python object
_local = threading.local()


def record_type(integers: str, floats: str = "") -> np.dtype[np.void]:
    """A record with these fields, each list separated by spaces. Addresses are integers."""
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields)


def job_type(integers: str, floats: str = "") -> np.dtype[np.void]:
    """A record that begins with the address of its `kernel`, and its number of `parts`."""
    return record_type(f"kernel parts {integers}", floats)


# The threads' scratch follows it, past the pair of cache lines that a processor fetches together.
_QUEUE, _QUEUE_BYTES = record_type("faults tickets seats jobs count stride each"), 2 * CACHE_LINE
_FAULTS, _TICKETS, _SEATS = range(3)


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
    threads, each = thread_count(size), -(-scratch_bytes // CACHE_LINE) * CACHE_LINE
    queue, words = _scratch(_QUEUE_BYTES + threads * each), jobs.ravel().view(np.int64)
    _fill(queue, words, len(jobs), each, compiled(_work) if threads == 1 else 0)
    if threads > 1:
        TEAM.run(compiled(_work), queue, threads)
    return int(_local.queue[_FAULTS])


def thread_count(size: float) -> int:
    return 1 if size < SMALL else TEAM.size()


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def _scratch(size: int) -> int:
    """Kept between calls, as fresh memory would cost a page fault every 4 KB."""
    if getattr(_local, "size", -1) < size:
        _local.size = size + size // 4
        memory = aligned_bytes(_local.size)
        _local.queue, _local.start = memory[:_QUEUE_BYTES].view(np.int64), address(memory)
    return int(_local.start)


@cached_jit(nogil=True)
def _fill(address: int, words: Any, count: int, each: int, worker: int) -> None:
    """Fill the queue; and given a worker, empty it on this thread."""
    queue = record(address, _QUEUE)
    queue.faults = queue.tickets = queue.seats = 0
    queue.jobs, queue.count, queue.each = np.int64(words.ctypes.data), count, each
    queue.stride = 8 * len(words) // max(count, 1)
    if worker:
        call(worker, address, 0, 0)


def _work(address: int, _: int, __: int) -> int:
    """Take the next part until none is left, so that threads stay balanced whatever the sizes."""
    queue = record(address, _QUEUE)
    job, count, stride, before, faults = queue.jobs, queue.count, queue.stride, 0, 0
    scratch = address + _QUEUE_BYTES + fetch_add(address + 8 * _SEATS, 1) * queue.each
    ticket = fetch_add(address + 8 * _TICKETS, 1)
    for _ in range(count):
        header = pointer(job, np.int64)
        while ticket < before + header[1]:
            faults += call(header[0], job, ticket - before, scratch)
            ticket = fetch_add(address + 8 * _TICKETS, 1)
        before += header[1]
        job += stride
    fetch_add(address + 8 * _FAULTS, faults)
    return 0
