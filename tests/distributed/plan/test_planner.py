import re

import pytest
import torch
from typer.testing import CliRunner

from serrate.bench.train.comms import time_collectives
from serrate.cli import build_app
from serrate.distributed import Cluster, ranks
from serrate.distributed.plan.placement import TableShape
from serrate.distributed.plan.planner import plan_tables
from serrate.errors import SerrateError
from serrate.testing.workload import MLPERF_BAGS, MLPERF_ROWS

from ..cases import on_two


def plan(tables, cluster, sharding=None, **options):
    return plan_tables(tables, cluster, sharding, batch_size=8192, **options)


def printed(*arguments):
    return (
        CliRunner()
        .invoke(build_app(), ["plan", *map(str, arguments)], catch_exceptions=False)
        .output
    )


def test_alike_tables_are_dealt_out_whole():
    placed = plan([TableShape(f"t{n}", 10**6, 64) for n in range(8)], Cluster(4)).placements
    assert {placement.kind for placement in placed} == {"table_wise"}
    assert sorted(placement.ranks[0] for placement in placed) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_tiny_table_is_copied_and_one_too_large_for_a_rank_is_cut():
    made = plan([TableShape("tiny", 5, 64), TableShape("large", 10**9, 64)], Cluster(8))
    assert made.placements[0].kind == "data_parallel"
    assert made.placements[1].cut and made.reasons[1] == "no one rank has room for it"


def test_the_users_choices_are_obeyed():
    tables = [TableShape(name, 1000, 64) for name in "abc"]
    choices = {"a": "table_wise:3", "b": "column_wise:0,2", "c": "table_row_wise"}
    a, b, c = plan(tables, Cluster(4, ranks_per_host=2), choices).placements
    assert (a.ranks, b.ranks) == ((3,), (0, 2)) and c.ranks in [(0, 1), (2, 3)]


def test_optimizer_state_counts_toward_memory():
    tables, cluster = [TableShape("item", 10**8, 128)], Cluster(1)
    assert plan(tables, cluster, optimizer="SGD").loads[0][:2] == (10**8 * 512, 0)
    assert plan(tables, cluster, optimizer="RowWiseAdagrad").loads[0].state == 10**8 * 4
    with pytest.raises(SerrateError, match="Adam's state it needs 154 GB"):
        plan(tables, cluster, optimizer="Adam")


def test_a_table_that_cannot_fit_is_named_with_the_bytes_needed_and_there():
    with pytest.raises(SerrateError, match=r"'item'.*516 GB.*258 GB.*67,932,891,136 bytes"):
        printed("--table", "item:1e9:128", "--ranks", 2, "--no-average")


def test_the_weights_average_counts_unless_it_is_turned_off():
    line = "--table", "item:330e6:32", "--ranks", 1
    with pytest.raises(SerrateError, match=r"average it needs 88\.5 GB.*average = 0"):
        printed(*line)
    assert re.search(r"42\.2 GB +1\.32 GB +0 B .* 55%", printed(*line, "--no-average"))
    assert re.search(r"42\.2 GB +1\.32 GB +44\.9 GB .* 55%", printed(*line, "--memory", 160))


def test_behind_a_cache_the_average_is_in_host_memory():
    table, average = TableShape("item", 10**6, 30, cache_rows=1000), 10**6 * (120 + 8)
    card, cpu = (
        plan([table], Cluster(1, on_cpus=on_cpus), optimizer="SGD", average=True).loads[0]
        for on_cpus in (False, True)
    )
    assert (card.average, card.backing) == (0, 10**6 * 120 + average)
    assert (cpu.average, cpu.backing) == (average, 10**6 * 120)


def test_a_system_that_tells_nothing_of_its_memory_refuses_no_table(monkeypatch):
    def absent(path):
        raise FileNotFoundError(path)

    monkeypatch.delattr("os.sysconf", raising=False)
    monkeypatch.setattr("pathlib.Path.read_bytes", absent)
    cluster = Cluster.of_this_group(torch.device("cpu"))
    assert plan([TableShape("item", 10**9, 128)], cluster).loads[0].weights == 512e9


def test_only_the_table_that_does_not_fit_goes_behind_a_cache():
    tables = [TableShape("item", 10**9, 128), TableShape("user", 10**6, 128)]
    made = plan(tables, Cluster(2, backing=400e9))
    assert [bool(placement.cache_rows) for placement in made.placements] == [True, False]
    assert all(load.memory < 80e9 and load.backing <= 400e9 for load in made.loads)


@pytest.mark.parametrize("devices", [8, 128])
def test_mlperf_fits_with_every_row_placed_and_the_load_balanced(devices):
    sizes = enumerate(zip(MLPERF_ROWS, MLPERF_BAGS, strict=True))
    tables = [TableShape(f"t{n}", rows, 128, (bag,)) for n, (rows, bag) in sizes]
    made = plan_tables(tables, Cluster(devices), batch_size=65536)
    for placement in made.placements:
        held = sum(rows * width for _, (rows, width) in map(placement.region, range(devices)))
        assert held == placement.table.rows * 128 * (devices if placement.replicated else 1)
    assert all(load.memory < 80e9 for load in made.loads)
    mean = sum(load.seconds for load in made.loads) / devices
    busiest_table = plan_tables(tables[20:21], Cluster(devices), batch_size=65536)
    assert made.seconds < 1.1 * max(mean, busiest_table.seconds)


def test_the_command_prints_an_estimate_with_a_reason_for_each_table():
    text = printed("--mlperf", "--shard", "t3=table_wise:5")
    assert "estimate" in text and "8 rank(s)" in text
    assert re.search(r"t3 +7,424 +128 +2 +table_wise +5 +as asked", text)
    text = printed("--mlperf", "--shard", "t3=table_wise", "--shard", "row_wise")
    assert len(re.findall(r"row_wise .* as asked", text)) == 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to plan"),
        ("--table item:many:8", "NAME:ROWS:WIDTH"),
        ("--table item:0:8", "Rows must number"),
        ("--table a:9:8 --table a:9:8", "same name"),
        ("--mlperf --ranks 0", "positive"),
        ("--mlperf --ranks 1000000", "limit is 4096"),
        ("--mlperf --shard t0=diagonal", "Choose from table_wise"),
        ("--mlperf --shard t0=table_wise:8", "ranks are 0 to 7"),
        ("--mlperf --optimizer Lion", "serrate.optim"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(SerrateError, match=message):
        printed(*arguments.split())


@on_two
def test_the_planner_reads_what_the_comms_benchmark_measured(world, tmp_path):
    report = time_collectives([4096], 2, "cpu")
    figures = {(row.case.split()[0], row.contender): row.figures for row in report.rows}
    assert len(figures) == 8
    for (name, _), row in figures.items():
        assert row["algbw GB/s"] == pytest.approx(4096 / row["p50 ms"] / 1e6)
        assert row["busbw GB/s"] == row["algbw GB/s"] * (1 if name == "all-reduce" else 0.5)
    if ranks.rank() == 0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(report, "_plot", lambda path: None)
            report.publish(tmp_path)
        cluster = Cluster(2).measured(tmp_path / "comms.json")
        assert cluster.host_bandwidth == figures["all-to-all", "alone"]["busbw GB/s"] * 1e9
