"""A trained model as a folder, and scores from it: in Python, or over HTTP."""

from serrate.serving.predictor import Predictor

__all__ = ["Predictor"]
