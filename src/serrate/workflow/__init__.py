"""The commands `train`, `evaluate` and `predict`, as functions that also take tables and frames."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serrate.workflow.scoring import evaluate, predict
    from serrate.workflow.training import train

_HOMES = {"evaluate": "scoring", "predict": "scoring", "train": "training"}

__all__ = ["evaluate", "predict", "train"]


def __getattr__(name: str) -> Any:
    # On first use, so that reading a recipe does not load torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
