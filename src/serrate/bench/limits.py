"""What this machine can do at best, measured, so that a result can be given as a share of it.

Each is the fastest of several tries, is measured once a process, and uses torch's thread count.
"""

from dataclasses import dataclass
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from serrate.bench.timing import Step, measure

_BEYOND_CACHES = 1 << 29  # bytes
_LINE = 16  # words in a cache line


@dataclass(frozen=True)
class RowRates:
    """Rows a second, taken at random from memory that no cache can hold."""

    read: float
    rewrite: float  # read, changed and written back


@cache
def random_row_rates(row_bytes: int) -> RowRates:
    """The CPU's limit on rows of this size: one word of each line is touched, and nothing else."""
    width = -(-row_bytes // 4)
    words = _words()
    count, tries = min(1 << 19, (1 << 25) // row_bytes + 1), 4
    rows = np.random.default_rng(0).integers(len(words) // width, size=(2, tries + 1, count))
    starts = (rows * width).astype(np.uint64)
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    read = _fastest(lambda call: _read(words, starts[0, call], width), tries)
    rewrite = _fastest(lambda call: _rewrite(words, starts[1, call], width), tries)
    return RowRates(count / read, count / rewrite)


@cache
def copy_bandwidth(device: str = "cpu") -> float:
    """Bytes a second, counting both those read and those written, of one long copy."""
    source, target = torch.from_numpy(_words()).to(device).chunk(2)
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


def _words() -> NDArray[np.int32]:
    """Aligned to a cache line. NumPy asks Linux for huge pages, as Serrate's tables do."""
    raw = np.ones(_BEYOND_CACHES // 4 + _LINE, np.int32)
    return raw[-raw.ctypes.data % 64 // 4 :][: _BEYOND_CACHES // 4]


# No load waits for another, so the processor keeps as many in flight as it can.
@numba.njit(parallel=True, cache=True)  # type: ignore[untyped-decorator]
def _read(words: NDArray[np.int32], starts: NDArray[np.uint64], width: int) -> int:
    total = 0
    for i in numba.prange(len(starts)):
        word, last = starts[i], starts[i] + np.uint64(width - 1)
        while word < last:
            total += words[word]
            word += np.uint64(_LINE)
        total += words[last]
    return total


@numba.njit(parallel=True, cache=True)  # type: ignore[untyped-decorator]
def _rewrite(words: NDArray[np.int32], starts: NDArray[np.uint64], width: int) -> None:
    for i in numba.prange(len(starts)):
        word, last = starts[i], starts[i] + np.uint64(width - 1)
        while word < last:
            words[word] += 1
            word += np.uint64(_LINE)
        words[last] += 1
