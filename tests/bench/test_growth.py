import sys
from dataclasses import replace

import pytest
import torch

from serrate import RowCache
from serrate.bench import growth_file
from serrate.bench.growth import race_dynamic
from serrate.bench.growth_turns import OPTIMIZER, request_count
from serrate.bench.report import Report
from serrate.bench.table_cases import Traffic
from serrate.bench.table_peers import serrate_tables
from serrate.embedding.cache import Cache
from serrate.testing import Workload

SMALL = Workload(2, 300, 8, 32, 2, alpha=1.15)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="pages are dropped by Linux")


def figures_of(report):
    return {row.contender: row.figures for row in report.rows}


@pytest.mark.parametrize("endless", [False, True])
def test_new_ids_come_only_in_the_case_that_evicts(endless):
    race_dynamic(report := Report("", ""), SMALL, endless, with_peer=False, rounds=1)
    figures = figures_of(report)
    assert list(figures) == ["serrate", "fixed table"]
    new = figures["serrate"]["new ids %"]
    assert 20 < new < 80 if endless else new == 0


def test_torchrec_is_raced_where_it_is_installed():
    pytest.importorskip("torchrec")
    race_dynamic(report := Report("", ""), SMALL, True, with_peer=True, rounds=1)
    assert list(report.speed_ups()) == ["torchrec"]


def compare_with_file(folder):
    workload = replace(SMALL, tables=1, rows=5000)
    requests = workload.requests(3 * request_count(1))
    traffic = Traffic.of("", workload.configs(), requests, torch.device("cpu"))
    rival, report = serrate_tables(traffic, OPTIMIZER), Report("", "")
    growth_file.compare(report, "", traffic, rival, RowCache(200, folder), rounds=1)
    return figures_of(report)


@on_linux
def test_a_table_in_a_file_reports_its_hit_rate(tmp_path):
    figures = compare_with_file(tmp_path)
    assert len(figures) == 3
    assert 30 < figures["in a file"]["hit rate %"] < 80


@on_linux
def test_a_cache_that_loses_updates_is_caught_before_any_figure(tmp_path, monkeypatch):
    swap = Cache._swap
    monkeypatch.setattr(Cache, "_swap", lambda self, records, _: swap(self, records, 2**62))
    with pytest.raises(AssertionError, match="trained rows"):
        compare_with_file(tmp_path)
