"""The hooks that come with Serrate."""

from serrate.training.hooks.average import MovingAverage
from serrate.training.hooks.checkpoint import BestWeights, Checkpoint
from serrate.training.hooks.logs import JsonLog
from serrate.training.hooks.profiler import Profiler
from serrate.training.hooks.progress import Progress, Summary
from serrate.training.hooks.schedules import Plateau, Schedule, StepScheduler
from serrate.training.hooks.stopping import EarlyStopping, TimeLimit
from serrate.training.hooks.trackers import MLflow, TensorBoard, WandB

__all__ = [
    "BestWeights",
    "Checkpoint",
    "EarlyStopping",
    "JsonLog",
    "MLflow",
    "MovingAverage",
    "Plateau",
    "Profiler",
    "Progress",
    "Schedule",
    "StepScheduler",
    "Summary",
    "TensorBoard",
    "TimeLimit",
    "WandB",
]
