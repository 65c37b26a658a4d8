"""The commands `train`, `evaluate` and `predict`, as functions that also take tables and frames."""

from typing import TYPE_CHECKING

from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.workflow.scoring import evaluate, predict
    from serrate.workflow.training import train

__all__ = ["evaluate", "predict", "train"]
__getattr__ = lazy_getattr(__name__, {"scoring": ["evaluate", "predict"], "training": ["train"]})
