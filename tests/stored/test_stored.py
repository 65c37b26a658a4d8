"""What earlier releases stored must keep opening. Add a folder for a new format; never edit one.

Each holds a run on `first.csv`, a 4-bit export of it, a delta to a run continued on `second.csv`,
and the scores that the release gave `second.csv` with each.
"""

import csv
import shutil
from pathlib import Path

import pytest

from serrate import Predictor
from serrate.workflow import evaluate, train


@pytest.fixture(autouse=True, params=["1"])
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / request.param, tmp_path / "copy"))


def rows_of(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def assert_scores(predictor, name, error=1e-5):
    stored = [float(row["score"]) for row in rows_of(f"{name}-scores.csv")]
    assert predictor.predict(rows_of("second.csv")).tolist() == pytest.approx(stored, abs=error)


def test_a_run_an_export_and_a_delta_score_as_they_did():
    assert_scores(Predictor.load("run"), "run")
    predictor = Predictor.load("export")
    assert_scores(predictor, "export")
    predictor.apply("delta")
    assert_scores(predictor, "delta")


def test_a_run_continues_on_new_data():
    train("second.csv", "next", start_from="run")
    assert evaluate("next", "second.csv")["log_loss"] < evaluate("run", "second.csv")["log_loss"]


def test_a_checkpoint_resumes_under_its_recipe():
    Path("run/metrics.json").unlink()
    for written_last in ("run/model", "run/state"):
        shutil.rmtree(written_last)
    train("first.csv", "run", recipe="recipe.toml", resume=True)
    assert_scores(Predictor.load("run"), "run", error=1e-4)
