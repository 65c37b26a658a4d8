"""A table in a file, four times the memory that its process may allocate, beside one in memory."""

import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import gettempdir

import torch

from serrate.bench.growth_turns import OPTIMIZER, race_turns, request_count
from serrate.bench.report import Report
from serrate.bench.table_cases import Traffic
from serrate.bench.table_peers import Contender, serrate_tables
from serrate.bench.timing import Timing
from serrate.embedding import RowCache
from serrate.embedding.cache import Cache
from serrate.embedding.table import Table
from serrate.testing import Workload, assert_same_weights

WORKLOAD = Workload(1, 1, 128, 4096, 20, alpha=1.15)  # Its rows follow from the memory limit.
ALLOWANCE = 512 << 20  # bytes, beyond what Python, torch and Numba hold
_PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which the mmap module does not name
_MEMORY, _FILE, _DISK = "in memory", "in a file", "in a file, paged out"


def race_file(rounds: int) -> Report:
    title = f"Lookup, backward and {OPTIMIZER} step behind a row cache"
    report = Report("tables-file", title, plotted="ms a step")
    if sys.platform != "linux":
        report.note("The limit on memory and the paging out are Linux's, so nothing was run.")
        return report
    # The limit would outlast the suite, so it is set in a process of its own.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_race_limited, report, rounds).result()


def _race_limited(report: Report, rounds: int) -> Report:
    _compile_kernels()
    limit, row_bytes = _allocated() + ALLOWANCE, 4 * WORKLOAD.configs()[0].embedding_dim
    workload = replace(WORKLOAD, rows=4 * limit // row_bytes)
    cache = RowCache(ALLOWANCE // 2 // row_bytes, gettempdir())

    # The rival and the requests are the benchmark's own, and come on top of the limit.
    before, count = _allocated(), 3 * request_count(rounds)
    traffic = Traffic.of("", workload.configs(), workload.requests(count), torch.device("cpu"))
    in_memory = serrate_tables(traffic, OPTIMIZER)
    ceiling = limit + _allocated() - before
    resource.setrlimit(resource.RLIMIT_DATA, (ceiling, ceiling))
    report.note(
        f"The table is {4 * limit / 1e9:.1f} GB, and its process may allocate {limit / 1e9:.1f} GB"
        f" (RLIMIT_DATA), of which the cache is {cache.rows * row_bytes / 1e9:.2f} GB. That limit"
        f" leaves Linux free to keep the file's pages in memory; '{_DISK}' shows it keeping none."
    )
    compare(report, str(workload), traffic, in_memory, cache, rounds)
    return report


def compare(
    report: Report, case: str, traffic: Traffic, in_memory: Contender, cache: RowCache, rounds: int
) -> None:
    """A third of the requests warm the cache, a third are raced, and the rest meet the disk."""
    (config,), (start,) = traffic.configs, in_memory.weights
    config = replace(config, cache=cache, init_fn=lambda weight: weight.copy_(start))
    in_file = serrate_tables(replace(traffic, configs=[config]), OPTIMIZER)
    contenders = {_MEMORY: in_memory, _FILE: in_file}
    gradient, third = traffic.gradient(), len(traffic.requests) // 3
    table, rival = (_table_of(contender) for contender in (in_file, in_memory))
    rows = table.cache
    assert rows

    race_turns(contenders, gradient, rounds)
    rows.lookups = rows.fetched = 0
    timings = race_turns(contenders, gradient, rounds, third)
    touched = traffic.ids(third)[0]
    found = [{"trained rows": each.read_rows(touched)} for each in (table, rival)]
    assert_same_weights(*found, rtol=0, atol=0)

    def add(name: str, timing: Timing) -> None:
        figures = {"ms a step": timing.median * 1e3, "spread %": timing.spread * 100}
        if name != _MEMORY:
            share = timings[_MEMORY].median / timing.median
            figures |= {"% of in-memory speed": 100 * share, "hit rate %": 100 * rows.hit_rate}
        report.add(case, name, None, figures)

    add(_MEMORY, timings[_MEMORY])
    add(_FILE, timings[_FILE])
    _page_out(rows)
    add(_DISK, race_turns({_DISK: in_file}, gradient, 1, 2 * third)[_DISK])


def _compile_kernels() -> None:
    """Before the limit is chosen, so that compilers and thread pools count towards it."""
    small = replace(WORKLOAD, rows=100_000)
    traffic = Traffic.of("", small.configs(), small.requests(1), torch.device("cpu"))
    traffic = replace(traffic, configs=small.configs(cache=RowCache(50_000)))
    serrate_tables(traffic, OPTIMIZER).step(0, traffic.gradient())


def _table_of(contender: Contender) -> Table:
    assert contender.module
    return next(module for module in contender.module.modules() if isinstance(module, Table))


def _page_out(cache: Cache) -> None:
    for file in filter(None, (home.file for home in cache.homes)):
        file.flush()  # Only clean pages can be dropped.
        file.madvise(_PAGE_OUT)


def _allocated() -> int:
    return 1024 * int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0])
