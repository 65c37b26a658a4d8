import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from serrate import Predictor, SerrateError
from serrate.storage import lock_folder
from serrate.workflow import evaluate, train

EXAMPLES = Path(__file__).parents[2] / "examples"

FAIL_ONCE = """
from pathlib import Path
from serrate import Hook

class FailOnce(Hook):
    def __init__(self, step):
        self.step, self.marker = step, Path(__file__).with_suffix(".failed")

    def on_step(self, task):
        if task.step == self.step and not self.marker.exists():
            self.marker.touch()
            raise RuntimeError("power cut")
"""


def scores(run, rows, **options):
    return Predictor.load(run, **options).predict(rows)


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()[1:]]


def test_a_run_stores_its_results_as_evaluate_gives_them(run, files):
    results = json.loads((run / "metrics.json").read_text())["results"]
    assert results["test"] == evaluate(run, files / "test.csv")
    assert results["test"]["auc"] > 0.6
    assert "user_id" in (run / "report.html").read_text()
    assert not list(run.rglob(".partial-*"))


def test_the_stored_model_is_the_one_that_validated_best(clicks, quick, tmp_path):
    recipe = quick(training={"epochs": 20, "patience": 2, "calibrate": False})
    results = train(clicks[:3000], tmp_path, valid=clicks[3000:], recipe=recipe)
    losses = [record["loss"] for record in log_of(tmp_path) if record["phase"] == "valid"]
    assert np.argmin(losses) == len(losses) - 3
    assert evaluate(tmp_path, clicks[3000:])["log_loss"] == pytest.approx(min(losses), abs=1e-5)
    assert results["valid"]["log_loss"] == pytest.approx(min(losses), abs=1e-5)


