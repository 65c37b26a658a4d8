"""How many cores this process may use."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """Those of its affinity, or as many as its CPU quota keeps busy if those are fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(cores or 1, quota_in_cores()))


def follow_quota() -> None:
    """Size the pools of torch, Arrow and BLAS, which know of affinity alone, before they load."""
    if quota_in_cores() == usable_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))


@cache
def quota_in_cores(root: Path = Path("/")) -> float:
    """The least quota of this process's cgroups and those above them, rounded up; or infinity."""
    mount, groups, quotas = root / "sys/fs/cgroup", [], [math.inf]
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text("utf-8").splitlines()
    for _, controllers, path in (line.split(":", 2) for line in groups):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A container may see its own group at the mount, under the name that it has on the host.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with suppress(OSError, ValueError):  # With no limit, the quota reads "max" or -1.
                texts = [(mount / controllers / group / name).read_text("ascii") for name in names]
                quota, period = map(int, " ".join(texts).split())
                quotas += [math.ceil(quota / period)] * (quota > 0)
    return min(quotas)
