"""`serrate bench train --suite trainer`: what the Trainer and its hooks add to a bare loop."""

import copy
import io
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from serrate import optim
from serrate.bench.report import Report
from serrate.bench.timing import Timing, race
from serrate.embedding import EmbeddingBagCollection
from serrate.models import DLRM, WithLoss
from serrate.sparse import Batch
from serrate.testing import Workload
from serrate.training import Hook, Trainer, hooks

Learner = tuple[nn.Module, list[Optimizer]]
Loop = Callable[[nn.Module, list[Optimizer], list[Batch]], None]
# Each has the tables and ids, DLRM's bottom and top MLPs, and its runs in a round: the shorter a
# run, the more it varies.
Case = tuple[Workload, Sequence[int], Sequence[int], int]
CASES: Sequence[Case] = (
    (Workload(26, 20_000, 16, 2048, alpha=1.15), (512, 256, 64, 16), (512, 256, 1), 3),
    (Workload(7, 4_000, 16, 4096, alpha=1.15), (16,), (128, 64, 1), 15),
)
_BARE = "bare loop"
_DENSE_FEATURES = 13


def race_trainer(rounds: int, cases: Sequence[Case] = CASES, steps: int = 20) -> Report:
    report = Report("trainer", f"The Trainer against a bare loop, over runs of {steps} steps")
    for case in cases:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            _race(report, case, rounds, steps, Path(folder))
    report.note(
        "Times are for a step. The overhead is the median over pairs of neighbouring runs. A"
        " checkpoint is saved once an epoch or in five minutes, and is timed apart."
    )
    return report


def _race(report: Report, case: Case, rounds: int, steps: int, folder: Path) -> None:
    workload, bottom, top, turns = case
    torch.manual_seed(0)
    rows = workload.batch
    batches = [
        Batch(torch.randn(rows, _DENSE_FEATURES), ids, torch.rand(rows).round())
        for ids in workload.requests(steps)
    ]
    first = WithLoss(DLRM(EmbeddingBagCollection(workload.configs()), _DENSE_FEATURES, bottom, top))
    loops: dict[str, Loop] = {
        _BARE: _bare_loop,
        "Trainer": partial(_fit, None),
        "with log and early stopping": partial(
            _fit, [hooks.EarlyStopping(), hooks.Progress(), hooks.JsonLog(folder / "log.jsonl")]
        ),
    }
    _check_agreement(first, loops, batches)
    # One model serves all, so that none is favoured by where its weights lie in memory.
    learner = _learner(first)
    runs = {name: partial(_run, loop, learner, batches) for name, loop in loops.items()}
    timings = race(runs, rounds=rounds * turns, calls=1, warmup=1)
    for name, timing in timings.items():
        ratio = np.median(np.divide(timing.seconds, timings[_BARE].seconds))
        figures = {} if name == _BARE else {"overhead %": 100 * (float(ratio) - 1)}
        each_step = Timing(tuple(seconds / steps for seconds in timing.seconds))
        report.add(str(workload), name, each_step, figures)

    task = Trainer(*learner, [hooks.Checkpoint(folder / "saved")]).fit(batches[:1], epochs=3)
    saving = {"mean ms": 1e3 * task.seconds["Checkpoint"] / 3}
    report.add(str(workload), "one checkpoint", figures=saving)


def _learner(first: nn.Module) -> Learner:
    model = copy.deepcopy(first)
    tables, dense = optim.split_parameters(model)
    return model, [optim.RowWiseAdagrad(tables, lr=0.001), optim.AdamW(dense, lr=1e-4)]


def _bare_loop(model: nn.Module, optimizers: list[Optimizer], batches: list[Batch]) -> None:
    for batch in batches:
        model(batch)[0].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _fit(
    made: list[Hook] | None, model: nn.Module, optimizers: list[Optimizer], batches: list[Batch]
) -> None:
    Trainer(model, optimizers, made).fit(batches)


def _run(loop: Loop, learner: Learner, batches: list[Batch], _: int) -> None:
    loop(*learner, batches)


def _check_agreement(first: nn.Module, loops: dict[str, Loop], batches: list[Batch]) -> None:
    """From equal weights, every loop must end with the same ones, to the bit."""
    ends = []
    for loop in loops.values():
        model, optimizers = _learner(first)
        loop(model, optimizers, batches[:3])
        ends.append(model.state_dict())
        torch.testing.assert_close(ends[-1], ends[0], rtol=0, atol=0)
