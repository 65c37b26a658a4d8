"""The hooks that come with Serrate."""

from serrate.training.hooks.average import MovingAverage
from serrate.training.hooks.checkpoint import BestWeights, Checkpoint
from serrate.training.hooks.logs import JsonLog, TensorBoard
from serrate.training.hooks.profiler import Profiler
from serrate.training.hooks.progress import Progress, Summary
from serrate.training.hooks.schedules import Plateau, Schedule, StepScheduler
from serrate.training.hooks.stopping import EarlyStopping, TimeLimit

__all__ = [
    "BestWeights",
    "Checkpoint",
    "EarlyStopping",
    "JsonLog",
    "MovingAverage",
    "Plateau",
    "Profiler",
    "Progress",
    "Schedule",
    "StepScheduler",
    "Summary",
    "TensorBoard",
    "TimeLimit",
]
