"""What a person is shown: the model's parts, how far the run has come, and what it measured."""

import shutil
import time
from collections import defaultdict
from datetime import timedelta

from torch import Tensor

from serrate.printing import format_table
from serrate.training.console import in_notebook, on_terminal, say, show
from serrate.training.settings import require_number
from serrate.training.task import Hook, Task

_BAR = 20
_REDRAW_SECONDS = 0.1


class Progress(Hook):
    """Prints a line for each phase. In between, a terminal gets a live bar, and anything else a
    plain line every `every_seconds`. A notebook gets one live line, which ends as the last phase's.
    """

    def __init__(self, every_seconds: float = 30) -> None:
        require_number("every_seconds", every_seconds)
        self.every_seconds = every_seconds
        self._said, self._last = set[str](), ""

    def on_phase_start(self, task: Task) -> None:
        self._live = on_terminal() or in_notebook()
        self._interval = _REDRAW_SECONDS if self._live else self.every_seconds
        self._shown_at = time.monotonic()

    def on_step(self, task: Task) -> None:
        if time.monotonic() - self._shown_at < self._interval:
            return
        self._shown_at, phase = time.monotonic(), task.phase
        parts = [_place(task), f"loss {phase.loss_sum / max(phase.rows, 1):.4f}", _speed(task)]
        if (total := task.total_steps) and task.step:
            done = min(task.step / total, 1)
            left = sum(task.seconds.values()) * (1 - done) / done
            parts.append(f"{done:4.0%}, {timedelta(seconds=round(left))} left")
            if self._live:
                parts.append(f"[{'#' * round(done * _BAR):.<{_BAR}}]")
        if self._live:
            width = None if in_notebook() else shutil.get_terminal_size().columns - 1
            show("  ".join(parts)[:width])
        else:
            say("  ".join(parts))

    def on_phase_end(self, task: Task) -> None:
        values = [f"{name} {value:.4f}" for name, value in task.metrics.items()]
        self._last = "  ".join([_place(task), *values, _speed(task)])
        (show if in_notebook() else say)(self._last)
        for note in task.notes:
            if note not in self._said:
                self._said.add(note)
                say(f"note: {note}")

    def on_end(self, task: Task) -> None:
        if in_notebook() and self._last:
            say(self._last)
        if task.stop_reason:
            say(f"stopped at step {task.step:,}: {task.stop_reason}")

    def on_error(self, task: Task) -> None:
        show("")


class Summary(Hook):
    """Prints each module that holds parameters. A sharded table is shown whole."""

    def on_start(self, task: Task) -> None:
        state = task.model.state_dict()
        held: dict[str, list[Tensor]] = defaultdict(list)
        frozen = set()
        for key, parameter in task.model.named_parameters():
            owner = key.rpartition(".")[0]
            held[owner].append(state.get(key, parameter))
            if not parameter.requires_grad:
                frozen.add(owner)
        rows, modules = [], dict(task.model.named_modules())
        for owner, tensors in held.items():
            kind = type(modules[owner]).__name__ + " (frozen)" * (owner in frozen)
            shapes = ", ".join("x".join(map(str, tensor.shape)) or "1" for tensor in tensors)
            rows.append([owner or "(model)", kind, shapes, *_sizes(tensors)])
        rows.append(["total", "", "", *_sizes([t for tensors in held.values() for t in tensors])])
        say(format_table(["module", "kind", "shapes", "parameters", "MB"], rows, right=(3, 4)))


def _place(task: Task) -> str:
    name = "train" if task.training else "valid"
    return f"epoch {task.epoch + 1}/{task.epochs}  step {task.step:,}  {name}"


def _speed(task: Task) -> str:
    return f"{task.phase.all_ranks_rows / max(task.phase.seconds, 1e-9):,.0f} rows/s"


def _sizes(tensors: list[Tensor]) -> list[str]:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return [f"{sum(tensor.numel() for tensor in tensors):,}", f"{size / 1e6:,.2f}"]
