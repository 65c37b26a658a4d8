"""A trained model as a folder, and scores or lists from it: in Python, or over HTTP."""

from serrate.serving.predictor import Predictor
from serrate.serving.recommender import Recommender

__all__ = ["Predictor", "Recommender"]
