"""A recommender among many items: one request, loading, and lists for all its users."""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from serrate.bench.process import memory_held, run_alone
from serrate.bench.report import Report
from serrate.bench.timing import measure
from serrate.objectives import objective_for
from serrate.recipe import overlay, parse_recipe
from serrate.serving import Recommender
from serrate.serving.exporting import export_model
from serrate.serving.folder import IN_RUN
from serrate.serving.stored import save_model
from serrate.workflow import recommend
from serrate.workflow.assembly import describe_model

_EVENTS = 200  # of each user
_BRANDS, _K = 100, 10
_REQUESTS: dict[str, dict[str, Any]] = {
    "a user": {},
    "in stock, two of a brand": {"where": {"in_stock": True}, "max_per": {"brand": 2}},
    "one brand": {"where": {"brand": "b7"}},
}


def time_lists(folder: Path, sizes: Sequence[int], requests: int) -> Report:
    report = Report("serve-lists", f"The best {_K} items for one user, by Recommender.recommend")
    for size in sizes:
        run, export = (folder / f"{name}-{size}" for name in ("run", "export"))
        if not (run / IN_RUN).exists():
            _store(size, run)
        if not export.exists():
            started = time.perf_counter()
            export_model(run, export)
            report.note(f"Exporting {size:,} items took {time.perf_counter() - started:.1f} s.")
        _time_requests(report, size, run, export, requests)
    if sys.platform == "linux":
        run, out = folder / f"run-{min(sizes)}", folder / "lists.parquet"
        for users in (10 * requests, 100 * requests):
            seconds, peak = run_alone(_list_all, run, out, users, _users_of(min(sizes)))
            report.note(
                f"Lists for {users:,} users among {min(sizes):,} items, in a new process:"
                f" {users / seconds:,.0f} a second, with a peak of {peak / 1e6:,.0f} MB."
            )
    report.note(
        f"The model is HSTU of width 64, blended, and each user has {_EVENTS} events. Its weights"
        " stay as drawn: keys with no clusters are the hardest for an index."
    )
    return report


def _time_requests(report: Report, size: int, run: Path, export: Path, count: int) -> None:
    exact: dict[str, list[Any]] = {}
    index = export / "index.json"
    for way, folder in {"exact": run, **({"index": export} if index.exists() else {})}.items():
        started = time.perf_counter()
        model = Recommender.load(folder)
        model.recommend(0)
        loading = {"load s": time.perf_counter() - started}
        for case, filters in _REQUESTS.items():
            lists: list[Any] = []

            def ask(call: int, model: Any = model, own: Any = filters, lists: Any = lists) -> None:
                lists.append(model.recommend(call % _users_of(size), _K, **own)["items"])

            timing = measure(ask, calls=count, warmup=5)
            pairs = zip(lists, exact.setdefault(case, lists), strict=True)
            recall = float(np.mean([len({*ours} & {*best}) / len(best) for ours, best in pairs]))
            figures = {"p99 ms": timing.percentile(99) * 1e3, "recall": recall, **loading}
            report.add(f"{size:,} items, {case}", way, timing, figures)
            loading = {}
    if index.exists():
        stated = json.loads(index.read_text(encoding="utf-8"))[f"recall@{_K}"]
        report.note(f"The export of {size:,} items states a recall of {stated:.3f}.")


def _users_of(size: int) -> int:
    """So many that each item has two events."""
    return 2 * size // _EVENTS


def _store(size: int, run: Path) -> None:
    """Training would not change the time."""
    random, events = np.random.default_rng(0), np.arange(_users_of(size) * _EVENTS)
    times = 1_700_000_000 + 600 * (events % _EVENTS)
    log = {"user": events // _EVENTS, "item": random.permutation(events) % size, "time": times}
    brands = np.char.add("b", random.integers(_BRANDS, size=size).astype(str))
    items = {"item": np.arange(size), "brand": brands, "in_stock": random.random(size) < 0.8}
    data = {"user": "user", "item": "item", "time": "time", "ignore": ["brand", "in_stock"]}
    given = {"data": data, "model": {"name": "hstu", "width": 64, "max_length": _EVENTS}}
    objective = objective_for(asked := parse_recipe(given, "the recipe"))
    prepared = objective.prepare(asked, pa.table(log), None, None, items=pa.table(items))
    recipe = parse_recipe(overlay(objective.defaults(asked, prepared, None), given), "the recipe")
    spec: Any = describe_model(objective, recipe, prepared.encoder, None)
    torch.manual_seed(0)
    save_model(run, replace(spec, blend=0.5), prepared.encoder, spec.build().state_dict())


def _list_all(run: Path, out: Path, users: int, stored: int) -> tuple[float, int]:
    started = time.perf_counter()
    with redirect_stdout(None):
        recommend(run, out, asked=pa.table({"user": np.arange(users) % stored}), k=_K)
    return time.perf_counter() - started, memory_held("VmHWM")
