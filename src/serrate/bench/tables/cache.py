"""A cached table in host memory, then in a file four times what its process may allocate."""

import gc
import mmap
import os
import sys
from dataclasses import replace
from tempfile import gettempdir

import torch

from serrate.bench.process import memory_held, run_alone
from serrate.bench.report import Report
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import Contender, serrate_tables
from serrate.bench.tables.dynamic import OPTIMIZER, race_turns, request_count
from serrate.bench.timing import Timing, check_agreement
from serrate.embedding import RowCache
from serrate.embedding.cache import Cache
from serrate.embedding.table import Table
from serrate.testing import Workload

WORKLOAD = Workload(1, 1, 128, 4096, 20, alpha=1.15)  # Its rows follow from the memory limit.
ALLOWANCE = 512 << 20  # bytes, beyond what Python, torch and Numba hold
_PLAIN = "no cache"


def race_file(rounds: int) -> Report:
    title = f"Lookup, backward and {OPTIMIZER} step behind a row cache"
    report = Report("tables-file", title, plotted="ms a step")
    if sys.platform != "linux":
        report.note("The limit on memory and the paging out are Linux's, so nothing was run.")
        return report
    # The limit would outlast the suite, so it is set in a process of its own.
    return run_alone(_race_limited, report, rounds)


def _race_limited(report: Report, rounds: int) -> Report:
    import resource

    _compile_kernels()
    limit, row_bytes = memory_held("VmData") + ALLOWANCE, 4 * WORKLOAD.configs()[0].embedding_dim
    workload, rows = replace(WORKLOAD, rows=4 * limit // row_bytes), ALLOWANCE // 2 // row_bytes
    report.note(
        f"The table is {4 * limit / 1e9:.1f} GB and its cache {rows * row_bytes / 1e9:.2f} GB. With"
        f" a file, the process may allocate {limit / 1e9:.1f} GB (RLIMIT_DATA). That leaves Linux"
        " free to keep the file's pages in memory; in the last row it starts with none."
    )
    race = CacheRace(report, workload, rounds)
    race.run(RowCache(rows))
    gc.collect()
    # The rival and the requests are the benchmark's own, and come on top of the limit.
    ceiling = memory_held("VmData") + ALLOWANCE
    resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
    race.run(RowCache(rows, gettempdir()))
    return report


class CacheRace:
    """A third of the requests warm a cache, a third are raced, and the rest meet the disk.

    A file's log takes new pages until it has two slots for each row that has changed, and reuses
    them from then on. So the first two thirds are repeated until it stops, and raced again.
    """

    def __init__(self, report: Report, workload: Workload, rounds: int) -> None:
        self.report, self.rounds, self.third = report, rounds, request_count(rounds)
        requests = workload.requests(3 * self.third)
        self.traffic = Traffic.of(str(workload), workload.configs(), requests)
        self.rival = serrate_tables(self.traffic, OPTIMIZER)
        # From the first race alone: Linux writing a file back slows the rival down as well.
        self.baseline: Timing | None = None

    def run(self, settings: RowCache) -> None:
        (config,), (start,) = self.traffic.configs, self.rival.weights
        gradient = self.traffic.gradient()
        config = replace(config, cache=settings, init_fn=lambda weight: weight.copy_(start))
        cached = serrate_tables(replace(self.traffic, configs=[config]), OPTIMIZER)
        for state in _table_of(self.rival).row_state().values():
            state.zero_()
        cache = _table_of(cached).cache
        name = "in a file" if settings.folder else "in host memory"
        assert cache

        contenders = {_PLAIN: self.rival, name: cached}
        self._race(contenders, gradient, cache, name + ", its log growing" * bool(settings.folder))
        if settings.folder:
            for first in (0, self.third):
                race_turns(contenders, gradient, self.rounds, first)
            self._race(contenders, gradient, cache, name)
            _page_out(cache)
            timings = race_turns({name: cached}, gradient, min(self.rounds, 2), 2 * self.third)
            self._add(f"{name}, paged out", timings[name], cache)

    def _race(
        self, contenders: dict[str, Contender], gradient: torch.Tensor, cache: Cache, name: str
    ) -> None:
        race_turns(contenders, gradient, self.rounds)
        cache.lookups = cache.fetched = 0
        plain, cached = race_turns(contenders, gradient, self.rounds, self.third).values()
        touched = self.traffic.ids(self.third)[0].unique()
        rows = {n: {"rows": _table_of(each).read_rows(touched)} for n, each in contenders.items()}
        check_agreement(rows, rtol=0, atol=0)
        if self.baseline is None:
            self._add(_PLAIN, plain, None)
        self._add(name, cached, cache)

    def _add(self, name: str, timing: Timing, cache: Cache | None) -> None:
        self.baseline = self.baseline or timing
        figures = timing.figures("ms a step")
        if cache:
            share = self.baseline.median / timing.median
            figures |= {"% of uncached speed": 100 * share, "hit rate %": 100 * cache.hit_rate}
        self.report.add(self.traffic.name, name, None, figures)


def _compile_kernels() -> None:
    """Before the limit is chosen, so that compilers and thread pools count towards it."""
    small = replace(WORKLOAD, rows=100_000)
    traffic = Traffic.of("", small.configs(), small.requests(1))
    traffic = replace(traffic, configs=small.configs(cache=RowCache(50_000)))
    serrate_tables(traffic, OPTIMIZER).step(0, traffic.gradient())


def _table_of(contender: Contender) -> Table:
    assert contender.module
    return next(module for module in contender.module.modules() if isinstance(module, Table))


def _page_out(cache: Cache) -> None:
    log, files = cache.storage.log, [backing.file for backing in cache.storage.backings]
    for file in filter(None, [*files, log.file if log else None]):
        os.fsync(file.handle.fileno())  # Only clean pages that nothing maps can be dropped.
        file.mapping.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(file.handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
