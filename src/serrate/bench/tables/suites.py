"""Each suite, and a user's own shape or ids, as a report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from serrate.bench.choices import check_choices
from serrate.bench.report import Report
from serrate.bench.tables import memory
from serrate.bench.tables.cache import race_file
from serrate.bench.tables.cases import Case, Traffic, suite_cases
from serrate.bench.tables.dynamic import race_dynamic
from serrate.bench.tables.step import Race
from serrate.errors import SerrateError
from serrate.testing import Workload

if TYPE_CHECKING:
    from serrate.data.settings import DataSettings

PEERS = ("fbgemm", "torchrec", "torch")
SUITES = ("standard", "many", "varied", "quantized", "mlperf", "memory", "growth")
OPTIMIZERS = ("RowWiseAdagrad", "Adagrad", "SGD")  # those that FBGEMM has on a CPU
_OWN = Workload(8, 100_000, 64, 2048, 10)  # what a user's shape leaves unsaid


@dataclass(frozen=True)
class Options(Race):
    suites: Sequence[str] = ()
    cases: Sequence[int] = ()  # counting from 1; all of them if empty
    shape: Mapping[str, Any] = field(default_factory=dict)  # fields of a `Workload`
    lookup_bits: int | None = None
    files: Sequence[Path] = ()

    def __post_init__(self) -> None:
        check_choices("--against", self.peers, PEERS)
        check_choices("--optimizer", [self.optimizer], OPTIMIZERS)
        check_choices("--suite", self.suites, SUITES)
        if self.lookup_bits is not None:
            check_choices("--lookup", [self.lookup_bits], (32, 16, 8, 4, 2))
        own = self.files or (self.shape and list(self.suites) != ["memory"])
        if own and (self.suites or self.cases):
            raise SerrateError(
                "A suite has its own shapes. Drop --suite and --case, or your shape."
            )
        width = self.shape.get("width", 1)
        if self.files and ({*self.shape} - {"width", "batch"} or isinstance(width, tuple)):
            raise SerrateError(
                "--ids takes its shape from the file. Give only --batch and a --width."
            )


def run(
    options: Options, reading: Callable[[], "DataSettings"], device: torch.device
) -> Iterator[Report]:
    """`reading` says how to read the options' files, and is called only if there are any."""
    if options.files:
        from serrate.bench.tables.replay import replay

        report = _report(options, "replay", bool(options.lookup_bits), device)
        shape = _own(options, _OWN)
        width = shape.configs()[0].embedding_dim
        traffic = replay(options.files, reading(), width, shape.batch, options.requests, device)
        options.run(report, traffic, options.lookup_bits)
        yield report
    elif options.shape and not options.suites:
        yield _run_cases(options, "own", [Case(_own(options, _OWN), options.lookup_bits)], device)
    else:
        for suite in options.suites or ["mlperf" if device.type == "cuda" else "standard"]:
            yield from _run_suite(suite, options, device)


def _run_suite(suite: str, options: Options, device: torch.device) -> Iterator[Report]:
    if suite == "growth":
        yield race_dynamic("torchrec" in options.peers, options.rounds)
        yield race_file(options.rounds)
    elif suite == "memory":
        title = f"Memory of tables under {options.optimizer}"
        report = Report("tables-memory", title, str(device), "% of weights and state")
        _note_stand_in(report, options)
        workload = _own(options, memory.WORKLOAD)
        memory.measure_memory(report, workload, options.peers, options.optimizer, device)
        yield report
    else:
        cases = dict(enumerate(suite_cases(suite, device), 1))
        check_choices("--case", options.cases, list(cases))
        chosen = [cases[number] for number in options.cases or cases]
        if options.lookup_bits:
            chosen = list(dict.fromkeys(Case(c.workload, options.lookup_bits) for c in chosen))
        report = _run_cases(options, suite, chosen, device)
        if suite == "many" and not options.cases and not options.lookup_bits:
            options.per_table(report, device)
        yield report


def _run_cases(race: Race, name: str, cases: Sequence[Case], device: torch.device) -> Report:
    report = _report(race, name, all(case.lookup_bits for case in cases), device)
    for case in cases:
        race.run(report, Traffic.generate(case.workload, race.requests, device), case.lookup_bits)
    return report


def _own(options: Options, base: Workload) -> Workload:
    """Sizes given for each table also say how many tables there are."""
    shape = options.shape
    counts = [{"tables": len(sizes)} for sizes in shape.values() if isinstance(sizes, tuple)]
    return replace(base, **{**(counts[0] if counts else {}), **shape})


def _report(race: Race, name: str, lookup_only: bool, device: torch.device) -> Report:
    work = "Lookup" if lookup_only else f"Lookup, backward and {race.optimizer} step"
    report = Report(f"tables-{name}", f"{work}: {name}", str(device))
    if not lookup_only:
        _note_stand_in(report, race)
    return report


def _note_stand_in(report: Report, race: Race) -> None:
    if "torch" in race.peers and race.optimizer == "RowWiseAdagrad":
        report.note("torch has no row-wise Adagrad, so it runs its own Adagrad.")
