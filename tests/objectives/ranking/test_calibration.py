"""Scores are put on the validation rows' scale, and stored so."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression

from serrate import Predictor
from serrate.objectives.ranking.calibration import fit_line
from serrate.serving.exporting import export_model
from serrate.workflow import evaluate, train

ROWS = 20_000
BLOCKS = np.arange(ROWS) * 32 // ROWS


def line(kind, outputs, labels, weights=None):
    weights = np.ones(ROWS) if weights is None else weights
    return fit_line(kind, outputs, labels.astype(float), weights, BLOCKS, None)


def test_a_clear_miscalibration_gets_the_line_of_a_logistic_regression():
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(0, 2, ROWS), rng.random(ROWS)
    labels = rng.logistic(size=ROWS) < 0.5 * logits - 2
    oracle = LogisticRegression(C=1e9).fit(logits[:, None], labels, weights)
    expected = oracle.coef_.item(), oracle.intercept_.item()
    assert line("binary", logits, labels, weights) == pytest.approx(expected, abs=0.01)
    assert line("binary", -logits, labels)[0] == 0.25  # It never turns the order round.


def test_a_regression_gets_a_line_and_a_poisson_label_a_factor():
    rng = np.random.default_rng(0)
    outputs = rng.lognormal(8, 1, ROWS)
    labels = rng.normal(2 * outputs - 900, 50)
    assert line("regression", outputs, labels) == pytest.approx((2, -900), rel=0.01)
    assert line("poisson", outputs, rng.poisson(outputs / 3)) == pytest.approx((1 / 3, 0), 0.01)


def test_the_leaning_of_a_few_users_is_not_taken_for_a_trend():
    ours, plain = [], []
    for rng in map(np.random.default_rng, range(20)):
        logits, leaning = rng.normal(size=ROWS), rng.normal(0, 0.5, 40).repeat(ROWS // 40)
        labels = rng.logistic(size=ROWS) < logits + leaning
        ours.append(line("binary", logits, labels)[1])
        plain.append(LogisticRegression().fit(logits[:, None], labels).intercept_.item())
    assert np.abs(ours).mean() < np.abs(plain).mean() / 3


def clicks(seed, rows, kept=1.0):
    """With only that share of the negatives."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = rng.logistic(size=rows) < 1.5 * x - 2.5
    return pa.table({"x": x, "y": y}).filter(y | (rng.random(rows) < kept))


@pytest.fixture(scope="module")
def downsampled(tmp_path_factory):
    """Two days of it, whose validation rows have the true rate and then twice its odds."""
    runs, recipe = tmp_path_factory.mktemp("runs"), {"training": {"epochs": 3, "metric": "auc"}}
    results = train(
        clicks(0, 8000, 0.2), runs / "1", label="y", valid=clicks(1, ROWS), recipe=recipe
    )
    train(clicks(2, 8000, 0.2), runs / "2", valid=clicks(3, ROWS, 0.5), start_from=runs / "1")
    return runs, results


def test_downsampled_negatives_give_true_rates_from_a_run_an_export_and_a_delta(downsampled):
    (runs, results), fresh = downsampled, clicks(4, ROWS)
    assert evaluate(runs / "1", fresh)["calibration"] == pytest.approx(1, abs=0.06)
    assert evaluate(runs / "1", clicks(1, ROWS)) == pytest.approx(results["valid"], abs=1e-5)
    assert evaluate(runs / "2", clicks(4, ROWS, 0.5))["calibration"] == pytest.approx(1, abs=0.06)
    export_model(runs / "1", runs / "export")
    export_model(runs / "2", runs / "delta", since=[runs / "export"])
    served = Predictor.load(runs / "export")
    assert (served.predict(fresh) == Predictor.load(runs / "1").predict(fresh)).all()
    served.apply(runs / "delta")
    assert (served.predict(fresh) == Predictor.load(runs / "2").predict(fresh)).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_a_graph_is_calibrated_too(downsampled, format, tmp_path):
    runs, rows = downsampled[0], clicks(4, 500)
    export_model(runs / "1", tmp_path / "1", format)
    export_model(runs / "2", tmp_path / "delta", since=[tmp_path / "1"])
    served = Predictor.load(tmp_path / "1", trust_code=True)
    assert served.predict(rows) == pytest.approx(Predictor.load(runs / "1").predict(rows), abs=1e-5)
    served.apply(tmp_path / "delta")
    assert served.predict(rows) == pytest.approx(Predictor.load(runs / "2").predict(rows), abs=1e-5)
