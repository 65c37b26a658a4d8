import csv

import numpy as np
import pyarrow.parquet as pq
import pytest

from serrate import Predictor, SerrateError
from serrate.workflow import evaluate, predict, train


def test_metrics_are_scikit_learns_of_the_predicted_scores(run, files, tmp_path):
    sklearn = pytest.importorskip("sklearn.metrics")
    assert predict(run, files / "test.csv", tmp_path / "scores.csv", keep=["clicked"]) == 1000
    labels, scores = np.loadtxt(tmp_path / "scores.csv", delimiter=",", skiprows=1).T
    results = evaluate(run, files / "test.csv")
    assert results["rows"] == 1000
    assert results["auc"] == pytest.approx(sklearn.roc_auc_score(labels, scores), abs=1e-5)
    assert results["log_loss"] == pytest.approx(sklearn.log_loss(labels, scores), abs=1e-5)


def test_scores_keep_the_inputs_order_and_need_no_label(run, clicks, tmp_path):
    rows = clicks.drop_columns("clicked")
    predict(run, [rows[2000:], rows[:2000]], tmp_path / "scores.parquet", keep=["user_id"])
    written, order = pq.read_table(tmp_path / "scores.parquet"), np.roll(np.arange(4000), 2000)
    assert written["user_id"].equals(rows["user_id"].take(order))
    expected = Predictor.load(run).predict(rows.to_pylist())[order]
    np.testing.assert_allclose(written["score"], expected, atol=1e-6)


def test_reading_options_reach_the_reader(run, tmp_path):
    text = "user_id;item_id;device;price;tags\n1;2;télé;3,5;new\n"
    (tmp_path / "in.csv").write_text(text, encoding="cp1252")
    reading = {"encoding": "cp1252"}
    predict(run, tmp_path / "in.csv", tmp_path / "out.csv", keep="device", reading=reading)
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8").splitlines())
    record = {"user_id": 1, "item_id": 2, "device": "télé", "price": 3.5, "tags": ["new"]}
    assert row["device"] == "télé"
    assert float(row["score"]) == pytest.approx(Predictor.load(run).predict([record])[0])


def test_a_failed_predict_leaves_older_scores_and_its_input_as_they_were(
    run, files, tmp_path, contents
):
    bad, out = tmp_path / "bad.csv", tmp_path / "scores.csv"
    bad.write_text((files / "test.csv").read_text() + "1,1,phone,cheap,new,1\n")
    out.write_text("older")
    before = contents(tmp_path)
    with pytest.raises(SerrateError, match="line 1002"):
        predict(run, bad, out)
    with pytest.raises(SerrateError, match="one of the files to score"):
        predict(run, tmp_path / "*.csv", out)
    assert contents(tmp_path) == before


def test_columns_may_have_the_names_of_a_modules_attributes(clicks, quick, tmp_path):
    rows = clicks[:300].rename_columns({"user_id": "training", "item_id": "items"})
    train(rows, tmp_path, recipe=quick(data={"categorical": ["training", "items"]}))
    assert evaluate(tmp_path, rows)["rows"] == 300


def test_one_class_gives_no_auc_and_says_why(run, clicks, capsys):
    results = evaluate(run, clicks.filter(np.array(clicks["clicked"]) == 1))
    assert results["auc"] is None
    assert results["log_loss"] > 0
    assert "auc is NaN" in capsys.readouterr().err


def test_no_rows_give_no_scores_and_no_metrics(run, clicks, tmp_path):
    assert predict(run, clicks[:0], tmp_path / "scores.csv") == 0
    assert (tmp_path / "scores.csv").read_text() == "score\n"
    with pytest.raises(SerrateError, match="no rows"):
        evaluate(run, clicks[:0])
