"""`serrate plan`: where tables would go on a cluster, without allocating any."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from serrate.errors import SerrateError

_MLPERF_DENSE = 16e6


def plan(
    ranks: Annotated[
        int, Option("--ranks", "--devices", help="How many devices, a rank each.")
    ] = 8,
    table: Annotated[
        list[str] | None,
        Option(help="NAME:ROWS:WIDTH[:IDS_A_BAG], as item:1e8:64:20. Repeat it for each table."),
    ] = None,
    mlperf: Annotated[bool, Option("--mlperf", help="Plan MLPerf's 26 tables.")] = False,
    per_host: Annotated[int, Option(help="How many ranks share a host.")] = 8,
    memory: Annotated[float, Option(help="GB on each device.")] = 80,
    backing: Annotated[float, Option(help="GB a rank for tables behind a row cache.")] = 0,
    memory_bandwidth: Annotated[float, Option(help="GB/s of a device's memory.")] = 2000,
    host_bandwidth: Annotated[float, Option(help="GB/s to the ranks on the same host.")] = 300,
    network_bandwidth: Annotated[float, Option(help="GB/s a rank to other hosts.")] = 25,
    comms: Annotated[
        Path | None, Option(help="Take the link's rates from `serrate bench comms`'s comms.json.")
    ] = None,
    batch_size: Annotated[int, Option(help="Rows a step, over all ranks.")] = 65536,
    optimizer: Annotated[str, Option(help="The tables' optimizer.")] = "RowWiseAdagrad",
    average: Annotated[
        bool, Option(help="Count the moving average of the weights, which train keeps by default.")
    ] = True,
    dense: Annotated[
        float | None, Option(help="Parameters outside the tables; with --mlperf, 16 million.")
    ] = None,
    half: Annotated[bool, Option("--half", help="Store the tables in 16 bits.")] = False,
    shard: Annotated[
        list[str] | None,
        Option(help="Fix a kind: item=row_wise, item=table_wise:3, or row_wise for all."),
    ] = None,
) -> None:
    """Estimate where tables would go on a cluster, and the load on each rank."""
    from serrate.distributed.plan.cluster import Cluster
    from serrate.distributed.plan.placement import TableShape
    from serrate.distributed.plan.planner import plan_tables
    from serrate.testing.workload import MLPERF_BAGS, MLPERF_ROWS

    sizes = [_table(text) for text in table or ()]
    if mlperf:
        known = enumerate(zip(MLPERF_ROWS, MLPERF_BAGS, strict=True))
        sizes += [(f"t{index}", rows, 128, bag) for index, (rows, bag) in known]
    if not sizes:
        raise SerrateError("there is nothing to plan. Pass --table NAME:ROWS:WIDTH, or --mlperf.")
    if len({name for name, *_ in sizes}) < len(sizes):
        raise SerrateError("two tables have the same name. Rename one of them.")
    tables = [
        TableShape(name, rows, width, (bag,), 2 if half else 4) for name, rows, width, bag in sizes
    ]
    rates = memory_bandwidth * 1e9, host_bandwidth * 1e9, network_bandwidth * 1e9
    cluster = Cluster(ranks, per_host, memory * 1e9, backing * 1e9, *rates)
    cluster = cluster.measured(comms) if comms else cluster
    sharding = {name: kind for name, _, kind in (text.rpartition("=") for text in shard or ())}
    if kind := sharding.pop("", None):  # A kind with no name is for all the other tables.
        sharding = {table.name: kind for table in tables} | sharding
    dense = _MLPERF_DENSE * mlperf if dense is None else dense
    kept: Any = {"optimizer": optimizer, "average": average, "dense_parameters": dense}
    print(plan_tables(tables, cluster, sharding, batch_size=batch_size, **kept))


def _table(text: str) -> tuple[str, int, int, float]:
    try:
        name, rows, width, *bag = text.split(":", 3)
        return name, int(float(rows)), int(width), float(bag[0]) if bag else 1.0
    except (ValueError, OverflowError):
        raise SerrateError(
            f"--table {text!r} is not NAME:ROWS:WIDTH[:IDS_A_BAG], such as item:1e8:64:20."
        ) from None
