"""Running dense kernels on the CPU launcher's threads. Their work is always worth sharing out."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from serrate.kernels.cpu.launcher import address, compile_kernel, job_type, launch
from serrate.kernels.intrinsics import call, pointer, record

Kernel = Callable[[int, int, int], int]
Job = tuple[int, ...]  # a record of the launcher's, all of whose fields are integers

GROUP, BLOCK = 32, 256  # A block of rows is whole groups, and this many rows at most.
CHAIN = job_type("jobs count size")


def job(kernel: Kernel, parts: int, *fields: int) -> Job:
    return (_compiled(kernel), parts, *fields)


def run(jobs: Sequence[Job], scratch: int = 0) -> None:
    """Run jobs that do not depend on each other."""
    if jobs:
        launch(_table(jobs), np.inf if len(jobs) > 1 or jobs[0][1] > 1 else 0, scratch)


def block_rows(rows: int) -> int:
    """The rows in a block, such that threads get as many each; 0 if each would get too few.

    Every block copies all the weights, which a few rows would not repay.
    """
    threads = torch.get_num_threads()
    if rows < 2 * GROUP * threads:
        return 0
    blocks = math.ceil(rows / BLOCK / threads) * threads
    return math.ceil(rows / blocks / GROUP) * GROUP


def run_chain(jobs: Sequence[Job], rows: int, block: int, scratch: int = 0) -> None:
    """Run jobs in order, each of which reads only the same rows of what the earlier ones wrote.

    With a `block` their parts must go by blocks of that many rows. One thread then takes a block
    through all the jobs, while it is in the cache.
    """
    if not block:
        for step in jobs:
            run([step], scratch)
    elif jobs:
        table = _table(jobs)
        chain = job(_chain, math.ceil(rows / block), address(table), len(jobs), table.strides[0])
        run([chain], scratch)


def _table(jobs: Sequence[Job]) -> NDArray[np.int64]:
    longest = max(map(len, jobs))
    return np.array([fields + (0,) * (longest - len(fields)) for fields in jobs], np.int64)


def _chain(address: int, block: int, scratch: int) -> int:
    chain = record(address, CHAIN)
    for step in range(chain.jobs, chain.jobs + chain.count * chain.size, chain.size):
        header = pointer(step, np.int64)
        parts = header[1] // chain.parts
        for part in range(block * parts, (block + 1) * parts):
            call(header[0], step, part, scratch)
    return 0


@cache
def _compiled(kernel: Kernel) -> int:
    return compile_kernel(kernel, *(cell.cell_contents for cell in kernel.__closure__ or ()))
