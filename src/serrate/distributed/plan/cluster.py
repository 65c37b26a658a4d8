"""The machines that a plan is made for."""

import os
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from math import inf
from pathlib import Path

import torch

from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.storage import read_record

MOST_RANKS = 4096
_UNKNOWN_MEMORY = 10**15  # bytes, so that no table is refused
USABLE = 0.85  # Of a rank's memory; the rest is left to activations and the runtime.


@dataclass(frozen=True)
class Cluster:
    """Sizes are in bytes and rates in bytes a second, all for one rank.

    The default rates are round figures for hosts with H100 GPUs, NVLink and a 200 Gb/s link a GPU.
    """

    ranks: int
    ranks_per_host: int = 8
    memory: float = 80e9
    backing: float = 0  # Room for tables that lie behind a row cache, in host memory or in files.
    memory_bandwidth: float = 2000e9
    host_bandwidth: float = 300e9  # to the ranks on the same host
    network_bandwidth: float = 25e9  # to the others
    backing_bandwidth: float = 20e9
    latency: float = 30e-6  # seconds, of a small collective
    on_cpus: bool = False  # whether `memory` is the host's

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (0 < value < inf or (value == 0 and name in ("backing", "latency", "on_cpus"))):
                raise SerrateError(f"{name} is {value}, but must be a positive number.")
        if self.ranks > MOST_RANKS:
            raise SerrateError(f"cannot plan for {self.ranks} ranks: the limit is {MOST_RANKS}.")

    @classmethod
    def of_this_group(cls, device: torch.device, cache_folder: Path | None = None) -> "Cluster":
        """Describe the running ranks, all of which must call this.

        Only fixed sizes count, never free memory or timings, so that a plan repeats.
        """
        names = ranks.gather(host_name())
        neighbours = names.count(names[ranks.rank()])
        hosts = {len(list(run)) for _, run in groupby(names)}
        per_host = min(hosts) if len(hosts) == 1 else 1
        memory, backing = _host_memory() / neighbours, 0.0
        if device.type == "cuda":
            memory, backing = torch.cuda.get_device_properties(device).total_memory, memory
        if cache_folder is not None:
            cache_folder.mkdir(parents=True, exist_ok=True)
            backing = shutil.disk_usage(cache_folder).total / neighbours
        memory, backing = map(min, zip(*ranks.gather([memory, backing]), strict=True))
        if device.type == "cuda":
            return cls(len(names), per_host, memory, backing)
        return cls(len(names), per_host, memory, backing, 5e9, 2e9, 1e9, 0.5e9, 200e-6, True)

    def measured(self, path: str | Path) -> "Cluster":
        """This cluster with the rates in a `comms.json`, as `serrate bench comms` writes it."""
        record = read_record(Path(path), "benchmark", 1)
        try:
            rows = [
                row["figures"]
                for row in record["rows"]
                if row["case"].startswith("all-to-all") and row["contender"] == "alone"
            ]
            link = "network_bandwidth" if rows[0]["hosts"] > 1 else "host_bandwidth"
            rate = {link: max(row["busbw GB/s"] for row in rows) * 1e9}
            return replace(self, latency=min(row["p50 ms"] for row in rows) / 1e3, **rate)
        except (KeyError, IndexError, TypeError, AttributeError):
            raise SerrateError(
                f"{path} holds no all-to-all timings. Write it with `serrate bench comms --out`."
            ) from None

    @cached_property
    def hosts(self) -> list[tuple[int, ...]]:
        everyone = tuple(range(self.ranks))
        return [everyone[at : at + self.ranks_per_host] for at in everyone[:: self.ranks_per_host]]

    def seconds_to_spread(self, size: float) -> float:
        """How long a rank takes to send bytes that are meant for all ranks in equal parts."""
        near = min(self.ranks_per_host, self.ranks)
        slowness = (near - 1) / self.host_bandwidth + (self.ranks - near) / self.network_bandwidth
        return size / self.ranks * slowness


def host_name() -> str:
    """Under torchrun each launcher counts as a host, whatever its machine is called."""
    return os.environ.get("GROUP_RANK") or socket.gethostname()


def _host_memory() -> int:
    """The least of what the system says, where it says anything."""
    sizes = [_UNKNOWN_MEMORY]
    with suppress(AttributeError, OSError, ValueError):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_bytes()))
    return min(size for size in sizes if size > 0)
