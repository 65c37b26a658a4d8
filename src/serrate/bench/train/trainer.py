"""What the Trainer and its hooks add to a bare loop."""

import copy
import io
import tempfile
from collections import deque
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
from serrate.bench.timing import check_agreement, race
from serrate.bench.train.dlrm import Shape, plain_loop
from serrate.models import WithLoss
from serrate.sparse import Batch
from serrate.testing import Workload
from serrate.training import Hook, Trainer, hooks

Loop = Callable[[nn.Module, list[Optimizer], list[Batch]], object]
# Each has its runs in a round: the shorter a run, the more it varies.
CASES = (
    (Shape(Workload(26, 20_000, 16, 2048, alpha=1.15), (512, 256, 64, 16), (512, 256, 1)), 3),
    (Shape(Workload(7, 4_000, 16, 4096, alpha=1.15), (16,), (128, 64, 1)), 15),
)
_BARE = "bare loop"


def race_trainer(
    rounds: int, cases: Sequence[tuple[Shape, int]] = CASES, steps: int = 20
) -> Report:
    report = Report("trainer", f"The Trainer against a bare loop, over runs of {steps} steps")
    for shape, runs in cases:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            _race(report, shape, rounds * runs, steps, Path(folder))
    report.note(
        "Times are for a step. The overhead is the median over pairs of neighbouring runs. A"
        " checkpoint is saved once an epoch or in five minutes, and is timed apart."
    )
    return report


def _race(report: Report, shape: Shape, rounds: int, steps: int, folder: Path) -> None:
    torch.manual_seed(0)
    batches, first = shape.batches(steps), WithLoss(shape.model())
    loops: dict[str, Loop] = {
        _BARE: lambda *given: deque(plain_loop(*given), maxlen=0),
        "Trainer": partial(_fit, None),
        "with log and early stopping": partial(
            _fit, [hooks.EarlyStopping(), hooks.Progress(), hooks.JsonLog(folder / "log.jsonl")]
        ),
    }
    ends = {}
    for name, loop in loops.items():
        model, optimizers = _learner(first)
        loop(model, optimizers, batches[:3])
        ends[name] = model.state_dict()
    check_agreement(ends, rtol=0, atol=0)
    # One model serves all, so that none is favoured by where its weights lie in memory.
    learner = _learner(first)

    def run(loop: Loop, _: int) -> None:
        loop(*learner, batches)

    runs = {name: partial(run, loop) for name, loop in loops.items()}
    timings = race(runs, rounds=rounds, calls=1, warmup=1)
    for name, timing in timings.items():
        ratio = np.median(np.divide(timing.seconds, timings[_BARE].seconds))
        figures = {} if name == _BARE else {"overhead %": 100 * (float(ratio) - 1)}
        report.add(str(shape.workload), name, timing.per(steps), figures)

    task = Trainer(*learner, [hooks.Checkpoint(folder / "saved")]).fit(batches[:1], epochs=3)
    saving = {"mean ms": 1e3 * task.seconds["Checkpoint"] / 3}
    report.add(str(shape.workload), "one checkpoint", figures=saving)


def _learner(first: nn.Module) -> tuple[nn.Module, list[Optimizer]]:
    model = copy.deepcopy(first)
    tables, dense = optim.split_parameters(model)
    return model, [optim.RowWiseAdagrad(tables, lr=0.001), optim.AdamW(dense, lr=1e-4)]


def _fit(
    made: list[Hook] | None, model: nn.Module, optimizers: list[Optimizer], batches: list[Batch]
) -> None:
    Trainer(model, optimizers, made).fit(batches)
