"""Two whole `serrate train` commands at once, against one that has the cores to itself."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq

from serrate.bench.report import Report
from serrate.bench.timing import Timing, take_turns
from serrate.bench.train.quality import run_module
from serrate.workflow.click_log import generate_clicks


def race_together(rounds: int, rows: int = 400_000, epochs: int = 10) -> Report:
    report = Report("train-busy", "Trainings side by side, on the same cores")
    with tempfile.TemporaryDirectory() as scratch:
        pq.write_table(generate_clicks(rows)[0], log := Path(scratch, "clicks.parquet"))
        (recipe := Path(scratch, "recipe.toml")).write_text("[training]\npatience = 0\n", "utf-8")

        def train(epochs: int) -> None:
            with tempfile.TemporaryDirectory() as run:
                line = [str(log), "--label=clicked", f"--recipe={recipe}", f"--epochs={epochs}"]
                run_module(
                    "serrate", "serrate", "train", *line, f"--out={run}", SERRATE_CACHE=scratch
                )

        def turn(count: int, _: int) -> list[float]:
            start = time.perf_counter()
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(train, [epochs] * count))
            return [time.perf_counter() - start]

        train(1)  # It compiles the kernels, and encodes the log.
        alone, together = map(Timing, take_turns([1, 2], turn, rounds).values())
    case = f"{rows:,} rows, {epochs} epochs"
    report.add(case, "one", alone)
    report.add(case, "two at once", together, {"times one's": together.median / alone.median})
    return report
