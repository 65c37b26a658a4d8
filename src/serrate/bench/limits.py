"""What this machine can do at best, measured, so that a result can be given as a share of it.

Each is the fastest of several tries, is measured once a process, and uses torch's thread count.
"""

from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.bench.timing import Step, measure
from serrate.kernels import CACHE_LINE
from serrate.kernels.caching import cached_jit
from serrate.kernels.intrinsics import pointer, prefetch, prefetch_distance
from serrate.kernels.memory import addresses, allocate

_BEYOND_CACHES = 1 << 30  # bytes


@dataclass(frozen=True)
class RowRates:
    """Rows a second, taken at random from memory that no cache can hold."""

    read: float
    rewrite: float  # read, changed and written back


@cache
def random_row_rates(row_bytes: int) -> RowRates:
    """The CPU's limit on rows of this size: one byte of each line is touched, and nothing else."""
    buffer, tries = _buffer(), 4
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    count = threads * ((1 << 24) // max(row_bytes, CACHE_LINE) + 1)
    rows = np.random.default_rng(0).integers(len(buffer) // row_bytes, size=(2, tries + 1, count))
    first, second = addresses(buffer, of=[buffer.dtype])[0] + rows * row_bytes
    numba.set_num_threads(threads)
    read = _fastest(lambda call: _touch(first[call], row_bytes, False, threads), tries)
    rewrite = _fastest(lambda call: _touch(second[call], row_bytes, True, threads), tries)
    return RowRates(count / read, count / rewrite)


@cache
def copy_bandwidth(device: str = "cpu") -> float:
    """Bytes a second, counting both those read and those written, of one long copy."""
    source, target = _buffer().to(device).chunk(2)
    return 2 * source.nbytes / _fastest(lambda _: target.copy_(source), 4, device)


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


def _buffer() -> Tensor:
    """Allocated as tables are: aligned, and on huge pages."""
    return allocate([_BEYOND_CACHES], torch.uint8, torch.device("cpu")).fill_(1)


@cached_jit(parallel=True)
def _touch(rows: NDArray[np.int64], size: int, rewrite: bool, threads: int) -> int:
    """Read or change a byte in each line of the rows at these addresses, prefetching ahead."""
    total, ahead, share = 0, prefetch_distance(size), len(rows) // threads
    for thread in numba.prange(threads):
        own = rows[thread * share : (thread + 1) * share]
        for i in range(share):
            coming = own[min(i + ahead, share - 1)]
            for line in range(coming & -CACHE_LINE, coming + size, CACHE_LINE):
                prefetch(line, 1)
            for line in range(own[i] & -CACHE_LINE, own[i] + size, CACHE_LINE):
                if rewrite:
                    pointer(line, np.uint8)[0] += 1
                else:
                    total += int(pointer(line, np.uint8)[0])
    return total
