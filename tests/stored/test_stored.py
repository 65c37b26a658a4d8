"""What earlier releases stored must keep opening. Add a folder for a new format; never edit one.

Each holds a run on `first.csv`, a 4-bit export of it, a delta to a run continued on `second.csv`,
a run stopped in mid-epoch, and the scores that the release gave `second.csv` with each. Beside them
are a state saved from two ranks, and models saved whole, with what the release's next steps gave.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

from serrate import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    Predictor,
    SerrateError,
)
from serrate.distributed import load_state
from serrate.models import DLRM
from serrate.optim import Adam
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


@pytest.mark.parametrize("name", ["weights.safetensors", "encoder.safetensors"])
def test_damage_is_found_by_the_fingerprint_alone(name):
    path = Path("run/model", name)
    path.write_bytes(path.read_bytes()[:-4] + b"????")
    with pytest.raises(SerrateError, match=name) as refusal:
        Predictor.load("run")
    assert "is damaged" in str(refusal.value)


def test_the_fields_that_the_releases_export_added_are_not_damage():
    path = Path("run/model/encoder.json")
    text = path.read_text().replace('"hash": null', '"hash": null, "dynamic": null')
    path.write_text(json.dumps(json.loads(text) | {"respelled": False}))
    assert_scores(Predictor.load("run"), "run")


def test_a_run_continues_on_new_data():
    train("second.csv", "next", start_from="run")
    assert evaluate("next", "second.csv")["log_loss"] < evaluate("run", "second.csv")["log_loss"]


def test_a_checkpoint_resumes_under_its_recipe():
    Path("run/metrics.json").unlink()
    for written_last in ("run/model", "run/state"):
        shutil.rmtree(written_last)
    train("first.csv", "run", recipe="recipe.toml", resume=True)
    assert_scores(Predictor.load("run"), "run", error=1e-4)


def test_an_interrupted_run_ends_as_the_unbroken_one_did():
    assert train("first.csv", "interrupted", recipe="interrupted.toml", resume=True)["steps"] == 16
    assert_scores(Predictor.load("interrupted"), "interrupted", error=1e-4)


def assert_learns_as_it_did(model, optimizer, outputs):
    for step, stored in zip((2, 3), outputs, strict=True):
        rows = [
            {
                "user": (3 * row + step) % 11,
                "item": (row + step) % 7,
                "seen": [(row * place + step) % 7 for place in range(row % 4)],
                "tag": row % 3,
            }
            for row in range(8)
        ]
        optimizer.zero_grad()
        dense = torch.arange(16.0).reshape(8, 2).add(step).sin()
        output = model(dense, KeyedJaggedTensor.from_rows(rows))
        output.square().mean().backward()
        optimizer.step()
        assert output.flatten().tolist() == pytest.approx(stored, abs=1e-5)


def test_a_sharded_state_trains_on_in_one_process():
    configs = [
        EmbeddingBagConfig(11, 8, "user"),
        EmbeddingBagConfig(7, 8, "item", feature_names=["item", "seen"]),
        EmbeddingBagConfig(3, 8, "tag", dynamic=DynamicIds(candidates=8)),
    ]
    model = DLRM(EmbeddingBagCollection(configs), 2, [8], [4, 1])
    optimizer = Adam(model.parameters(), lr=0.05)
    load_state("sharded", model, optimizer)
    assert_learns_as_it_did(model, optimizer, json.loads(Path("sharded-outputs.json").read_text()))


def test_models_saved_whole_score_and_train_on():
    saved = torch.load("whole.pt", weights_only=False)
    outputs, batch = json.loads(Path("whole-outputs.json").read_text()), saved["batch"].clone()
    for name, (model, optimizer) in saved["trained"].items():
        assert_learns_as_it_did(model, optimizer, outputs[name])
    scores = saved["quantized"](batch.dense_features, batch.sparse_features)
    assert scores.flatten().tolist() == pytest.approx(outputs["quantized"], abs=1e-5)
    assert saved["with_loss"](batch)[0].item() == pytest.approx(outputs["with_loss"], abs=1e-5)
