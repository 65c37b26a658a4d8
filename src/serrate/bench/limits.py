"""What this machine can do at best, measured, so that a result can be given as a share of it.

Each is the fastest of several tries.
"""

import time
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.bench.timing import Step, measure
from serrate.kernels import CACHE_LINE
from serrate.kernels.cpu.formats import drain, stream
from serrate.kernels.cpu.launcher import address, compiled, job_type, launch, thread_count
from serrate.kernels.cpu.team import TEAM
from serrate.kernels.cpu.vectors import zeros
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import ROW_TYPES, addresses, allocate

_TOUCH = job_type("lines count ahead way")
_READ, _REWRITE, _STREAM = range(3)
_TRIES = 4


def least_seconds(
    tables: Sequence[Tensor], rows: Sequence[Tensor], streamed: int, rewrites: bool
) -> float:
    """The least time in which to read these distinct rows, with `rewrites` then to write them too,
    and to pass over `streamed` further bytes.

    Real work cannot be faster. Here nothing is computed, rows come in order, all that the caches
    can hold of them is there already, and the longer of the two kinds of traffic hides the other.
    """
    device = tables[0].device
    sizes = [table.shape[1] * table.itemsize for table in tables]
    if device.type != "cpu":
        touched = sum(len(own) * size for own, size in zip(rows, sizes, strict=True))
        moved = max(streamed, touched * (3 if rewrites else 1))
        source, target = torch.zeros(2, moved // 2, dtype=torch.uint8, device=device)
        return _fastest(lambda _: target.copy_(source), _TRIES, str(device))
    lines = []
    for start, own, size in zip(addresses(*tables, of=ROW_TYPES), rows, sizes, strict=True):
        within = np.array([*range(0, size, CACHE_LINE), size - 1])
        places = (start + own.sort().values.numpy()[:, None] * size + within).ravel()
        lines.append(places[np.diff(places // CACHE_LINE, prepend=0) != 0])
    spare = allocate([streamed + 2 * CACHE_LINE], torch.uint8, device).fill_(1)
    first = addresses(spare, of=ROW_TYPES)[0] + CACHE_LINE & -CACHE_LINE
    in_stream = first + np.arange(0, streamed, CACHE_LINE)
    in_rows = np.concatenate(lines)
    # The second pass runs backwards, to start with the rows that are still cached.
    passes = [(in_rows, _READ), (in_rows[::-1].copy(), _REWRITE)][: 1 + rewrites]
    return max(min(_sweep([(in_stream, way)]) for way in (_READ, _STREAM)), _sweep(passes))


def serial_share(step: Step, calls: range) -> float:
    """The share of these calls' time that lies outside the kernels' launches on several threads."""
    run: Callable[..., None] = TEAM.run
    marks: list[float] = []

    def timed(*arguments: int) -> None:
        marks.append(-time.perf_counter())
        run(*arguments)
        marks.append(time.perf_counter())

    shares = []
    vars(TEAM)["run"] = timed
    try:
        for call in calls:
            marks.clear()
            start = time.perf_counter()
            step(call)
            shares.append(1 - sum(marks) / (time.perf_counter() - start))
    finally:
        del vars(TEAM)["run"]
    return float(np.median(shares))


@cache
def matrix_product_rate(dtype: torch.dtype = torch.float32, device: str = "cpu") -> float:
    """FLOP/s of a large product, by the fastest route that torch has."""
    size = 1024 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device).to(dtype)
    routes: list[Step] = [lambda _: left @ right.T]
    if device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        packed = left.to_mkldnn(), right.to_mkldnn()
        routes.append(lambda _: torch.nn.functional.linear(*packed))
    return 2 * size**3 / min(_fastest(route, 5, device) for route in routes)


def _fastest(step: Step, tries: int, device: str = "cpu") -> float:
    return min(measure(step, calls=tries, device=device).seconds)


def _sweep(passes: Sequence[tuple[NDArray[np.int64], int]]) -> float:
    """Seconds to touch the line at each address of these lists, in each list's way."""
    seconds = []
    for size, ahead in ((0, 64), (np.inf, 0), (np.inf, 24), (np.inf, 64), (np.inf, 256)):
        parts = 4 * thread_count(size)
        jobs = [
            np.array([(compiled(_touch), parts, address(lines), len(lines), ahead, way)], _TOUCH)
            for lines, way in passes
        ]
        seconds.append(_fastest(lambda _: [launch(job, size) for job in jobs], _TRIES))  # noqa: B023
    return min(seconds)


def _touch(address: int, part: int, scratch: int) -> int:
    job = record(address, _TOUCH)
    lines, ahead, zero, total = pointer(job.lines, np.int64), job.ahead, job.count >> 62, 0
    start, end = job.count * part // job.parts, job.count * (part + 1) // job.parts
    for at in range(start, end):
        if job.way == _STREAM:
            stream(lines[at], zeros(16))
            continue
        if ahead:
            prefetch(lines[min(at + ahead, end - 1)], 1)
        byte = pointer(lines[at], np.uint8)
        total += int(byte[0])
        if job.way == _REWRITE:
            byte[0] ^= zero  # The compiler cannot tell that this changes nothing.
    drain()
    return total
