"""The threads that run a launch: torch's own, so that two pools never fight over the cores.

OpenMP's threads spin for some milliseconds before they sleep. That saves waking them while the
cores are free, and wastes the cores when other work wants them. GNU's runtime hardly spins while it
has more threads than there are cores, so we park some whenever launches are kept waiting.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from time import perf_counter, sleep, thread_time

import numba
import torch

from serrate.cores import usable_cores

_WINDOW = 0.2  # seconds of launches over which waiting is judged, so that a passing job is no cause
_KEPT_WAITING = 0.7  # A thread that ran for less than this share of them had to leave its core.
_PARKED = 5.0  # seconds after which spinning is tried again
_MEMBER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Team:
    def __init__(self) -> None:
        self._most: int = numba.config.NUMBA_NUM_THREADS
        self._elapsed = self._running = 0.0
        self._parked: threading.Thread | None = None
        # torch follows the affinity, but not a quota.
        if "OMP_NUM_THREADS" not in os.environ and usable_cores() < self._most:
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        if hasattr(os, "register_at_fork"):  # A child would wait for threads that it does not have.
            os.register_at_fork(after_in_child=lambda: setattr(self, "_most", 1))

    def size(self) -> int:
        return min(torch.get_num_threads(), self._most)

    def run(self, function: int, argument: int, threads: int) -> None:
        """Call the C function at this address on up to so many threads, this one among them."""
        if (parallel := _openmp()) is None:
            others = [_plain_pool().submit(_MEMBER(function), argument) for _ in range(threads - 1)]
            try:
                _MEMBER(function)(argument)
            finally:
                for other in others:
                    other.cancel() or other.result()
            return
        elapsed, running = perf_counter(), thread_time()
        parallel(function, argument, threads, 0)
        self._running += thread_time() - running
        self._elapsed += perf_counter() - elapsed
        if self._elapsed > _WINDOW:
            if self._running < _KEPT_WAITING * self._elapsed and not self.makes_way():
                self._parked = threading.Thread(target=_park, args=[parallel], daemon=True)
                self._parked.start()
            self._elapsed = self._running = 0.0

    def makes_way(self) -> bool:
        return self._parked is not None and self._parked.is_alive()


def _park(parallel: Callable[..., None]) -> None:
    """A thread's team lives as long as it does. Each member here only frees a null pointer."""
    parallel(ctypes.CDLL(None).free, None, numba.config.NUMBA_DEFAULT_NUM_THREADS + 1, 0)
    sleep(_PARKED)


def work_alone() -> None:
    """Keep this thread's torch operators to itself: a second team would stop the first spinning."""
    torch.get_num_threads()  # A thread's first call sets its number to the process's.
    for name in "omp_set_num_threads", "MKL_Set_Num_Threads_Local":
        if set_threads := _in_torch(name, ctypes.c_int):
            set_threads(1)


@cache
def _openmp() -> Callable[..., None] | None:
    """What `#pragma omp parallel` calls."""
    address, number = ctypes.c_void_p, ctypes.c_uint
    return _in_torch("GOMP_parallel", address, address, number, number)


@cache
def _in_torch(name: str, *arguments: type) -> Callable[..., None] | None:
    """A C function of torch's library, on Linux."""
    library = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
    try:
        function = ctypes.CDLL(str(library))[name]
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = arguments, None
    return function


@cache
def _plain_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "serrate-kernels")


TEAM = Team()
