"""Running one dense kernel on the CPU launcher's threads."""

from collections.abc import Callable
from functools import cache

import numpy as np

from serrate.kernels.cpu.launcher import compile_kernel, launch

Kernel = Callable[[int, int, int], int]


def run(
    kernel: Kernel, job: np.dtype[np.void], parts: int, *fields: float, scratch: int = 0
) -> None:
    """Work that reaches a dense kernel is always large enough to share out."""
    launch(
        np.array([(_compiled(kernel), parts, *fields)], job), np.inf if parts > 1 else 0, scratch
    )


@cache
def _compiled(kernel: Kernel) -> int:
    return compile_kernel(kernel)
