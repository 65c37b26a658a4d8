"""One contender reading one log, in a process of its own, so that its peak memory is its own.

Run as `python -m serrate.bench.data.readers CONTENDER LOG WARM_UP CACHE`. It prints the seconds,
the peak bytes and the rows.
"""

import resource
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from serrate.bench.data.log import COUNTS
from serrate.bench.memory import memory_held

if TYPE_CHECKING:
    from serrate.data.preparation import Prepared


def encode(log: Path, cache: Path) -> "Prepared":
    from serrate.data import DataSettings, prepare

    return prepare(log, data=DataSettings(label=["c0"]), cache=cache)


def read_with_serrate(log: Path, cache: Path) -> tuple[int, object]:
    prepared = encode(log, cache)
    return prepared.summary.train_rows + prepared.summary.valid_rows, prepared


def read_with_pandas(log: Path, cache: Path) -> tuple[int, object]:
    import pandas

    frame = pandas.read_csv(log, sep="\t", header=None)
    codes = [pandas.factorize(frame[name]) for name in frame.columns[1 + COUNTS :]]
    return len(frame), (frame, codes)


READERS = {"serrate": read_with_serrate, "pandas": read_with_pandas}


def peak_memory() -> int:
    if sys.platform == "linux":  # There, getrusage includes the parent's peak.
        return memory_held("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    read, (log, warm_up, cache) = READERS[sys.argv[1]], map(Path, sys.argv[2:])
    read(warm_up, cache / "warm-up")  # Imports, and loads or compiles kernels.
    start = time.perf_counter()
    rows, result = read(log, cache)  # The result is kept, so that freeing it is not timed.
    print(time.perf_counter() - start, peak_memory(), rows)
