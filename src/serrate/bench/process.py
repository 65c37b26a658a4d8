"""Work in a fresh process, whose memory is its own. Nothing here imports torch."""

import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Work = Callable[[], tuple[Any, object]]
"""Returns a small digest, to be checked, and all that it made, so that freeing it is not timed."""


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    digest: Any


def run_alone(function: Callable[..., T], *arguments: Any) -> T:
    """The process imports the function's module, and that counts towards its memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory_held(kind: Literal["VmHWM", "VmData"]) -> int:
    """On Linux, in bytes: the most that has been resident, or what has been allocated."""
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def usage_of(work: Work, warm_up: Work) -> Usage:
    """For `run_alone`: time `work`, once `warm_up` has done its imports and loaded kernels."""
    import resource

    warm_up()
    start = time.perf_counter()
    digest, _kept = work()
    seconds = time.perf_counter() - start
    if sys.platform == "linux":  # There, getrusage includes the parent's peak.
        return Usage(seconds, memory_held("VmHWM"), digest)
    return Usage(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, digest)
