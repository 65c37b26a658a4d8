"""The loop: forward, backward and step, for every mode."""

import math
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from serrate.checkpoint.state import as_sequence
from serrate.distributed.clipping import clip_grad_norm_
from serrate.distributed.comm.control import Poll
from serrate.distributed.sharding import device_of
from serrate.distributed.tables.data_parallel import replicas_of
from serrate.distributed.tables.optimizer_state import parameters_of
from serrate.errors import SerrateError
from serrate.kernels import raise_faults
from serrate.kernels.faults import checking_later
from serrate.kernels.transfers import download
from serrate.pipeline.forwards import MOMENTS, forwards_for, picking_up
from serrate.pipeline.loader import AS_IT_IS, Loader, stage
from serrate.pipeline.window import PendingBatch, Window


class NonFiniteLoss(SerrateError):
    """A loss was NaN or infinite on some rank. No rank has taken the step."""


class TrainPipeline:
    """Trains `model`, whose forward returns `(loss, output)`, working on later batches meanwhile.

    It evaluates instead while the model is in eval mode, or if there is no optimizer. `ahead` says
    how much is done early: `copy`, `ids`, `rows`, `lookup` or `stale_lookup`. All but the last give
    a plain loop's results to the bit.

    A step follows every `accumulate` batches, and the last, with the mean of their gradients. With
    `by_rows`, batches and ranks count in that mean by their rows, as if they were one batch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        ahead: str = "ids",
        device: torch.device | str | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        autocast: torch.dtype | None = None,
        by_rows: bool = False,
        check_finite: bool = False,
    ) -> None:
        if ahead not in MOMENTS:
            raise SerrateError(f"ahead is {ahead!r}. Choose from {', '.join(MOMENTS)}.")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise SerrateError(f"accumulate is {accumulate!r}. Give a number of batches, from 1.")
        if clip_norm is not None and not clip_norm > 0:
            raise SerrateError(f"clip_norm is {clip_norm}. Give a positive norm, or None.")
        if autocast and not isinstance(autocast, torch.dtype):
            raise SerrateError(f"autocast is {autocast!r}. Give torch.bfloat16, or None.")
        self.model, self.optimizers, self.ahead = model, as_sequence(optimizer), ahead
        self.device, self.accumulate, self.clip_norm = device, accumulate, clip_norm
        self.autocast, self.by_rows, self.check_finite = autocast, by_rows, check_finite
        self._loaders: dict[bool, Loader] = {}  # the latest in training, and in evaluation
        self.poll: Poll | None = None  # With one, a rank of a sharded model can end every `run`.

        # These describe the batch that `run` yielded last.
        self.batch: Any = None  # on the device
        self.rows = self.global_rows = 0
        self.grad_norm: Tensor | None = None  # before clipping, with `clip_norm`
        self.loss_value: float | None = None  # with `check_finite`
        self.stepped = False
        self.waited = 0.0  # seconds, for data
        self.early: list[str] = []  # the collections whose work had been started early

    def run(self, batches: Iterable[Any]) -> Generator[tuple[Any, Any], None, None]:
        """Yield each batch's loss and output, after its step. Between yields the model is plain.

        Batches are read ahead on a thread. After a `break`, a run over the same iterator starts
        with those that were read and not used.
        """
        device = torch.device(self.device or device_of(self.model))
        known = (loader for loader in self._loaders.values() if loader.batches is batches)
        loader = self._loaders[self.model.training] = next(known, None) or Loader(batches, device)
        self._replicas = replicas = replicas_of(self.model)
        self._control = control = replicas.control if replicas else None
        forwards = forwards_for(self.model, self.ahead)
        weights: list[int] = []  # of the batches since the last step
        with closing(Window(loader, forwards, control, device, self.poll)) as window:
            for pending in window:
                training = self.model.training and bool(self.optimizers)
                for optimizer in self.optimizers if training and not weights else ():
                    optimizer.zero_grad()
                with (
                    torch.set_grad_enabled(training),
                    control.sharing_errors() if control else AS_IT_IS,
                ):
                    loss, output = self._forward(pending, device)
                    upcoming = window.claim(window.upcoming())
                    upcoming.advance("before_backward")
                    due = len(weights) + 1 == self.accumulate or not upcoming.is_batch
                    self.stepped = training and due
                    # The card has the backward pass to go on with while the host waits for this.
                    read_loss = download(loss.detach()) if self.check_finite else None
                    if training:
                        self._backward(loss, weights)
                    loss = loss.detach() if isinstance(loss, Tensor) else loss  # Frees its graph.
                    self.loss_value = read_loss() if read_loss else None
                    self._share_gradients_and_loss()
                    self._step(upcoming, weights)
                self.waited, window.waited = window.waited, 0.0
                yield loss, output
        raise_faults()

    def _forward(self, pending: PendingBatch, device: torch.device) -> Sequence[Any]:
        self.batch, self.rows, self.global_rows = pending.batch, pending.rows, pending.global_rows
        precision = torch.autocast(device.type, self.autocast) if self.autocast else AS_IT_IS
        early = picking_up(pending.works, self.batch) if pending.works else AS_IT_IS
        checks = checking_later() if device.type == "cuda" else AS_IT_IS
        with stage("forward"), early, precision, checks:
            result = self.model(self.batch)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise SerrateError(
                f"the model must return (loss, output), and returned a {type(result).__name__}."
                " Wrap it in serrate.models.WithLoss, or return such a pair."
            )
        self.early = [forward.name for forward in pending.works if forward.picked_up]
        return result

    def _backward(self, loss: Tensor, weights: list[int]) -> None:
        # The batches to come are taken to weigh as much as the first; `_step` corrects that.
        weights.append(self.global_rows if self.by_rows else 1)
        own = self.rows * (self._control.ranks if self._control else 1) if self.by_rows else 1
        share = own / (max(1, weights[0]) * self.accumulate)
        reducing = self._replicas.deferred() if self._replicas else AS_IT_IS
        with stage("backward"), reducing:
            (loss if share == 1 else loss * share).backward()

    def _share_gradients_and_loss(self) -> None:
        """In a step, the loss goes along with a message that the ranks exchange anyway."""
        total = (self.loss_value or 0.0) * self.rows if self.rows else 0.0
        message = self._replicas.start(total) if self._replicas and self.stepped else None
        if self.check_finite and self._control:
            total = (message or self._control.send("a loss", total)).total()
        if not math.isfinite(total):
            raise NonFiniteLoss(f"the loss is {total}. Lower the learning rate, or clip gradients.")

    def _step(self, upcoming: PendingBatch, weights: list[int]) -> None:
        """Tables go first, so that an early lookup and the dense gradients travel meanwhile."""
        if self.stepped:
            correction = max(1, weights[0]) * self.accumulate / max(1, sum(weights))
            weights.clear()
            if correction != 1 or self.clip_norm:
                self._await_gradients()
            for parameter in chain(*map(parameters_of, self.optimizers)) if correction != 1 else ():
                if parameter.grad is not None:
                    parameter.grad.mul_(correction)
            if self.clip_norm:
                self.grad_norm = clip_grad_norm_(self.model, self.clip_norm)
        due = self.optimizers if self.stepped else ()
        tables = {table.weight for forward in upcoming.works for table in forward.tables}
        first = [o for o in due if not tables.isdisjoint(parameters_of(o))] if tables else []
        self._step_each(first)
        upcoming.advance("after_tables")
        self._step_each([optimizer for optimizer in due if optimizer not in first])
        self._await_gradients()
        for forward, work in upcoming.works.items():
            forward.settle(work)

    def _step_each(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self._await_gradients(optimizer)
            with stage("step"):
                optimizer.step()

    def _await_gradients(self, optimizer: Optimizer | None = None) -> None:
        if self._replicas:
            with stage("wait_for_gradients"):
                self._replicas.finish(parameters_of(optimizer) if optimizer else None)
