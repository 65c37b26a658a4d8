"""Hooks that end a run before its last epoch."""

from serrate.training.hooks.best import Mode, Watcher
from serrate.training.settings import require_count, require_number
from serrate.training.task import Hook, Task


class EarlyStopping(Watcher):
    """Stops after `patience` evaluations in a row that improve by no more than `min_delta`."""

    def __init__(
        self, metric: str = "loss", patience: int = 2, min_delta: float = 0.0, *, mode: Mode = None
    ) -> None:
        super().__init__(metric, mode=mode, min_delta=min_delta)
        require_count("patience", patience, least=0)
        self.patience = patience

    def on_no_better(self, task: Task) -> None:
        if self.best.waited >= self.patience:
            task.stop(f"{self.metric} has not improved since step {self.best.step:,}")


class TimeLimit(Hook):
    """Stops once the run has taken `seconds`, counting the time before it was resumed."""

    def __init__(self, seconds: float) -> None:
        require_number("the time limit", seconds)
        self.seconds = seconds

    def on_step(self, task: Task) -> None:
        if sum(task.seconds.values()) >= self.seconds:
            task.stop(f"the time limit of {self.seconds:g} s was reached")
