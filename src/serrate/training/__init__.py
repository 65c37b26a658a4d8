"""A training loop for any model, and the hooks that do everything else."""

from serrate.training import hooks
from serrate.training.task import Hook, Task
from serrate.training.trainer import Trainer

__all__ = ["Hook", "Task", "Trainer", "hooks"]
