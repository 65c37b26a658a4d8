"""The commands that train and use a model, as functions that also take tables and frames."""

from typing import TYPE_CHECKING

from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.workflow.explaining import explain
    from serrate.workflow.listing import recommend, similar
    from serrate.workflow.notebook import fit
    from serrate.workflow.predicting import predict
    from serrate.workflow.scoring import evaluate
    from serrate.workflow.training import train
    from serrate.workflow.tuning import tune

__all__ = ["evaluate", "explain", "fit", "predict", "recommend", "similar", "train", "tune"]
__getattr__ = lazy_getattr(
    __name__,
    {
        "explaining": ["explain"],
        "listing": ["recommend", "similar"],
        "notebook": ["fit"],
        "predicting": ["predict"],
        "scoring": ["evaluate"],
        "training": ["train"],
        "tuning": ["tune"],
    },
)
