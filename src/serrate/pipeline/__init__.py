"""One loop for training and evaluation that starts later batches' work early."""

from serrate.pipeline.loop import TrainPipeline

__all__ = ["TrainPipeline"]
