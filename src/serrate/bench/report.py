"""A benchmark's results: printed as a table, written as JSON, drawn as a plot."""

import os
import platform
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from serrate.bench.peers import Unable
from serrate.bench.timing import Timing
from serrate.printing import format_table
from serrate.storage import atomic, read_record, write_record

OURS = "serrate"
Figures = Mapping[str, float | int | str]


@dataclass(frozen=True)
class Row:
    case: str
    contender: str
    figures: dict[str, float | int | str]  # by column heading, which names the unit


@dataclass
class Report:
    """One table of results, with a row for each contender in each case."""

    name: str  # of its files
    title: str
    device: str = "cpu"
    plotted: str = "median ms"  # the column that the plot shows
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(
        self,
        case: str,
        contender: str,
        timing: Timing | None = None,
        figures: Figures | None = None,
    ) -> None:
        timed = timing.figures() if timing else {}
        self.rows.append(Row(case, contender, {**timed, **(figures or {})}))

    def add_race(
        self,
        case: str,
        timings: Mapping[str, Timing],
        figures: Mapping[str, Figures] | None = None,
        ours: str = OURS,
    ) -> None:
        """Add each contender, with its further `figures` and how many times faster `ours` was."""
        for name, timing in timings.items():
            lead = {} if name == ours else {"speed-up": timing.median / timings[ours].median}
            self.add(case, name, timing, {**(figures or {}).get(name, {}), **lead})

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @contextmanager
    def unless_unable(self, peer: str, extent: str = "") -> Iterator[None]:
        """If the peer cannot do the work within, say why and go on without it."""
        try:
            yield
        except Unable as reason:
            self.note(f"{peer} was left out{extent}: {reason}.")

    def speed_ups(self) -> dict[str, dict[str, float]]:
        """For each rival, the geometric mean and the least of the speed-ups over it."""
        ratios: dict[str, list[float]] = {}
        for row in self.rows:
            if "speed-up" in row.figures:
                ratios.setdefault(row.contender, []).append(float(row.figures["speed-up"]))
        return {
            name: {"geometric mean": statistics.geometric_mean(found), "least": min(found)}
            for name, found in ratios.items()
        }

    def publish(self, out: Path | None = None) -> None:
        """Print the table; given a folder, also write `<name>.json` and `<name>.png` there."""
        machine = describe_machine(self.device)
        self._print(machine)
        if out is None:
            return
        fields = {**asdict(self), "machine": machine, "speed_ups": self.speed_ups()}
        if (path := out / f"{self.name}.json").exists():
            read_record(path, "benchmark", 1)  # Only an earlier result is written over.
        write_record(path, "benchmark", 1, fields)
        if find_spec("matplotlib"):
            self._plot(out / f"{self.name}.png")
        else:
            print("No plot was drawn: it needs matplotlib. Install serrate[bench].")

    def _print(self, machine: Mapping[str, Any]) -> None:
        headings = list(dict.fromkeys(heading for row in self.rows for heading in row.figures))
        lines, above = [], None
        for row in self.rows:
            cells = [_cell(row.figures.get(heading, "")) for heading in headings]
            lines.append(["" if row.case == above else row.case, row.contender, *cells])
            above = row.case
        table = format_table(["case", "contender", *headings], lines, range(2, 2 + len(headings)))
        facts = ", ".join(f"{key} {value}" for key, value in machine.items())
        print(self.title, facts, "", table, "", sep="\n")
        for name, ratios in self.speed_ups().items():
            summary = ", ".join(f"{kind} {ratio:.2f}x" for kind, ratio in ratios.items())
            print(f"Speed-up over {name}: {summary}")
        print(*self.notes, "", sep="\n", flush=True)

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        rows = [row for row in self.rows if self.plotted in row.figures]
        cases = list(dict.fromkeys(row.case for row in rows))
        names = list(dict.fromkeys(row.contender for row in rows))
        figure = Figure(figsize=(9, 1 + 0.25 * len(rows) + 0.5 * len(cases)), layout="constrained")
        figure.suptitle(f"{self.title} ({self.plotted})", parse_math=False)
        # A panel for each case: their times differ too much to share an axis.
        for place, case in enumerate(cases, 1):
            bars = {r.contender: float(r.figures[self.plotted]) for r in rows if r.case == case}
            axes = figure.add_subplot(len(cases), 1, place)
            colours = [f"C{names.index(name) % 10}" for name in bars]
            drawn = axes.barh(list(bars), list(bars.values()), color=colours)
            axes.bar_label(drawn, [_cell(value) for value in bars.values()], padding=3)
            axes.set_title(case, loc="left", fontsize="medium", parse_math=False)
            axes.invert_yaxis()
            axes.set_xticks([])
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        with atomic(path) as draft:
            figure.savefig(draft, format="png", dpi=120)


def describe_machine(device: str = "cpu") -> dict[str, Any]:
    """What a reader needs in order to compare one report with another."""
    card = {"card": torch.cuda.get_device_name(device)} if device.startswith("cuda") else {}
    return {
        **card,
        "processor": f"{_processor()} with {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "numba": version("numba"),
    }


def _processor() -> str:
    """A virtual machine's may have little of a name, so the numbers of its design follow."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in lines)}
    if not {"model name", "cpu family", "model"} <= facts.keys():
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']} model {facts['model']})"


def _cell(value: float | int | str) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return f"{value:,}" if isinstance(value, int) else value
