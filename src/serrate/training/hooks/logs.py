"""A run's numbers as records, and as JSON Lines. Rank 0 writes, for all ranks."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.storage import writing
from serrate.training.settings import require_count
from serrate.training.task import Hook, Task, mean_over_ranks, param_groups


class Log(Hook, ABC):
    """Makes a record of every `every` steps, with their mean loss, and one of each phase."""

    def __init__(self, every: int) -> None:
        require_count("every", every)
        self.every = every
        self.loss_sum, self.rows = 0.0, 0

    @abstractmethod
    def write(self, record: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def on_start(self, task: Task) -> None:
        self.loss_sum, self.rows = 0.0, 0

    def on_step(self, task: Task) -> None:
        if not task.training:
            return
        if rows := task.last_batch.rows:
            self.loss_sum += task.last_loss * rows
            self.rows += rows
        if task.step % self.every == 0:
            loss, _ = mean_over_ranks(self.loss_sum, self.rows)
            self.loss_sum, self.rows = 0.0, 0
            rates = [float(group["lr"]) for group in param_groups(task)]
            record = {"phase": "step", "epoch": task.epoch, "step": task.step}
            self._emit({**record, "loss": loss, "lr": rates})

    def on_phase_end(self, task: Task) -> None:
        self._emit(task.history[-1] | task.metrics)  # An earlier hook may have added a metric.

    def on_end(self, task: Task) -> None:
        self.close()

    def on_error(self, task: Task) -> None:
        self.close()

    def state_dict(self) -> dict[str, Any]:
        return {"loss_sum": self.loss_sum, "rows": self.rows}

    def _emit(self, record: Mapping[str, Any]) -> None:
        if ranks.rank() == 0:
            self.write(record)


class JsonLog(Log):
    """Writes one JSON object a line. A resumed run first drops the lines after its checkpoint."""

    VERSION = 1

    def __init__(self, path: str | Path, every: int = 20) -> None:
        super().__init__(every)
        self.path = Path(path)
        self.size = 0
        self._file: BinaryIO | None = None

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        self.size = 0

    def on_end(self, task: Task) -> None:
        record = {"phase": "end", "step": task.step, "stop_reason": task.stop_reason}
        self._emit({**record, "seconds": task.seconds})
        self.close()

    def write(self, record: Mapping[str, Any]) -> None:
        if self._file is None:  # Not in `on_start`, which comes before the checkpoint is loaded.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab")
            if self._file.tell() < self.size:
                self.size = 0
            if self._file.truncate(self.size) == 0:
                self.write({"format": "serrate.log", "version": self.VERSION})
        fields = {key: _finite_or_none(value) for key, value in record.items()}
        with writing(self.path):
            self.size += self._file.write(f"{json.dumps(fields, default=float)}\n".encode())
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with writing(self.path):
                file.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"size": self.size}


def read_log(path: Path) -> list[dict[str, Any]]:
    """The records of a JsonLog file."""
    try:
        header, *records = map(json.loads, path.read_bytes().splitlines())
        version = header["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise SerrateError(f"{path} is damaged ({error}). Delete it, and resume.") from error
    if version > JsonLog.VERSION:
        raise SerrateError(f"{path} has log format version {version}. Upgrade Serrate to read it.")
    return records


def _finite_or_none(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
