"""A trained model as a folder, and scores or lists from it: in Python, or over HTTP."""

from typing import TYPE_CHECKING

from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.serving.predictor import Predictor
    from serrate.serving.recommender import Recommender

__all__ = ["Predictor", "Recommender"]
__getattr__ = lazy_getattr(__name__, {"predictor": ["Predictor"], "recommender": ["Recommender"]})
