"""A few training steps under the torch profiler."""

from pathlib import Path

import torch

from serrate.distributed import ranks
from serrate.storage import atomic
from serrate.training.settings import require_count
from serrate.training.task import Hook, Task


class Profiler(Hook):
    """Records `steps` steps, after `skip` that warm up.

    Each rank writes `trace-<rank>.json`, for Perfetto, and `operators-<rank>.txt`, a table.
    """

    def __init__(self, folder: str | Path, skip: int = 5, steps: int = 5) -> None:
        require_count("skip", skip, least=0)
        require_count("steps", steps)
        self.folder, self.skip, self.steps = Path(folder), skip, steps
        self._profile: torch.profiler.profile | None = None

    def on_phase_start(self, task: Task) -> None:
        self.on_step(task)

    def on_step(self, task: Task) -> None:
        if task.step >= self.skip + self.steps:
            self.on_end(task)
        elif task.training and task.step >= self.skip and self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def on_end(self, task: Task) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        profile.stop()
        with atomic(self.folder / f"trace-{ranks.rank()}.json") as draft:
            profile.export_chrome_trace(str(draft))
        table = profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=40)
        with atomic(self.folder / f"operators-{ranks.rank()}.txt") as draft:
            draft.write_text(table, encoding="utf-8")

    def on_error(self, task: Task) -> None:
        self.on_end(task)
