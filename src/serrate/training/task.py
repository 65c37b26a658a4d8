"""The record of a run, and the hooks that are shown it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from serrate.distributed import ranks
from serrate.distributed.comm.control import Poll
from serrate.training.feed import Feed


class LastBatch(NamedTuple):
    """This rank's latest batch, with what the model made of it."""

    batch: Any
    loss: Tensor
    output: Any
    rows: int


@dataclass
class Phase:
    """A stretch of training, which lasts until an evaluation or an epoch's end, or an evaluation.

    `rows` and `loss_sum` are this rank's. `limit` is the most batches that it may take.
    """

    limit: int | None = None
    batches: int = 0
    rows: int = 0
    all_ranks_rows: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    ended: bool = False


@dataclass(eq=False, repr=False)
class Task:
    """What a hook sees. `epoch` counts from 0, and `step` is the optimizer steps taken so far.

    `metrics` is empty until `on_phase_end`, when it holds the phase's `loss` and metrics over all
    ranks, and `notes` says why any of them is NaN. `history` has a record of each ended phase.
    `seconds` is the time spent so far, by activity and by hook.
    """

    model: nn.Module
    optimizers: Sequence[Optimizer]
    hooks: Sequence["Hook"]
    train: Feed
    valid: Feed | None
    epochs: int
    accumulate: int = 1

    training: bool = True
    epoch: int = 0
    step: int = 0
    phase: Phase = field(default_factory=Phase)
    last_batch: LastBatch = field(init=False)
    last_loss: float = math.nan  # Unlike `last_batch.loss`, reading it never waits for a card.
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    stop_reason: str | None = None
    error: BaseException | None = None
    poll: Poll | None = None  # if the model is sharded over several ranks

    def stop(self, reason: str = "a hook asked to stop") -> None:
        """Take no more steps, on any rank. The steps since the last evaluation still get one."""
        self.stop_reason = self.stop_reason or reason

    @property
    def feed(self) -> Feed:
        return self.train if self.training or self.valid is None else self.valid

    @property
    def total_steps(self) -> int | None:
        """The steps in the whole run, if the training batches have a length."""
        length = self.train.length
        return None if length is None else self.epochs * math.ceil(length / self.accumulate)

    @property
    def judging(self) -> bool:
        """Whether this phase's metrics judge the model: it evaluates, or no phase does."""
        return not self.training or self.valid is None

    def __repr__(self) -> str:
        return f"Task(epoch={self.epoch}, step={self.step}, metrics={self.metrics})"


class Hook:
    """Override the events that you need. Hooks run in list order, and checkpoints after them all.

    A run resumed in the middle of a phase gets `on_start` and `on_phase_start` again, and then
    has everything that was saved put back, so neither has to know about resuming.
    """

    def on_start(self, task: Task) -> None:
        """Before the first phase, and before a checkpoint is loaded."""

    def on_phase_start(self, task: Task) -> None:
        """Before a stretch of training, or an evaluation: `task.training` says which."""

    def on_step(self, task: Task) -> None:
        """After each optimizer step, and after each batch of an evaluation."""

    def on_phase_end(self, task: Task) -> None:
        """After a phase, with `task.metrics` filled in."""

    def on_end(self, task: Task) -> None:
        """After the last phase."""

    def on_error(self, task: Task) -> None:
        """When the run fails or is interrupted, with `task.error` set."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold: numbers, text, tensors, arrays and containers of them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back a `state_dict`. By default each entry becomes an attribute."""
        for name, value in state.items():
            setattr(self, name, value)

    def parameter_state(self) -> dict[Tensor, dict[str, Tensor]]:
        """Tensors that belong to parameters, laid out and resharded like `Optimizer.state`.

        A checkpoint fills this very dict in place.
        """
        return {}


def mean_over_ranks(loss_sum: float, rows: int) -> tuple[float, int]:
    """The mean loss of every rank's rows, and how many they are. Every rank calls this."""
    loss_sum, rows = ranks.add_up(torch.tensor([loss_sum, rows], dtype=torch.float64)).tolist()
    return loss_sum / (rows or math.nan), int(rows)


def param_groups(task: Task) -> list[dict[str, Any]]:
    return [group for optimizer in task.optimizers for group in optimizer.param_groups]