def test_the_stored_recipe_repeats_the_run_and_another_seed_does_not(
    run, files, clicks, quick, tmp_path
):
    before = torch.get_rng_state()
    train(files / "train.csv", tmp_path / "same", recipe=run / "recipe.toml")
    train(files / "train.csv", tmp_path / "other", recipe=quick(training={"seed": 1}))
    assert np.array_equal(scores(tmp_path / "same", clicks), scores(run, clicks))
    assert not np.allclose(scores(tmp_path / "other", clicks), scores(run, clicks))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_trains_as_its_arrow_table_does(clicks, quick, tmp_path, library):
    module = pytest.importorskip(library)
    frame = clicks.to_pandas() if library == "pandas" else module.from_arrow(clicks)
    results = [
        train(data, tmp_path / str(n), recipe=quick()) for n, data in enumerate([clicks, frame])
    ]
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"data": {"label": "clickd"}}, "clicked"),
        ({"data": {"label": []}}, "--label"),
        ({"model": {"name": "deepfn"}}, "deepfm"),
        ({"model": {"droput": 0.1}}, "Did you mean 'dropout'"),
        ({"model": {"widht": 8}}, "Did you mean 'width'"),
        ({"tables": {"user": {"width": 8}}}, "Did you mean 'user_id'"),
        ({"optimizer": {"tables": {"name": "Adamm"}}}, "Did you mean 'Adam'"),
        ({"optimizer": {"dense": {"weight_decai": 0.1}}}, "Did you mean 'weight_decay'"),
        ({"optimizer": {"dense": {"lr": "fast"}}}, "optimizer.dense"),
        ({"schedule": {"name": "cosine", "warm_up": 3}}, "Did you mean 'warmup'"),
        ({"hooks": [{"name": "absent.py:Hook"}]}, "absent.py"),
        ({"training": {"metric": "acu"}}, "acu"),
        ({"training": {"metric": "grouped_auc"}}, "--group"),
        ({"training": {"metric": "rmse"}}, "Choose from loss, auc"),
        ({"optimizer": {"dense": {"name": "SGD", "lr": 1e30}}}, "not finite"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(files, quick, tmp_path, sections, message):
    with pytest.raises(SerrateError, match=message):
        train(files / "train.csv", tmp_path / "runs" / "first", recipe=quick(**sections))
    assert not list(tmp_path.iterdir())


def test_test_data_that_lack_a_column_are_refused_before_training(clicks, quick, tmp_path, capsys):
    with pytest.raises(SerrateError, match="price"):
        train(clicks, tmp_path / "run", test=clicks.drop_columns("price"), recipe=quick())
    assert "epoch" not in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_bad_test_row_does_not_lose_the_model(run, files, clicks, quick, tmp_path):
    bad, out = tmp_path / "bad.csv", tmp_path / "run"
    bad.write_text((files / "test.csv").read_text() + "1,1,phone,cheap,new,1\n")
    with pytest.raises(SerrateError, match="cheap"):
        train(files / "train.csv", out, test=bad, recipe=quick())
    assert np.array_equal(scores(out, clicks), scores(run, clicks))
    results = train(files / "train.csv", out, test=files / "test.csv", recipe=quick(), resume=True)
    assert results["test"] == evaluate(run, files / "test.csv")


def test_nothing_in_an_out_that_is_in_use_is_overwritten(run, files, quick, contents):
    before = contents(files)
    for out, message in [
        (run, "already holds a run"),
        (files, "not a run"),
        (files / "test.csv", "is a file"),
    ]:
        with pytest.raises(SerrateError, match=message):
            train(files / "train.csv", out, recipe=quick())
    with lock_folder(run), pytest.raises(SerrateError, match="another process"):
        train(files / "train.csv", run, recipe=quick(), resume=True)
    assert contents(files) == before


def test_resume_starts_afresh_with_nothing_saved(run, files, clicks, quick, tmp_path):
    shutil.copy(run / "run.json", tmp_path)  # As a kill before the first checkpoint leaves it.
    for out in (tmp_path, tmp_path / "new"):
        train(files / "train.csv", out, recipe=quick(), resume=True)
        assert np.array_equal(scores(out, clicks), scores(run, clicks))


def test_resume_does_nothing_to_a_finished_run(run, files, quick, contents):
    before = contents(run)
    results = train(files / "train.csv", run, recipe=quick(), resume=True)
    assert results == json.loads((run / "metrics.json").read_text())["results"]
    assert contents(run) == before


def test_resume_says_what_differs(run, files, quick):
    with pytest.raises(SerrateError, match=r"training\.epochs was 2 and is now 3"):
        train(files / "train.csv", run, recipe=quick(training={"epochs": 3}), resume=True)
    with pytest.raises(SerrateError, match="training data"):
        train(files / "test.csv", run, recipe=quick(), resume=True)


def test_a_run_that_failed_midway_resumes_to_the_same_scores(run, files, clicks, quick, tmp_path):
    (tmp_path / "hook.py").write_text(FAIL_ONCE)
    hooks = [{"name": f"{tmp_path}/hook.py:FailOnce", "step": 17}]
    recipe, out = quick(hooks=hooks, checkpoints={"every_steps": 5}), tmp_path / "run"
    with pytest.raises(RuntimeError, match="power cut"):
        train(files / "train.csv", out, recipe=recipe)
    with pytest.raises(SerrateError, match="--resume"):
        train(files / "train.csv", out, recipe=recipe)
    train(files / "train.csv", out, recipe=recipe, resume=True)
    assert np.array_equal(scores(out, clicks), scores(run, clicks))


def test_a_run_of_a_newer_format_is_refused_by_name(run, files, quick, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"version": 99}))
    with pytest.raises(SerrateError, match="version 99"):
        train(files / "train.csv", tmp_path / "run", recipe=quick(), resume=True)


