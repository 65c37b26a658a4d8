"""A raw log to encoded rows beside pandas, and the loader beside a DLRM."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch

from serrate.bench.data.events import HISTORY, join_with_pandas, join_with_serrate, write_events
from serrate.bench.data.log import read_with_pandas, read_with_serrate, write_log
from serrate.bench.process import Usage, run_alone, usage_of
from serrate.bench.report import OURS, Report
from serrate.bench.timing import Step, Timing, disagreement, race, take_turns
from serrate.bench.train.dlrm import SHAPES, Shape, serrate_learner
from serrate.data.cache.dataset import Dataset
from serrate.errors import SerrateError
from serrate.objectives import objective_for
from serrate.recipe import parse_recipe
from serrate.sparse import Batch
from serrate.training import Trainer
from serrate.workflow.assembly import describe_model, make_model, make_optimizers

_WARM_UP_ROWS = 2000
_BATCHES = 8  # in a timed call, since the loader shuffles several batches' rows at once


@dataclass(frozen=True)
class Suite:
    name: str  # of its report
    file: str  # The name of a log, given its rows and its vocabulary.
    write: Callable[[Path, int, int], None]
    readers: dict[str, Callable[[Path, Path], tuple[int, Any]]]
    title: str
    method: str


SUITES = {
    "log": Suite(
        "data-read",
        "log-{}-{}.tsv",
        write_log,
        {OURS: read_with_serrate, "pandas": read_with_pandas},
        "From a raw Criteo-shaped TSV file to ids and numbers",
        "pandas runs its default read_csv, and factorize on the id columns.",
    ),
    "events": Suite(
        "events-read",
        "events-{}-{}",
        write_events,
        {OURS: join_with_serrate, "pandas": join_with_pandas},
        f"From events and two side tables to rows with a history of {HISTORY}",
        "pandas merges the tables, codes the categories, sorts, counts by groupby and cuts the"
        " histories with NumPy, all in memory.",
    ),
}


class Logs:
    """Generated logs in `folder`, each made once, and the cache of the last one that was read."""

    def __init__(self, folder: Path, vocabulary: int, cache: Path, suite: str = "log") -> None:
        self._folder, self._vocabulary, self.cache = folder, vocabulary, cache
        self.suite = SUITES[suite]

    def path(self, rows: int) -> Path:
        path = self._folder / self.suite.file.format(rows, self._vocabulary)
        if not path.exists():
            self.suite.write(path, rows, self._vocabulary)
        return path

    def read(self, contender: str, rows: int, reuse: bool = False) -> Usage:
        if contender == OURS and not reuse:
            shutil.rmtree(self.cache, ignore_errors=True)
        reader = self.suite.readers[contender]
        work = partial(reader, self.path(rows), self.cache)
        warm_up = partial(reader, self.path(_WARM_UP_ROWS), self.cache / "warm-up")
        try:
            usage = run_alone(usage_of, work, warm_up)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".rstrip(".: ")
            raise SerrateError(
                f"{contender} could not read the log: {cause}. Try fewer --rows."
            ) from error
        if usage.digest != rows:
            raise disagreement(contender, "the log", f"it read {usage.digest:,} of {rows:,} rows")
        return usage


def race_readers(logs: Logs, rows: int, rounds: int, scale: int) -> Report:
    report = Report(logs.suite.name, logs.suite.title)
    names = list(logs.suite.readers) if find_spec("pandas") else [OURS]
    if names == [OURS]:
        report.note("pandas was left out: install serrate[bench].")
    runs = take_turns(names, lambda name, _: [logs.read(name, rows)], rounds)
    timings = {name: _timing(runs[name]) for name in names}
    figures = {name: _figures(rows, runs[name]) for name in names}
    report.add_race(f"{rows:,} rows", timings, figures)
    report.add(f"{rows:,} rows, again", OURS, _timing([logs.read(OURS, rows, reuse=True)]))
    if scale > 1:
        run = logs.read(OURS, scale * rows)
        report.add(f"{scale * rows:,} rows", OURS, _timing([run]), _figures(scale * rows, [run]))
        report.note(
            f"{scale} times the rows took {run.seconds / timings[OURS].median:.1f} times the time,"
            f" and {run.peak_bytes / 1e6 / figures[OURS]['peak MB']:.2f} times the memory."
        )
    report.note(
        "Serrate infers roles, fits vocabularies and scaling, and writes the rows to disk."
        f" {logs.suite.method} Each run is a new process, timed after its imports."
    )
    return report


def race_loader(logs: Logs, rows: int, rounds: int, shapes: Sequence[Shape] = SHAPES) -> Report:
    dataset = read_with_serrate(logs.path(rows), logs.cache)[1].train
    size = shapes[0].workload.batch
    steps = {f"DLRM step, width {shape.bottom[-1]}": _dlrm_steps(shape) for shape in shapes}
    return _race_loader("data-loader", _endless(dataset, size), steps, size, rows, rounds)


def race_event_loader(logs: Logs, rows: int, rounds: int) -> Report:
    """Beside the model that `serrate train` would choose for these events, on the same batches."""
    prepared = join_with_serrate(logs.path(rows), logs.cache)[1]
    asked = parse_recipe({"data": {"label": "clicked"}}, "the recipe")
    objective = objective_for(asked)
    recipe = parse_recipe(objective.defaults(asked, prepared, None) | asked.given(), "the recipe")
    spec = describe_model(objective, recipe, prepared.encoder, None)
    model = make_model(recipe, spec, prepared.encoder, torch.device("cpu"))
    size = recipe.training.batch_size or 1
    trainer = Trainer(spec.with_loss(model), make_optimizers(recipe, model), [], device="cpu")
    batches = _endless(prepared.train, size)
    held = list(islice(batches, _BATCHES))
    steps: dict[str, Step] = {f"{spec.model} step": lambda _: trainer.fit(held)}
    return _race_loader("events-loader", batches, steps, size, rows, rounds)


def _endless(dataset: Dataset, size: int) -> Iterator[Batch]:
    return chain.from_iterable(repeat(dataset.loader(size, shuffle=True)))


def _race_loader(
    name: str, batches: Iterator[Batch], steps: dict[str, Step], size: int, rows: int, rounds: int
) -> Report:
    steps = {"loader": lambda _: [len(next(batches)) for _ in range(_BATCHES)], **steps}
    timings = race(steps, rounds=rounds, calls=2, warmup=1)
    rates = {name: {"rows/s": _BATCHES * size / timing.median} for name, timing in timings.items()}
    report = Report(name, "Shuffled batches from the cache, and the steps that use them")
    report.add_race(f"{_BATCHES} batches of {size:,}, from {rows:,} rows", timings, rates, "loader")
    return report


def _dlrm_steps(shape: Shape) -> Step:
    learner = serrate_learner(shape, shape.batches(_BATCHES))
    return lambda _: [learner.step(number) for number in range(_BATCHES)]


def _timing(runs: Sequence[Usage]) -> Timing:
    return Timing([run.seconds for run in runs])


def _figures(rows: int, runs: Sequence[Usage]) -> dict[str, float]:
    peak = max(run.peak_bytes for run in runs)
    return {"rows/s": rows / _timing(runs).median, "peak MB": peak / 1e6}
