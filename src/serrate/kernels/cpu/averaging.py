"""The moving average's update of float32 rows in host memory, in one pass."""

import math
from typing import Any

import numpy as np

from serrate.kernels.caching import cached_jit


@cached_jit(nogil=True)
def catch_up(weight: Any, places: Any, average: Any, clocks: Any, rows: Any, clock: float) -> None:
    # A loop of its own, so that its cache misses overlap.
    elapsed = np.empty(len(rows))
    for at, row in enumerate(rows):
        elapsed[at] = clock - clocks[row]
        clocks[row] = clock
    for at, row in enumerate(rows):
        if elapsed[at]:
            kept = np.float32(math.exp(elapsed[at]))
            weights, averages = weight[places[at]], average[row]
            for column in range(len(weights)):
                averages[column] = weights[column] + kept * (averages[column] - weights[column])
