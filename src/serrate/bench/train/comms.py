"""Collectives over a sweep of sizes, alone and beside lookups, with PARAM's figures."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from serrate.bench.report import Report
from serrate.bench.timing import Step, Timing, measure, stopwatch
from serrate.distributed import ranks
from serrate.distributed.launch import process_group
from serrate.distributed.plan.cluster import Cluster
from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.testing import Workload

LOOKUPS = Workload(tables=4, rows=100_000, width=64, batch=512, bag=10)
_MOST_BYTES = 1 << 32
_WARMUP = 2

# Each starts on a whole buffer, a spare of that size, and one rank's share of the spare.
COLLECTIVES: dict[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "all-to-all": lambda whole, spare, _: dist.all_to_all_single(spare, whole, async_op=True),
    "all-reduce": lambda whole, *_: dist.all_reduce(whole, async_op=True),
    "all-gather": lambda whole, _, part: dist.all_gather_into_tensor(whole, part, async_op=True),
    "reduce-scatter": lambda whole, _, part: dist.reduce_scatter_tensor(part, whole, async_op=True),
}


def sweep(smallest: int, largest: int) -> list[int]:
    if not 0 < smallest <= largest <= _MOST_BYTES:
        raise SerrateError(
            f"cannot sweep from {smallest} to {largest} bytes. Give rising sizes, up to 2^32."
        )
    return [size for power in range(17) if (size := smallest * 4**power) <= largest]


def time_collectives(sizes: Sequence[int], calls: int, device_name: str) -> Report:
    """Every rank calls this. A call takes as long as it does on the slowest rank."""
    world = ranks.world_size()
    if world < 2 or calls < 1:
        raise SerrateError("collectives need --workers 2 or more, and --calls 1 or more.")
    # Two of the collectives have newer names, which older releases of torch lack.
    quiet = warnings.catch_warnings(action="ignore", category=FutureWarning)
    with process_group(device_name) as device, quiet:
        hosts = len(Cluster.of_this_group(device).hosts)
        tables = EmbeddingBagCollection(LOOKUPS.configs(), device=device).requires_grad_(False)
        features = LOOKUPS.requests(1)[0].to(device)
        lookup = measure(lambda _: tables(features), device=device).median
        title = f"Collectives on {world} ranks, {hosts} host(s), {dist.get_backend()}"
        report = Report("comms", title, str(device), plotted="busbw GB/s")
        report.note(
            f"Beside lookups, each collective overlaps one lookup of {LOOKUPS}, which alone takes"
            f" {lookup * 1e3:.3g} ms; the time is that of both."
        )

        def exchange(start: Callable[[], Any], beside_lookups: bool, _: int) -> None:
            work = start()
            if beside_lookups:
                tables(features)
            work.wait()

        for (name, collective), size in product(COLLECTIVES.items(), sizes):
            whole = torch.zeros(max(1, size // 4 // world) * world, device=device)
            spare = torch.zeros_like(whole)
            start = partial(collective, whole, spare, spare[: len(whole) // world])
            for contender, beside_lookups in (("alone", False), ("beside lookups", True)):
                timing = _on_slowest_rank(partial(exchange, start, beside_lookups), calls, device)
                figures = _figures(name, timing, whole.nbytes, world)
                report.add(f"{name} {size:,} B", contender, None, figures | {"hosts": hosts})
    return report


def _on_slowest_rank(step: Step, calls: int, device: torch.device) -> Timing:
    seconds = []
    for call in range(_WARMUP + calls):
        dist.all_reduce(torch.zeros(1, device=device))  # Line the ranks up.
        seconds.append(stopwatch(step, call, device))
    return Timing([max(each) for each in zip(*ranks.gather(seconds[_WARMUP:]), strict=True)])


def _figures(collective: str, timing: Timing, size: int, world: int) -> dict[str, float]:
    # The bytes that cross each rank's link, for each byte of the buffer.
    factor = (2 if collective == "all-reduce" else 1) * (world - 1) / world
    rate = size / timing.median / 1e9
    return {
        "p50 ms": timing.median * 1e3,
        "p95 ms": timing.percentile(95) * 1e3,
        "algbw GB/s": rate,
        "busbw GB/s": rate * factor,
    }
