"""`serrate bench comms`: the collectives that sharded training rests on."""

from pathlib import Path
from typing import Annotated

from typer import Option


def bench_comms(
    workers: Annotated[int, Option(help="Local ranks to start, unless under torchrun.")] = 2,
    smallest: Annotated[int, Option(help="The first size, in bytes a rank.")] = 1024,
    largest: Annotated[int, Option(help="The last; each is four times the one before.")] = 1 << 24,
    calls: Annotated[int, Option(help="Timed calls of each collective at each size.")] = 20,
    device: Annotated[str, Option(help="auto, cpu (gloo) or cuda (NCCL).")] = "auto",
    out: Annotated[Path | None, Option(help="Write comms.json and comms.png here.")] = None,
) -> None:
    """Time all-to-all, all-reduce, all-gather and reduce-scatter, alone and beside lookups."""
    from serrate.bench.train.comms import sweep, time_collectives
    from serrate.distributed.launch import run_ranks

    report = run_ranks(
        time_collectives, workers, sweep(smallest, largest), calls, device, device=device
    )
    if report:
        report.publish(out)
