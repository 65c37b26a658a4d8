"""Each tracker's own reader finds what was logged, in a local store."""

import pytest
import torch

from serrate import Trainer
from serrate.training import hooks
from serrate.training.hooks.named import make_hook

ONE = torch.ones(1)


def test_tensorboard_reads_what_was_logged(line, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Trainer(*line, [hooks.TensorBoard(tmp_path, every=1)]).fit([ONE] * 2, [ONE])
    events = reading.EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("step/loss")] == [(1, 0), (2, -1)]
    assert events.Scalars("valid/loss")[0].value == -2


def test_mlflow_has_one_run_through_a_failure_and_a_resume(line, hook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = f"sqlite:///{tmp_path}/mlflow.db"
    settings = {"DISABLE_TELEMETRY": "true", "TRACKING_URI": store, "EXPERIMENT_ID": "0"}
    for name, value in settings.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    mlflow = pytest.importorskip("mlflow")

    def fit(failing_step):
        made = [
            hook(
                on_step=lambda task: 1 / (task.step - failing_step),
                on_phase_end=lambda task: task.metrics.update({"ndcg@10/a$b": 0.5}),
            ),
            make_hook("mlflow", {"tracking_uri": store, "run_name": "first", "every": 1}),
            hooks.Checkpoint("saved", resume=True, every_steps=1),
        ]
        Trainer(*line, made).fit([ONE] * 3, [ONE])

    client = mlflow.MlflowClient(store)
    with pytest.raises(ZeroDivisionError):
        fit(2)
    assert [run.info.status for run in client.search_runs("0")] == ["FAILED"]
    fit(9)
    (run,) = client.search_runs("0")
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    losses = client.get_metric_history(run.info.run_id, "step/loss")
    assert sorted((each.step, each.value) for each in losses) == [(1, 0), (2, -1), (3, -2)]
    assert run.data.metrics["valid/ndcg_at_10/a_b"] == 0.5

    with mlflow.start_run() as own:
        Trainer(*line, [hooks.MLflow()]).fit([ONE], [ONE])
        assert client.get_run(own.info.run_id).info.status == "RUNNING"
    assert client.get_run(own.info.run_id).data.metrics["valid/loss"] == -4


@pytest.mark.slow
def test_an_offline_run_of_wandb_holds_what_was_logged(line, hook, tmp_path, monkeypatch):
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    folders = dict.fromkeys(["DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))
    for name, value in (quiet | folders).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb, summary = pytest.importorskip("wandb"), {}
    unwatched = dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info"], True)
    logger = make_hook("wandb", {"project": "p", "settings": unwatched, "every": 1})
    reader = hook(on_end=lambda task: summary.update(dict(wandb.run.summary)))
    try:
        Trainer(*line, [reader, logger]).fit([ONE] * 2, [ONE])
    finally:
        wandb.teardown()
    assert (summary["step/loss"], summary["valid/loss"], summary["global_step"]) == (-1, -2, 2)
    (stored,) = tmp_path.glob(f"wandb/offline-run-*/run-{logger.run_id}.wandb")
    assert wandb.run is None and b"valid/loss" in stored.read_bytes()
