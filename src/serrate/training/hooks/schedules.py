"""Learning rates that change as the run goes on. Each covers every group of every optimizer."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from serrate.errors import SerrateError
from serrate.training.hooks.best import Mode, Watcher
from serrate.training.settings import require_count, require_number
from serrate.training.task import Hook, Task, param_groups

# The share of the rate that is left, from the share of the decay that is done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
}
_KINDS = "constant", "steps", *_DECAYS


class Schedule(Hook):
    """A linear warm-up, then a rate that is "constant", falls in "steps", or decays.

    "cosine" and "linear" keep the full rate until `hold`, and reach `final` times that rate at
    `total_steps`, by default the run's end. "steps" multiplies it by `factor` at each of the
    `milestones`. A moment is a number of steps or, below 1, a share of the run.
    """

    def __init__(
        self,
        kind: str = "cosine",
        *,
        warmup: float = 0,
        hold: float = 0,
        final: float = 0.0,
        milestones: Sequence[float] = (),
        factor: float = 0.1,
        total_steps: int | None = None,
    ) -> None:
        if kind not in _KINDS:
            raise SerrateError(f"there is no schedule {kind!r}. Use {', '.join(_KINDS)}.")
        if not isinstance(milestones, Sequence) or (kind == "steps") != bool(milestones):
            raise SerrateError("a list of milestones goes with the schedule 'steps', and no other.")
        numbers = {"warmup": warmup, "hold": hold, "final": final, "factor": factor}
        for name, number in [*numbers.items(), *(("a milestone", m) for m in milestones)]:
            require_number(name, number)
        if total_steps is not None:
            require_count("total_steps", total_steps)
        self.kind, self.warmup, self.hold, self.final = kind, warmup, hold, final
        self.milestones, self.factor, self.total_steps = milestones, factor, total_steps

    def on_start(self, task: Task) -> None:
        self._total = self.total_steps or task.total_steps
        for group in param_groups(task):
            group.setdefault("initial_lr", float(group["lr"]))
        self._set_rates(task)

    def on_step(self, task: Task) -> None:
        if task.training:
            self._set_rates(task)

    def _set_rates(self, task: Task) -> None:
        scale = self._scale(task.step)
        for group in param_groups(task):
            group["lr"] = group["initial_lr"] * scale

    def _scale(self, step: int) -> float:
        """For the update that follows `step` others."""
        warmup = self._steps(self.warmup)
        scale = min(1.0, (step + 1) / warmup) if warmup else 1.0
        if self.kind in _DECAYS:
            start = max(warmup, self._steps(self.hold))
            done = min(max(step - start, 0) / max(self._length() - start, 1), 1)
            return scale * (self.final + (1 - self.final) * _DECAYS[self.kind](done))
        return scale * self.factor ** sum(step >= self._steps(m) for m in self.milestones)

    def _steps(self, moment: float) -> int:
        return round(moment * self._length() if 0 < moment < 1 else moment)

    def _length(self) -> int:
        if self._total is None:
            raise SerrateError(
                "this schedule needs the length of the run, and the batches have no `len`. Give"
                " Schedule its total_steps."
            )
        return self._total


class Plateau(Watcher):
    """Multiplies the rates by `factor` after `patience` evaluations in a row with no gain."""

    def __init__(
        self,
        metric: str = "loss",
        factor: float = 0.1,
        patience: int = 1,
        min_delta: float = 0.0,
        *,
        mode: Mode = None,
    ) -> None:
        super().__init__(metric, mode=mode, min_delta=min_delta)
        require_number("factor", factor, most=1)
        require_count("patience", patience, least=0)
        self.factor, self.patience = factor, patience

    def on_no_better(self, task: Task) -> None:
        if self.best.waited >= self.patience:
            self.best.waited = 0
            for group in param_groups(task):
                for key in group.keys() & {"lr", "initial_lr"}:  # A Schedule reads the second.
                    group[key] = group[key] * self.factor


class StepScheduler(Hook):
    """Steps a `torch.optim.lr_scheduler` after each optimizer step, and saves its state."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler

    def on_step(self, task: Task) -> None:
        if task.training:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(dict(state))
