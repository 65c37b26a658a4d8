"""Metrics over a whole set of rows, and over ranks."""

from serrate.metrics.meter import Means, Meter
from serrate.metrics.metrics import Metrics
from serrate.metrics.retrieval import RetrievalMetrics, Retrieved
from serrate.metrics.scored import Scored

__all__ = ["Means", "Meter", "Metrics", "RetrievalMetrics", "Retrieved", "Scored"]
