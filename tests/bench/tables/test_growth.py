import sys
from dataclasses import replace

import pytest

from serrate import RowCache, SerrateError
from serrate.bench.report import Report
from serrate.bench.tables.cache import CacheRace
from serrate.bench.tables.dynamic import race_dynamic
from serrate.embedding.cache.storage import Storage
from serrate.testing import Workload

SMALL = Workload(2, 300, 8, 32, 2, alpha=1.15)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="pages are dropped by Linux")


def figures_of(report):
    return {row.contender: row.figures for row in report.rows}


def test_new_ids_come_only_in_the_case_that_evicts():
    rows = race_dynamic(with_peer=False, rounds=1, workloads=[SMALL]).rows
    assert [row.contender for row in rows] == ["serrate", "fixed table"] * 2
    fitting, evicting = (row.figures["new ids %"] for row in rows[::2])
    assert fitting == 0 and 20 < evicting < 80


def test_torchrec_is_raced_where_it_is_installed():
    pytest.importorskip("torchrec")
    report = race_dynamic(with_peer=True, rounds=1, workloads=[SMALL])
    assert list(report.speed_ups()) == ["torchrec"]


def race_caches(*caches):
    race = CacheRace(report := Report("", ""), replace(SMALL, tables=1, rows=5000), rounds=1)
    for cache in caches:
        race.run(cache)
    return figures_of(report)


@on_linux
def test_each_home_of_a_cached_table_reports_the_same_hit_rate(tmp_path):
    figures = race_caches(RowCache(200), RowCache(200, tmp_path))
    files = ["in a file, its log growing", "in a file", "in a file, paged out"]
    assert list(figures) == ["no cache", "in host memory", *files]
    assert 30 < figures[files[0]]["hit rate %"] == figures["in host memory"]["hit rate %"] < 80


def test_a_cache_that_loses_updates_is_caught_before_any_figure(monkeypatch):
    swap = Storage.swap
    monkeypatch.setattr(Storage, "swap", lambda *arguments: swap(*arguments[:3], 2**62))
    with pytest.raises(SerrateError, match=r"rows\["):
        race_caches(RowCache(200))
