"""`serrate bench data`: a raw log to encoded rows beside pandas, and the loader beside a DLRM."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import torch

from serrate.bench.data.log import write_log
from serrate.bench.data.readers import encode
from serrate.bench.report import OURS, Report
from serrate.bench.timing import Step, Timing, race
from serrate.bench.train.dlrm import DENSE_FEATURES, Shape, serrate_learner
from serrate.bench.train.step import SHAPES
from serrate.errors import SerrateError
from serrate.sparse import Batch

_WARM_UP_ROWS = 2000
_BATCHES = 8  # in a timed call, since the loader shuffles several batches' rows at once


class Reading(NamedTuple):
    seconds: float
    peak_bytes: float


class Logs:
    """Generated logs in `folder`, each made once, and the cache of the last one that was read."""

    def __init__(self, folder: Path, vocabulary: int, cache: Path) -> None:
        self._folder, self._vocabulary, self.cache = folder, vocabulary, cache

    def path(self, rows: int) -> Path:
        path = self._folder / f"log-{rows}-{self._vocabulary}.tsv"
        if not path.exists():
            write_log(path, rows, self._vocabulary)
        return path

    def read(self, contender: str, rows: int, reuse: bool = False) -> Reading:
        if contender == OURS and not reuse:
            shutil.rmtree(self.cache, ignore_errors=True)
        paths = self.path(rows), self.path(_WARM_UP_ROWS), self.cache
        line = [sys.executable, "-m", "serrate.bench.data.readers", contender, *map(str, paths)]
        done = subprocess.run(line, capture_output=True, text=True)
        if done.returncode:
            cause = (done.stderr.strip() or "it was killed").splitlines()[-1]
            raise SerrateError(f"{contender} could not read the log: {cause}. Try fewer --rows.")
        seconds, peak_bytes, found = map(float, done.stdout.split())
        if found != rows:
            raise AssertionError(f"{contender} read {found:,.0f} of {rows:,} rows")
        return Reading(seconds, peak_bytes)


def race_readers(logs: Logs, rows: int, rounds: int, scale: int) -> Report:
    report = Report("data-read", "From a raw Criteo-shaped TSV file to ids and numbers")
    readings: dict[str, list[Reading]] = {OURS: []}
    if find_spec("pandas"):
        readings["pandas"] = []
    else:
        report.note("pandas was left out: install serrate[bench].")
    for _ in range(rounds):
        for name, found in readings.items():
            found.append(logs.read(name, rows))
    timings = {name: Timing(tuple(r.seconds for r in found)) for name, found in readings.items()}
    peaks = {name: max(r.peak_bytes for r in found) for name, found in readings.items()}
    figures = {name: _figures(rows, timings[name].median, peaks[name]) for name in readings}
    report.add_race(f"{rows:,} rows", timings, figures)
    report.add(f"{rows:,} rows, again", OURS, Timing((logs.read(OURS, rows, reuse=True).seconds,)))
    if scale > 1:
        seconds, peak = logs.read(OURS, scale * rows)
        case = f"{scale * rows:,} rows"
        report.add(case, OURS, Timing((seconds,)), _figures(scale * rows, seconds, peak))
        report.note(
            f"{scale} times the rows took {seconds / timings[OURS].median:.1f} times the time, and"
            f" {peak / peaks[OURS]:.2f} times the memory."
        )
    report.note(
        "Serrate infers roles, fits vocabularies and scaling, and writes the rows to disk. pandas"
        " runs its default read_csv, and factorize on the id columns. Each run is a new process,"
        " timed after its imports."
    )
    return report


def race_loader(logs: Logs, rows: int, rounds: int) -> Report:
    dataset, size = encode(logs.path(rows), logs.cache).train, SHAPES[0].workload.batch
    batches: Iterator[Batch] = chain.from_iterable(repeat(dataset.loader(size, shuffle=True)))
    steps: dict[str, Step] = {"loader": lambda _: [len(next(batches)) for _ in range(_BATCHES)]}
    steps |= {f"DLRM step, width {shape.bottom[-1]}": _dlrm_steps(shape) for shape in SHAPES}
    timings = race(steps, rounds=rounds, calls=2, warmup=1)
    rates = {name: {"rows/s": _BATCHES * size / timing.median} for name, timing in timings.items()}
    report = Report("data-loader", "Shuffled batches from the cache, and the steps that use them")
    report.add_race(f"{_BATCHES} batches of {size:,}, from {rows:,} rows", timings, rates, "loader")
    return report


def _dlrm_steps(shape: Shape) -> Step:
    rows = shape.workload.batch
    batches = [
        Batch(torch.randn(rows, DENSE_FEATURES), ids, torch.rand(rows, 1).round())
        for ids in shape.workload.requests(_BATCHES)
    ]
    learner = serrate_learner(shape, batches)
    return lambda _: [learner.step(number) for number in range(_BATCHES)]


def _figures(rows: int, seconds: float, peak_bytes: float) -> dict[str, float]:
    return {"rows/s": rows / seconds, "peak MB": peak_bytes / 1e6}
