"""A run's numbers for TensorBoard, MLflow, or Weights & Biases. Each needs an extra."""

import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from serrate.errors import SerrateError
from serrate.training.hooks.logs import Log
from serrate.training.task import Task


class TensorBoard(Log):
    """Writes scalars such as `step/loss` and `valid/auc`."""

    def __init__(self, folder: str | Path, every: int = 20) -> None:
        super().__init__(every)
        self._open = _require("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self.folder = Path(folder)
        self._writer: Any = None

    def write(self, record: Mapping[str, Any]) -> None:
        step = record["step"]
        # Purging hides what a killed run wrote after its last checkpoint.
        self._writer = self._writer or self._open(str(self.folder), purge_step=step + 1)
        for tag, value in _scalars(record).items():
            self._writer.add_scalar(tag, value, step)
        if record["phase"] != "step":
            self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


class _Tracker(Log):
    """Logs to the tracker's run that the caller has open, or else to one of its own, which a
    resumed run goes on with."""

    run_id: str | None = None  # Of its own.
    _failed = False

    def on_start(self, task: Task) -> None:
        super().on_start(task)
        self.run_id, self._failed = None, False

    def on_error(self, task: Task) -> None:
        self._failed = True
        self.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"run_id": self.run_id}


class MLflow(_Tracker):
    """The same scalars. MLflow's own settings stand in for `tracking_uri` and `experiment`."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        every: int = 20,
    ) -> None:
        super().__init__(every)
        self._mlflow, self._opened = _require("mlflow", "mlflow"), False
        self.tracking_uri, self.experiment, self.run_name = tracking_uri, experiment, run_name

    def write(self, record: Mapping[str, Any]) -> None:
        if not self._mlflow.active_run():
            if self.tracking_uri:
                self._mlflow.set_tracking_uri(self.tracking_uri)
            if self.experiment:
                self._mlflow.set_experiment(self.experiment)
            run = self._mlflow.start_run(self.run_id, run_name=self.run_name)
            self.run_id, self._opened = run.info.run_id, True
        # MLflow refuses a name such as `ndcg@10`.
        named = {
            re.sub(r"[^\w /-]", "_", n.replace("@", "_at_")): v for n, v in _scalars(record).items()
        }
        self._mlflow.log_metrics(named, record["step"])

    def close(self) -> None:
        if self._opened:
            self._opened = False
            self._mlflow.end_run("FAILED" if self._failed else "FINISHED")


class WandB(_Tracker):
    """The same scalars. The `options`, such as `project` and `mode`, go to `wandb.init`."""

    def __init__(self, run_name: str | None = None, every: int = 20, **options: Any) -> None:
        super().__init__(every)
        self._wandb, self._opened = _require("wandb", "wandb"), False
        self.options = {"name": run_name, **options}

    def write(self, record: Mapping[str, Any]) -> None:
        if not self._wandb.run:
            resumed = {"id": self.run_id, "resume": "allow"} if self.run_id else {}
            self.run_id, self._opened = self._wandb.init(**self.options | resumed).id, True
        # W&B's own step may never go back, as ours does after a kill.
        self._wandb.run.log(_scalars(record) | {"global_step": record["step"]})

    def close(self) -> None:
        if self._opened:
            self._opened = False
            self._wandb.finish(int(self._failed))


def _scalars(record: Mapping[str, Any]) -> dict[str, float]:
    rates = {f"lr/{number}": rate for number, rate in enumerate(record.get("lr", ()))}
    names = (name for name in record if name not in ("phase", "epoch", "step", "lr"))
    return rates | {f"{record['phase']}/{name}": float(record[name]) for name in names}


def _require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise SerrateError(
            f"these logs need the {extra} package: pip install 'serrate[{extra}]'"
        ) from error
