"""A week of daily runs, whose last is compared with one run on all the good days."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate import workflow
from serrate.bench.report import OURS, Report

COLUMNS: dict[str, Any] = {"label": "clicked", "user": "user_id", "item": "item_id", "time": "at"}
GOOD_DAYS = 1, 2, 3, 5, 6, 7

_USER_EVENTS, _ITEM_EVENTS, _TASTES = 10, 50, 2  # on the first day
_GROWTH, _MOST_DAYS, _DAY, _START = 0.1, 10, 86_400, 1_700_006_400


def generate_day(day: int, rows: int, draw: int = 0) -> pa.Table:
    """A shop's events on a day from 1 to 10. Its users and items grow by a tenth of the first
    day's on each, and each has its own leaning and tastes. Another `draw` gives other events."""
    shop, random = np.random.default_rng(0), np.random.default_rng([day, draw])
    ids, traits = [], []
    for first in (rows // _USER_EVENTS, rows // _ITEM_EVENTS):
        known = shop.normal(size=(round(first * (1 + _GROWTH * _MOST_DAYS)), 1 + _TASTES))
        shares = shop.lognormal(size=len(known))[: round(first * (1 + _GROWTH * (day - 1)))]
        ids.append(random.choice(len(shares), rows, p=shares / shares.sum()))
        traits.append(known[ids[-1]])
    (user, item), device, price = traits, random.integers(3, size=rows), random.normal(size=rows)
    odds = 0.7 * (user[:, 0] + item[:, 0]) + 0.4 * (user[:, 1:] * item[:, 1:]).sum(axis=1)
    odds += 0.3 * device - 0.5 * price - 1.5
    times = _START + _DAY * day + np.sort(random.integers(_DAY, size=rows))
    columns = {"user_id": ids[0], "item_id": ids[1], "at": pa.array(times, pa.timestamp("s"))}
    columns["device"] = np.array(["laptop", "tablet", "phone"])[device]
    columns["price"] = np.exp(3 + price).round(2)
    return pa.table(columns | {"clicked": (random.logistic(size=rows) < odds).astype(np.int8)})


def race_week(rows: int) -> Report:
    """The earlier days have compiled the kernels, and each timed run encodes its own data."""
    report = Report("train-daily", "The seventh day, from files to a run", plotted="seconds")
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, SERRATE_CACHE=scratch),
        contextlib.redirect_stdout(sys.stderr),
    ):
        files, run, seconds = [Path(scratch, f"{day}.parquet") for day in GOOD_DAYS], None, {}
        for day, file in zip(GOOD_DAYS, files, strict=True):
            pq.write_table(generate_day(day, rows), file)
            seconds[OURS] = _timed(file, file.with_suffix(""), run)
            run = file.with_suffix("")
        seconds["all at once"] = _timed(files, whole := Path(scratch, "whole"), None)
        for (name, spent), model in zip(seconds.items(), (run, whole), strict=True):
            auc = workflow.evaluate(str(model), generate_day(8, rows))["auc"]
            figures: dict[str, float | str] = {"seconds": spent, "next day's AUC": f"{auc:.4f}"}
            lead = {} if name == OURS else {"speed-up": spent / seconds[OURS]}
            report.add(f"{rows:,} events a day", name, None, figures | lead)
    return report


def _timed(data: Any, out: Path, earlier: Path | None) -> float:
    start = time.perf_counter()
    workflow.train(data, out, start_from=earlier, **COLUMNS)
    return time.perf_counter() - start
