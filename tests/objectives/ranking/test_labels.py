"""Labels with gaps, and skewed ones, from training to exports."""

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

from serrate import Batch, Predictor, workflow
from serrate.models import WithLoss
from serrate.serving.exporting import export_model


class Echo(torch.nn.Module):
    def forward(self, dense, sparse):
        return dense


def test_an_empty_label_adds_no_loss_and_no_gradient():
    outputs = torch.tensor([[0.5, 2.0], [-1.0, 3.0], [2.0, 0.5]], requires_grad=True)
    labels = torch.tensor([[1, torch.nan], [torch.nan, 7], [0, 0]])
    loss, _ = WithLoss(Echo(), ["binary", "poisson"], [1, 4])(Batch(outputs, None, labels))
    loss.backward()
    clicks = F.binary_cross_entropy_with_logits(outputs[::2, 0], labels[::2, 0]).item()
    counts = mean_poisson_deviance([7, 0], [3, 0.5]) / 2 / 4
    assert loss.item() == pytest.approx(2 * (clicks + counts) / 6)
    assert (outputs.grad == 0).tolist() == labels.isnan().tolist()


def test_a_task_is_learnt_and_measured_on_the_rows_that_have_its_label(tmp_path, capsys):
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=2000)
    clicked, bought = rng.random(2000) < 0.4, rng.random(2000) < 0.3 + 0.5 * kind
    columns = {"clicked": clicked, "bought": pa.array(bought, mask=~clicked)}
    rows = pa.table({"kind": np.array(["a", "b"])[kind], **columns})
    workflow.train(rows, tmp_path, label=["clicked", "bought"], recipe={"training": {"epochs": 4}})
    scores = Predictor.load(tmp_path).predict(rows)[:, 1]
    assert scores == pytest.approx(0.3 + 0.5 * kind, abs=0.08)  # not 0.4 times that
    capsys.readouterr()
    auc = workflow.evaluate(tmp_path, rows)["auc/bought"]
    assert auc == pytest.approx(roc_auc_score(bought[clicked], scores[clicked]), abs=1e-6)
    said = "".join(capsys.readouterr())
    assert f"{(~clicked).sum():,} rows with no label for task bought are left out" in said


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A run on watch times, of which half are 0; its rows, and their true means."""
    rng, run = np.random.default_rng(0), tmp_path_factory.mktemp("run")
    video, length = rng.integers(20, size=6000), rng.normal(size=6000)
    means = 30 * np.exp(np.linspace(-2, 1.5, 20)[video] + 0.7 * length)
    seconds = means * rng.exponential(2, 6000) * (rng.random(6000) < 0.5)
    rows = pa.table({"video_id": video, "length": length, "seconds": seconds})
    workflow.train(rows, run, label="seconds")
    return run, rows, means


def test_watch_time_is_never_predicted_negative_and_has_the_right_mean(watched):
    run, rows, means = watched
    predictor = Predictor.load(run)
    scores = predictor.predict(rows)
    assert scores.mean() == pytest.approx(np.mean(rows["seconds"]), rel=0.05)
    assert np.median(np.abs(np.log(scores / means))) < 0.25
    assert scores.min() > 0 < predictor.predict([{"video_id": "new", "length": -1e30}])[0]
    rmse = np.sqrt(np.mean((scores - rows["seconds"].to_numpy()) ** 2))
    assert workflow.evaluate(run, rows)["rmse"] == pytest.approx(rmse, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "pt2", "aoti"])
def test_an_export_predicts_the_same_watch_time(watched, format, tmp_path):
    run, rows, _ = watched
    export_model(run, tmp_path, format)
    scores = Predictor.load(tmp_path, trust_code=True).predict(rows)
    assert scores == pytest.approx(Predictor.load(run).predict(rows), rel=1e-4)


def test_rows_without_the_weight_column_weigh_one_and_a_line_says_so(tmp_path, capsys):
    rng = np.random.default_rng(0)
    rows = pa.table({"x": rng.random(300), "y": rng.integers(2, size=300)})
    weighted = rows.append_column("w", [rng.random(300)])
    recipe = {"data": {"label": "y", "weight": "w"}, "training": {"epochs": 1}}
    results = workflow.train(weighted, tmp_path, valid=rows, recipe=recipe)
    measured = workflow.evaluate(tmp_path, rows)
    assert "".join(capsys.readouterr()).count("each has a weight of 1") == 2
    assert measured == workflow.evaluate(tmp_path, rows.append_column("w", [np.ones(300)]))
    assert measured == pytest.approx(results["valid"], abs=1e-5)
    assert measured != workflow.evaluate(tmp_path, weighted)
