"""Ending a run with its best weights."""

import copy
from typing import Any

from serrate.checkpoint.state import load_state
from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.training.checkpoints import STATE
from serrate.training.hooks.best import Mode, Watcher
from serrate.training.hooks.checkpoint import Checkpoint
from serrate.training.task import Task


class BestWeights(Watcher):
    """Leaves the model as it was at its best evaluation, which `best.step` and `best.value` name.

    Beside a Checkpoint hook those weights wait on disk; otherwise a copy is held in memory.
    """

    def __init__(self, metric: str = "loss", *, mode: Mode = None) -> None:
        super().__init__(metric, mode=mode)
        self._checkpoint: Checkpoint | None = None
        self._copy: dict[str, Any] = {}

    def on_start(self, task: Task) -> None:
        if task.valid is None:
            raise SerrateError("BestWeights needs validation batches. Pass some to `fit`.")
        super().on_start(task)
        self._checkpoint = next((h for h in task.hooks if isinstance(h, Checkpoint)), None)
        if self._checkpoint:
            self._checkpoint.keep_best_of(self)

    def on_better(self, task: Task) -> None:
        if not self._checkpoint:
            self._copy = {}  # Free the old copy before making the new one.
            self._copy = copy.deepcopy(task.model.state_dict())

    def on_end(self, task: Task) -> None:
        step, weights, self._copy = self.best.step, self._copy, {}
        if step is None or step == task.step:
            return
        if self._checkpoint:
            with ranks.together():
                load_state(self._checkpoint.evaluated_at(step) / STATE, task.model)
        else:
            task.model.load_state_dict(weights)
