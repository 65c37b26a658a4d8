"""The loop: forward, backward and step, for every mode."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import record_function

from serrate.distributed.clipping import clip_grad_norm_
from serrate.distributed.exchange import Notes, SharedError
from serrate.distributed.replicas import replicas_of
from serrate.distributed.state import as_sequence
from serrate.errors import SerrateError
from serrate.pipeline.forwards import FORWARDS, CopyForward, Work, forwards_for
from serrate.pipeline.loader import Loader
from serrate.pipeline.window import Ticket, Window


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
        if ahead not in FORWARDS:
            raise SerrateError(f"ahead is {ahead!r}. Choose from {', '.join(FORWARDS)}.")
        if not isinstance(accumulate, int) or accumulate < 1:
            raise SerrateError(f"accumulate is {accumulate!r}. Give a number of batches, from 1.")
        if clip_norm is not None and not clip_norm > 0:
            raise SerrateError(f"clip_norm is {clip_norm}. Give a positive norm, or None.")
        self.model, self.optimizers, self.ahead = model, as_sequence(optimizer), ahead
        self.device, self.accumulate, self.clip_norm = device, accumulate, clip_norm
        self.autocast, self.by_rows, self.check_finite = autocast, by_rows, check_finite

        # These describe the batch that `run` yielded last.
        self.batch: Any = None  # on the device
        self.rows = self.global_rows = 0
        self.grad_norm: Tensor | None = None  # before clipping, with `clip_norm`
        self.stepped = False
        self.waited = 0.0  # seconds, for data
        self.early: list[str] = []  # the collections whose work had been started early

        self._loader: Loader | None = None
        self._weights: list[float] = []  # of the batches since the last step

    def run(self, batches: Iterable[Any]) -> Generator[tuple[Any, Any], None, None]:
        """Yield each batch's loss and output, after its step. Between yields the model is plain.

        Batches are read ahead on a thread. After a `break`, a run over the same iterator starts
        with those that were read and not used.
        """
        device = torch.device(self.device or _device_of(self.model))
        if self._loader is None or self._loader.batches is not batches:
            self._loader = Loader(iter(batches), device)
        self._replicas, self._weights = replicas_of(self.model), []
        forwards = forwards_for(self.model, self.ahead)
        self._notes = self._replicas.notes if self._replicas else None
        with closing(Window(self._loader, forwards, self._notes, device)) as window:
            for number, ticket in enumerate(window):
                if number:  # The first forward shows where a batch keeps its features.
                    window.upcoming()
                yield self._process(ticket, window, device)

    def _process(self, ticket: Ticket, window: Window, device: torch.device) -> tuple[Any, Any]:
        training = self.model.training and bool(self.optimizers)
        self.batch, self.rows = ticket.loaded.batch, ticket.rows
        self.global_rows = sum(ticket.rows_by_rank)
        with torch.set_grad_enabled(training):
            precision = (
                torch.autocast(device.type, self.autocast) if self.autocast else nullcontext()
            )
            with record_function("serrate::forward"), _picking_up(ticket, self._notes), precision:
                loss, output = _pair(self.model(self.batch))
            self.early = [forward.name for forward in ticket.works if forward.picked_up]
            upcoming = window.claim(window.upcoming())
            _advance(upcoming, "before_backward")
            last = len(self._weights) + 1 == self.accumulate or not upcoming.is_batch
            self.stepped = training and last
            if training:
                self._backward(loss, ticket)
            if self._notes:
                self._notes.catch_up()
            if self.check_finite:
                self._check(loss)
            if self.stepped:
                self._step(upcoming)
            else:
                _advance(upcoming, "after_tables")
            for forward, work in upcoming.works.items():
                forward.settle(work)
        self.waited, window.waited = window.waited, 0.0
        return loss.detach() if isinstance(loss, Tensor) else loss, output

    def _backward(self, loss: Tensor, ticket: Ticket) -> None:
        ranks = len(ticket.rows_by_rank)
        if not self._weights:
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        # The batches to come are taken to weigh as much as the first; `_step` corrects that.
        self._weights.append(self.global_rows if self.by_rows else 1)
        share = (self.rows * ranks if self.by_rows else 1) / self._expected_weight()
        reducing = self._replicas.deferred(self.stepped) if self._replicas else nullcontext()
        with record_function("serrate::backward"), reducing:
            (loss if share == 1 else loss * share).backward()

    def _check(self, loss: Tensor) -> None:
        total = float(loss.detach()) * self.rows if self.rows else 0.0
        total = self._notes.send("a loss", total).total() if self._notes else total
        if not math.isfinite(total):
            raise NonFiniteLoss(f"the loss is {total}. Lower the learning rate, or clip gradients.")

    def _expected_weight(self) -> float:
        return max(1, self._weights[0]) * self.accumulate

    def _step(self, upcoming: Ticket) -> None:
        correction, self._weights = self._expected_weight() / max(1, sum(self._weights)), []
        held = {
            o: [p for group in o.param_groups for p in group["params"]] for o in self.optimizers
        }
        if correction != 1 or self.clip_norm:
            self._await_gradients(self.model.parameters())
            for parameter in (p for each in held.values() for p in each if correction != 1):
                if parameter.grad is not None:
                    parameter.grad.mul_(correction)
            if self.clip_norm:
                self.grad_norm = clip_grad_norm_(self.model, self.clip_norm)
        tables = {
            weight for forward in upcoming.works for weight in forward.collection.parameters()
        }
        for of_tables in (True, False):
            for optimizer, parameters in held.items():
                if of_tables != tables.isdisjoint(parameters):
                    self._await_gradients(parameters)
                    with record_function("serrate::step"):
                        optimizer.step()
            if of_tables:
                _advance(upcoming, "after_tables")
        self._await_gradients(self.model.parameters())

    def _await_gradients(self, parameters: Iterable[Tensor]) -> None:
        if self._replicas and not self._replicas.parameters.keys().isdisjoint(parameters):
            with record_function("serrate::wait_for_gradients"):
                self._replicas.finish()


def _advance(ticket: Ticket, moment: str) -> None:
    for forward, work in ticket.works.items():
        if forward.moment == moment and ticket.is_batch:
            with record_function("serrate::look_up_early"):
                forward.advance(work)


@contextmanager
def _picking_up(ticket: Ticket, notes: Notes | None) -> Iterator[None]:
    """For the length of one forward pass, put the mode's forward in each collection's place."""
    own: dict[CopyForward, Any] = {}
    for forward, work in ticket.works.items():
        forward.batch, forward.work, forward.picked_up = ticket.loaded.batch, work, False
        own[forward] = vars(forward.collection).get("forward")
        forward.collection.forward = forward
    try:
        yield
        if notes:
            notes.mention("the end of a forward pass")
    except Exception as error:
        if notes and not isinstance(error, SharedError):
            with suppress(RuntimeError):  # The other ranks may be gone.
                notes.send("an error")
        raise
    finally:
        for forward, replaced in own.items():
            forward.batch, forward.work = None, Work()
            del forward.collection.forward
            if replaced:
                forward.collection.forward = replaced


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise SerrateError(
            f"the model must return (loss, output), and returned a {type(result).__name__}. Wrap it"
            " in serrate.models.WithLoss, or return such a pair."
        )
    return result[0], result[1]


def _device_of(model: nn.Module) -> torch.device:
    """A table behind a row cache stays on the host, so any other device takes precedence."""
    devices = (tensor.device for tensor in (*model.parameters(), *model.buffers()))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
