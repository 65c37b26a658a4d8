"""When to save a run, what to keep, and going back to it: on a resume, or for its best weights."""

import copy
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

from serrate.checkpoint.state import load_state
from serrate.distributed import ranks
from serrate.distributed.comm.collectives import tally
from serrate.errors import SerrateError
from serrate.storage import lock_folder, remove_drafts
from serrate.training import checkpoints
from serrate.training.console import say
from serrate.training.hooks.best import Mode, Watcher
from serrate.training.settings import as_json, require_count, require_number, require_same
from serrate.training.task import Hook, Task


class Checkpoint(Hook):
    """Saves the run after each epoch, every `every_seconds` and every `every_steps`.

    It keeps the last `keep`, and the best: by the metric `best`, or else by the metric of a
    BestWeights hook, or else by validation loss. With `resume` the run goes on from the newest
    sound checkpoint, exactly as if it had never stopped, provided that `settings` (anything that
    decides the result, as JSON) are unchanged. SIGTERM and Ctrl-C save, then raise SystemExit.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        resume: bool = False,
        every_seconds: float | None = 300,
        every_steps: int | None = None,
        keep: int = 2,
        best: str | None = None,
        mode: Mode = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        require_count("keep", keep)
        if every_seconds is not None:
            require_number("every_seconds", every_seconds)
        if every_steps is not None:
            require_count("every_steps", every_steps)
        self.folder, self.resume, self.keep = Path(folder), resume, keep
        self.every_seconds, self.every_steps = every_seconds, every_steps
        self.settings = as_json(settings or {})
        self._watcher, self._named_best = Watcher(best or "loss", mode=mode), best is not None
        self._other_watchers: list[Watcher] = []
        self._signals = DeferredSignals()
        self._held = ExitStack()

    def keep_best_of(self, watcher: Watcher) -> None:
        """Also keep, for this run, the checkpoint at which another hook's metric was best."""
        self._other_watchers.append(watcher)

    def evaluated_at(self, step: int) -> Path:
        """The checkpoint kept because the evaluation at `step` was the best."""
        return Path(self.folder, self._recent[-1]["best"][str(step)])

    def on_start(self, task: Task) -> None:
        self._watcher.on_start(task)
        # The last few checkpoints, each with the best ones as of then: going back needs those.
        self._recent: list[dict[str, Any]] = []
        self._mid_phase: Path | None = None
        self._number, name = ranks.on_first_rank(self._claim_folder)
        if name:
            path = self.folder / name
            notes = checkpoints.read_notes(path)
            require_same(notes["settings"], self._all_settings(task), self.folder)
            self._recent = notes["recent"]
            self._load(path, task)
            self._mid_phase = None if task.phase.ended else path
            say(f"resuming from {path}")
        self._saved_at = time.monotonic()
        self._held.enter_context(self._signals)

    def on_phase_start(self, task: Task) -> None:
        if self._mid_phase:  # The other hooks have now started this phase twice: undo that.
            self._load(self._mid_phase, task)
            self._mid_phase = None

    def on_step(self, task: Task) -> None:
        every = self.every_steps if task.training else None
        due = every is not None and task.step % every == 0
        if due or not task.poll or task.poll.meeting:
            self._save_if(task, due)
        if task.poll:  # The ranks then meet after the next step, and need not after every one.
            task.poll.asks_to_meet = self._overdue() or bool(self._signals.received)

    def on_phase_end(self, task: Task) -> None:
        if not task.training or self._named_best:
            self._watcher.on_phase_end(task)
        best = any(watcher.best.step == task.step for watcher in self._watchers())
        self._save_if(task, task.judging and (best or task.train.exhausted or task.stop_reason))

    def on_end(self, task: Task) -> None:
        self._other_watchers = []
        self._held.close()

    def on_error(self, task: Task) -> None:
        self.on_end(task)

    def state_dict(self) -> dict[str, Any]:
        return self._watcher.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watcher.load_state_dict(state)

    def _claim_folder(self) -> tuple[int, str | None]:
        """The last number used, and the checkpoint to resume from."""
        self._held.enter_context(lock_folder(self.folder))
        found = checkpoints.numbered(self.folder)
        if found and not self.resume:
            raise SerrateError(
                f"{self.folder} already holds checkpoints. Resume from them, or use another folder."
            )
        path = checkpoints.newest(self.folder)
        remove_drafts(self.folder)
        return max(found, default=0), path.name if path else None

    def _load(self, path: Path, task: Task) -> None:
        with ranks.together():
            checkpoints.load(path, task)

    def _overdue(self) -> bool:
        waited = time.monotonic() - self._saved_at
        return self.every_seconds is not None and waited >= self.every_seconds

    def _save_if(self, task: Task, due: object) -> None:
        due, received = bool(due) or self._overdue(), self._signals.received
        if ranks.world_size() > 1:  # Clocks and signals differ between ranks.
            due, total, signalled = tally(due, received, received > 0)
            received = signalled and (received or total // signalled)
        if due or received:
            path = self._save(task)
            if received:
                cause = "Ctrl-C" if received == signal.SIGINT else "SIGTERM"
                say(f"stopped by {cause} at step {task.step:,}; resume to go on from {path}")
                raise SystemExit(128 + received)

    def _save(self, task: Task) -> Path:
        self._number += 1
        path = self.folder / f"{self._number:04d}-step-{task.step}"
        known = self._recent[-1]["best"] if self._recent else {}
        steps = {str(w.best.step) for w in self._watchers() if w.best.step is not None}
        entry = {"name": path.name, "best": {s: known.get(s, path.name) for s in sorted(steps)}}
        recent = [*self._recent, entry][-self.keep :]
        try:
            checkpoints.save(path, task, {"settings": self._all_settings(task), "recent": recent})
        except OSError as error:
            earlier = f" {self._recent[-1]['name']} is intact." if self._recent else ""
            raise SerrateError(
                f"cannot save a checkpoint in {self.folder}: {error.strerror or error}.{earlier}"
                " Free some space or mend the disk, then resume."
            ) from error
        self._recent, self._saved_at = recent, time.monotonic()
        if ranks.rank() == 0:
            kept = {name for each in recent for name in (each["name"], *each["best"].values())}
            for old in checkpoints.numbered(self.folder).values():
                if old.name not in kept:
                    checkpoints.remove(old)
        return path

    def _watchers(self) -> list[Watcher]:
        own = self._named_best or not self._other_watchers
        return [self._watcher] * own + self._other_watchers

    def _all_settings(self, task: Task) -> dict[str, Any]:
        return {
            "hooks": [type(hook).__name__ for hook in task.hooks],
            "optimizers": [type(optimizer).__name__ for optimizer in task.optimizers],
            "batches an epoch": task.train.length,
            "validation": task.valid is not None,
            "accumulate": task.accumulate,
            **self.settings,
        }


class BestWeights(Watcher):
    """Leaves the model as it was at its best evaluation, which `best.step` and `best.value` name.

    Beside a Checkpoint hook those weights wait on disk; otherwise a copy is held in memory. With
    `ends_only`, just an evaluation before the first step and the last one take part.
    """

    def __init__(self, metric: str = "loss", *, mode: Mode = None, ends_only: bool = False) -> None:
        super().__init__(metric, mode=mode)
        self.ends_only = ends_only
        self._checkpoint: Checkpoint | None = None
        self._copy: dict[str, Any] = {}

    def on_start(self, task: Task) -> None:
        if task.valid is None:
            raise SerrateError("BestWeights needs validation batches. Pass some to `fit`.")
        super().on_start(task)
        self._checkpoint = next((h for h in task.hooks if isinstance(h, Checkpoint)), None)
        if self._checkpoint:
            self._checkpoint.keep_best_of(self)

    def on_phase_end(self, task: Task) -> None:
        last = task.stop_reason or (task.train.exhausted and task.epoch + 1 == task.epochs)
        if last or not task.step or not self.ends_only:
            super().on_phase_end(task)

    def on_better(self, task: Task) -> None:
        if not self._checkpoint:
            self._copy = {}  # Free the old copy before making the new one.
            self._copy = copy.deepcopy(task.model.state_dict())

    def on_end(self, task: Task) -> None:
        step, weights, self._copy = self.best.step, self._copy, {}
        if step is None or step == task.step:
            return
        if self._checkpoint:
            state = self._checkpoint.evaluated_at(step) / checkpoints.STATE
            with ranks.together():  # If no step helped, the optimizers should remember none.
                load_state(state, task.model, () if step else task.optimizers)
        else:
            task.model.load_state_dict(weights)


class DeferredSignals:
    """While entered, notes a signal in `received`. Ctrl-C a second time interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._since = 0.0
        self._former: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGINT, signal.SIGTERM
            self._former = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
        # One key press reaches a worker twice: from the terminal, and from its launcher.
        elif number == signal.SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt
