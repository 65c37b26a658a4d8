"""Copies of many narrow float32 blocks in host memory, in one pass over their rows.

Memory's bandwidth sets the pace. A store that bypasses the cache does not first read its line,
which spares a third of the traffic.
"""

from collections.abc import Sequence

import numpy as np

from serrate.kernels import CACHE_LINE
from serrate.kernels.cpu.formats import drain, load, store, stream
from serrate.kernels.cpu.launcher import address, compiled, job_type, launch
from serrate.kernels.intrinsics import pointer, prefetch, record

# The address and stride of the source, those of the destination, and the width, all in bytes.
Copy = tuple[int, int, int, int, int]

JOB = job_type("rows copies count scaled", "scale")
_ROWS_A_PART, _ROWS_AHEAD = 32, 8


def copy_blocks(copies: Sequence[Copy], rows: int, scaled: int = 0, scale: float = 1.0) -> None:
    """Copy `rows` rows for each of `copies`, multiplying the first `scaled` of them by `scale`."""
    table = np.array(copies, np.int64).reshape(-1, 5)
    parts = -(-rows // _ROWS_A_PART)
    job = compiled(_copy), parts, rows, address(table), len(table), scaled, scale
    launch(np.array([job], JOB), rows * int(table[:, 4].sum()) / 4)


def _copy(address: int, part: int, scratch: int) -> int:
    job = record(address, JOB)
    first, end = part * _ROWS_A_PART, min((part + 1) * _ROWS_A_PART, job.rows)
    for number in range(job.count):
        block = pointer(job.copies + number * 40, np.int64)
        scale = np.float32(job.scale if number < job.scaled else 1)
        start, stride, place, step, width = block[0], block[1], block[2], block[3], block[4]
        for row in range(first, end):
            source, target = start + row * stride, place + row * step
            last = source + width
            while source + CACHE_LINE <= last:
                prefetch(source + _ROWS_AHEAD * stride, CACHE_LINE)
                line = load(source, 16) * scale
                if target % CACHE_LINE:
                    store(target, line)
                else:
                    stream(target, line)
                source, target = source + CACHE_LINE, target + CACHE_LINE
            for at in range(0, last - source, 4):
                store(target + at, load(source + at, 1) * scale)
    drain()
    return 0
