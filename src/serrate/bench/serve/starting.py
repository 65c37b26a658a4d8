"""Whole commands on five rows, in fresh processes, beside one that only imports torch."""

import subprocess
import sys
from functools import partial
from itertools import islice

from serrate.bench.report import Report
from serrate.bench.serve.formats import Models
from serrate.bench.timing import race
from serrate.bench.train.dlrm import SHAPES

_PEER = "import torch"


def race_starts(models: Models, rounds: int) -> Report:
    report = Report("serve-start", "serrate predict on five rows, with a DLRM of 26 tables")
    rows, lines = models.folder / "five.tsv", {_PEER: ["-c", _PEER]}
    with models.log.open("rb") as log:
        rows.write_bytes(b"".join(islice(log, 5)))
    for format, folder in models.exports(SHAPES[0], ["onnx", "safetensors"]).items():
        out = models.folder / f"{format}.csv"
        lines[format] = ["-m", "serrate", "predict", str(folder), str(rows), "--out", str(out)]

    def start(line: list[str], call: int) -> None:
        subprocess.run([sys.executable, *line], check=True, capture_output=True)

    steps = {name: partial(start, line) for name, line in lines.items()}
    timings = race(steps, rounds=rounds, calls=1, warmup=1)
    for name, timing in timings.items():
        report.add(
            "five rows", name, timing, {f"of {_PEER}": timing.median / timings[_PEER].median}
        )
    report.notes += models.left_out.values()
    return report