def test_the_recipe_reaches_the_tables_the_optimizers_and_the_schedule(clicks, quick, tmp_path):
    recipe = quick(
        model={"name": "dcnv2", "width": 4},
        tables={"user_id": {"width": 8}},
        optimizer={"tables": {"lr": 0.5}, "dense": {"name": "sgd", "lr": 0.25}},
        schedule={"name": "steps", "milestones": [5], "factor": 0.5},
        hooks=[{"name": "json_log", "path": str(tmp_path / "own.jsonl"), "every": 1}],
    )
    train(clicks, tmp_path / "run", recipe=recipe)
    widths = {table.name: table.width for table in Predictor.load(tmp_path / "run").spec.tables}
    assert (widths["user_id"], widths["item_id"]) == (8, 4)
    lines = (tmp_path / "own.jsonl").read_text().splitlines()
    assert json.loads(lines[1])["lr"] == [0.5, 0.25]
    assert json.loads(lines[8])["lr"] == [0.25, 0.125]


def test_a_named_hook_replaces_the_usual_one_and_gets_its_metric(clicks, quick, tmp_path):
    hooks = [{"name": "early_stopping", "metric": "pr_auc", "patience": 3, "min_delta": 1.0}]
    train(clicks, tmp_path, recipe=quick(training={"epochs": 9, "patience": 1}, hooks=hooks))
    assert len([record for record in log_of(tmp_path) if "pr_auc" in record]) == 4
    assert "pr_auc has not improved" in log_of(tmp_path)[-1]["stop_reason"]


def test_a_binary_label_and_a_regression_label_train_together(clicks, quick, tmp_path):
    spend = np.where(np.array(clicks["device"]) == "phone", 3000, 1000) + np.arange(4000) % 100
    data = clicks.append_column("spend", pa.array(spend))
    recipe = quick(data={"label": ["clicked", "spend"]}, training={"epochs": 5})
    results = train(data, tmp_path, recipe=recipe)["valid"]
    assert results["auc/clicked"] > 0.55
    assert np.abs(scores(tmp_path, clicks)[:, 1] - spend).mean() < 0.2 * spend.std()


@pytest.mark.parametrize("columns", [["price"], ["device"], ["tags"], ["device", "price", "tags"]])
def test_a_hundred_rows_of_any_kind_train_with_no_settings(clicks, tmp_path, columns):
    data = clicks.select([*columns, "clicked"])[:100]
    train(data, tmp_path, label="clicked")
    assert scores(tmp_path, data).mean() == pytest.approx(np.mean(data["clicked"]), abs=0.15)


def test_with_no_rows_held_out_every_epoch_is_trained(clicks, quick, tmp_path):
    results = train(clicks[:512], tmp_path, recipe=quick(data={"holdout": 0}))
    assert results == {"steps": 4, "best_step": None}


def test_with_no_patience_every_epoch_is_trained_and_still_validated(clicks, quick, tmp_path):
    recipe = quick(training={"epochs": 9, "patience": 0})
    results = train(clicks[:512], tmp_path, valid=clicks[512:], recipe=recipe)
    assert (results["steps"], results["best_step"]) == (18, None)
    calibrated, last = results["valid"], log_of(tmp_path)[-2]
    assert calibrated["auc"] == pytest.approx(last["auc"], abs=1e-4)
    assert calibrated["log_loss"] <= last["log_loss"] + 1e-6


def test_the_example_trains_its_own_model_and_stops_by_its_own_hook(clicks, tmp_path):
    code, out = Path(shutil.copytree(EXAMPLES, tmp_path / "code")), tmp_path / "run"
    recipe = code / "own_model.toml"
    recipe.write_text(recipe.read_text().replace("auc = 0.8", "auc = 0.55"))
    train(clicks, out, label="clicked", recipe=recipe)
    assert log_of(out)[-1]["stop_reason"] == "AUC has reached 0.55"
    shutil.rmtree(code)
    assert evaluate(out, clicks, trust_code=True)["auc"] > 0.55
    for use in (
        lambda: evaluate(out, clicks),
        lambda: train(clicks, tmp_path / "next", start_from=out),
    ):
        with pytest.raises(SerrateError, match="--trust-code"):
            use()
    assert train(clicks, tmp_path / "next", start_from=out, trust_code=True)["valid"]["auc"] > 0.55
