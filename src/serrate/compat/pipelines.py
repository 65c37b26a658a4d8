"""`serrate.TrainPipeline`, a step at a time."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

import serrate.pipeline
from serrate.compat.model_parallel import DistributedModelParallel
from serrate.distributed import ranks
from serrate.errors import SerrateError

In = TypeVar("In")
Out = TypeVar("Out")


class TrainPipeline(Generic[In, Out]):
    """`model(batch)` gives `(losses, output)`. In eval mode, no step is taken."""

    ahead = "copy"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        device: torch.device | str,
        execute_all_batches: bool = True,
        apply_jit: bool = False,
        *,
        custom_model_fwd: Callable[[In], tuple[torch.Tensor, Out]] | None = None,
        pipeline_postproc: bool = False,  # Nothing is traced, so there is nothing to choose.
    ) -> None:
        if apply_jit or not execute_all_batches:
            raise SerrateError(
                "the pipeline runs every batch, and traces nothing. Leave out execute_all_batches"
                " and apply_jit; to compile the model, use torch.compile."
            )
        parts = [part for part in model.modules() if isinstance(part, DistributedModelParallel)]
        if ranks.in_group() and any(part.dense_in_backward.optimizers for part in parts):
            raise SerrateError(
                "the pipeline averages dense gradients after backward, too late for"
                " apply_optimizer_in_backward. Give those parameters a KeyedOptimizerWrapper."
            )
        self._model, self._optimizer, self._device = model, optimizer, torch.device(device)
        self._loss = _SummedLoss(model, custom_model_fwd)
        self._run: Generator[tuple[Any, Out], None, None] | None = None
        self._batches: Iterator[In] | None = None
        self.reset()

    def progress(self, dataloader_iter: Iterator[In]) -> Out:
        """Run one batch, and give its output. Raises StopIteration when none is left."""
        self._loss.training = self._model.training
        if self._run is None or dataloader_iter is not self._batches:
            self._pause()
            self._batches, self._run = dataloader_iter, self._loop.run(dataloader_iter)
        try:
            return next(self._run)[1]
        except BaseException:
            self._run = None
            raise

    def reset(self) -> None:
        """Drop the batches that were read ahead."""
        self._pause()
        options: Any = {"ahead": self.ahead, "device": self._device}
        self._loop = serrate.pipeline.TrainPipeline(self._loss, self._optimizer, **options)
        self._batches = None

    def _pause(self) -> None:
        if self._run:
            self._run.close()
        self._run = None


class TrainPipelineBase(TrainPipeline[In, Out]):
    pass


class TrainPipelineSparseDist(TrainPipeline[In, Out]):
    ahead = "ids"


class PrefetchTrainPipelineSparseDist(TrainPipeline[In, Out]):
    ahead = "rows"


class EvalPipelineSparseDist(TrainPipelineSparseDist[In, Out]):
    """Takes no step, even in training mode."""

    def __init__(self, model: nn.Module, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, None, *args, **kwargs)


class _SummedLoss(nn.Module):
    def __init__(self, model: nn.Module, forward: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self.model, self.call = model, forward

    def forward(self, batch: Any) -> Any:
        result = self.model(batch) if self.call is None else self.call(batch)
        if isinstance(result, tuple | list) and getattr(result[0], "ndim", 0) > 0:
            return result[0].sum(), *result[1:]
        return result
