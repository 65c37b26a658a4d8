"""The best value that a metric has had, for the hooks that act on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from serrate.errors import SerrateError
from serrate.metrics.metrics import direction_of
from serrate.training.settings import require_number
from serrate.training.task import Hook, Task

Mode = Literal["min", "max"] | None


@dataclass
class Best:
    """`waited` counts the evaluations since the best one."""

    value: float | None = None
    step: int | None = None
    waited: int = 0


class Watcher(Hook):
    """Follows a metric through the evaluations, or the epochs if there is no validation set.

    A NaN says nothing, so it neither improves on the best nor uses up patience.
    """

    def __init__(self, metric: str = "loss", *, mode: Mode = None, min_delta: float = 0.0) -> None:
        direction = mode or direction_of(str(metric))
        if direction not in ("min", "max"):
            raise SerrateError(
                f"cannot tell whether {metric!r} should rise or fall. Check the name, or give"
                " mode='max' or mode='min'."
            )
        require_number("min_delta", min_delta)
        self.metric, self.min_delta = metric, min_delta
        self.sign = 1 if direction == "max" else -1
        self.best = Best()

    def on_better(self, task: Task) -> None:
        """The metric has a new best value."""

    def on_no_better(self, task: Task) -> None:
        """It has not."""

    def on_start(self, task: Task) -> None:
        self.best = Best()

    def on_phase_end(self, task: Task) -> None:
        if not task.judging:
            return
        if self.metric not in task.metrics:
            raise SerrateError(
                f"{type(self).__name__} watches {self.metric!r}, but this phase measured only"
                f" {list(task.metrics)}. Watch one of those, or validate with that metric."
            )
        value, best = task.metrics[self.metric], self.best.value
        if math.isnan(value):
            return
        if best is None or self.sign * (value - best) > self.min_delta:
            self.best = Best(value, task.step)
            self.on_better(task)
        else:
            self.best.waited += 1
            self.on_no_better(task)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self.best))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best = Best(**state)
