import json
from dataclasses import replace

import pytest

from serrate import Predictor, SerrateError
from serrate.cli import build_app
from serrate.workflow import train, tune
from serrate.workflow.tuning import Referee

pytest.importorskip("optuna")


def trials_of(run):
    return json.loads((run / "tuning.json").read_text())["trials"]


@pytest.fixture(scope="module")
def tuned(files, quick, tmp_path_factory):
    out, recipe = tmp_path_factory.mktemp("tuned"), quick(model={"dropout": 0.25})
    return (
        out,
        recipe,
        tune(files / "train.csv", out, trials=4, test=files / "test.csv", recipe=recipe),
    )


def test_the_best_trial_is_left_as_a_run_that_its_recipe_repeats(tuned, files, tmp_path):
    out, recipe, results = tuned
    defaults = train(files / "train.csv", tmp_path / "defaults", recipe=recipe)["valid"]
    values = [each["valid"]["auc"] for each in trials_of(out)]
    assert values[0] == defaults["auc"] < results["valid"]["auc"]
    assert results["valid"]["auc"] in values
    assert results["valid"]["log_loss"] <= defaults["log_loss"]
    assert not any("model.dropout" in each["settings"] for each in trials_of(out))
    assert not list(out.glob("trial-*"))
    test, recipe = files / "test.csv", out / "recipe.toml"
    assert train(files / "train.csv", tmp_path / "again", test=test, recipe=recipe) == results
    assert Predictor.load(tmp_path / "again").fingerprint == Predictor.load(out).fingerprint


def test_an_interrupted_search_goes_on_to_the_same_model_whatever_the_test_data(
    tuned, files, tmp_path, monkeypatch
):
    def interrupt(self, task):
        if self.trial.number == 2 and task.epoch:
            raise KeyboardInterrupt

    data, options = files / "train.csv", {"trials": 4, "recipe": tuned[1]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Referee, "on_step", interrupt)
        tune(data, tmp_path, **options)
    done = trials_of(tmp_path)
    for message, call in {
        "Add --resume": lambda: tune(data, tmp_path, **options),
        "digest": lambda: tune(files / "test.csv", tmp_path, resume=True, **options),
        "serrate tune": lambda: train(data, tmp_path, resume=True, recipe=tuned[1]),
    }.items():
        with pytest.raises(SerrateError, match=message):
            call()
    tune(data, tmp_path, resume=True, **options)
    assert trials_of(tmp_path)[:2] == done
    assert Predictor.load(tmp_path).fingerprint == Predictor.load(tuned[0]).fingerprint


def test_the_time_limit_ends_a_search_and_poor_trials_are_pruned(files, tmp_path, monkeypatch):
    clock = iter(range(10**6))  # Each look takes a second, so a step does.
    monkeypatch.setattr("serrate.workflow.tuning.time", type("", (), {"time": clock.__next__}))
    flags = f"--label clicked --epochs 4 --batch-size 512 --minutes 4 --out {tmp_path}"
    build_app()(["tune", str(files / "train.csv"), *flags.split()], standalone_mode=False)
    assert 4 * 60 * 0.75 < next(clock) < 4 * 60
    assert "pruned" in [each["state"] for each in trials_of(tmp_path)]


def test_defaults_that_outlast_the_limit_are_stopped_with_a_warning(files, quick, tmp_path, capsys):
    recipe = quick(training={"epochs": 10**6, "patience": 0})
    tune(files / "train.csv", tmp_path, minutes=0.002, recipe=recipe)
    assert [each["state"] for each in trials_of(tmp_path)] == ["cut short"]
    assert "the time ran out" in capsys.readouterr().err


def test_a_mistake_in_the_first_trial_leaves_no_folder(files, quick, tmp_path):
    with pytest.raises(SerrateError, match="no hook"):
        tune(files / "train.csv", tmp_path / "run", recipe=quick(hooks=[{"name": "nothing"}]))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_continued_run_is_tuned_on_several_workers(run, files, tmp_path):
    tune(files / "test.csv", tmp_path, trials=2, start_from=run, workers=2)
    assert all(key.startswith("optimizer") for key in trials_of(tmp_path)[1]["settings"])
    tuned, first = (Predictor.load(folder).spec for folder in (tmp_path, run))
    pairs = list(zip(tuned.tables, first.tables, strict=True))
    assert all(new.rows >= old.rows for new, old in pairs)  # New ids gain rows.
    assert replace(tuned, tables=[replace(new, rows=old.rows) for new, old in pairs]) == first
