"""A planted signal: `colour` adds 2 or -2 to the log-odds, and `size` adds itself."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from serrate import Predictor, SerrateError
from serrate.cli import build_app
from serrate.objectives.ranking import Ranking
from serrate.workflow import explain, train


@pytest.fixture(scope="module")
def rows():
    random, count = np.random.default_rng(0), 8000
    red, size, noise = random.random(count) < 0.5, *random.normal(size=(2, count)).round(3)
    return pa.table(
        {
            "shop": [f"s{n}" for n in random.integers(5, size=count)],
            "noise": noise,
            "size": size,
            "tags": [[f"t{n}" for n in random.integers(9, size=at % 3)] for at in range(count)],
            "colour": np.where(red, "red", "blue"),
            "clicked": random.logistic(size=count) < np.where(red, 2, -2) + size,
        }
    )


@pytest.fixture(scope="module")
def planted(rows, quick, tmp_path_factory):
    train(rows, out := tmp_path_factory.mktemp("planted"), recipe=quick(training={"epochs": 5}))
    return out


def test_the_planted_columns_matter_most_and_the_others_hardly(planted, rows):
    importance = explain(planted, rows.drop_columns("clicked"))["importance"]
    assert list(importance)[:2] == ["colour", "size"]
    # Half of all shuffles change the colour, by 4; two normal sizes lie 1.13 apart.
    assert [importance["colour"], importance["size"]] == pytest.approx([2, 1.13], rel=0.25)
    assert max(importance[name] for name in ("shop", "noise", "tags")) < 0.3


def test_each_rows_effects_are_the_planted_ones_and_add_up_to_its_score(planted, rows, tmp_path):
    rows = rows[:200]
    assert explain(planted, rows, tmp_path / "rows.csv", keep=["colour"])["rows"] == 200
    found = pyarrow.csv.read_csv(tmp_path / "rows.csv")
    total = sum(np.array(found[n]) for n in found.column_names if n.startswith(("eff", "base")))
    np.testing.assert_allclose(found["score"], Predictor.load(planted).predict(rows), atol=1e-6)
    np.testing.assert_allclose(1 / (1 + np.exp(-total)), found["score"], atol=1e-5)
    assert list(np.array(found["effect_colour"]) > 0) == list(np.array(found["colour"]) == "red")
    assert np.corrcoef(found["effect_size"], rows["size"])[0, 1] > 0.95


def test_one_row_alone_is_explained_too(planted, tmp_path, capsys):
    (tmp_path / "one.csv").write_text("shop,noise,size,tags,colour\nnew,0,1.5,,blue\n")
    arguments = ["explain", str(planted), str(tmp_path / "one.csv"), "--json"]
    build_app()(arguments, standalone_mode=False)
    out, err = capsys.readouterr()
    ((_, _, effects),) = (each.values() for each in json.loads(out)["examples"])
    assert list(effects)[:2] == ["colour = blue", "size = 1.5"]
    assert effects["colour = blue"] < -1 < 0.5 < effects["size = 1.5"]
    assert "shop = (unknown)" in effects
    assert "made-up" in err


def test_mistakes_are_named_and_leave_no_file(planted, rows, tmp_path):
    with pytest.raises(SerrateError, match="Did you mean 'clicked'"):
        explain(planted, rows, tmp_path / "rows.csv", label="click")
    with pytest.raises(SerrateError, match="no rows"):
        explain(planted, rows[:0], tmp_path / "rows.csv")
    assert not list(tmp_path.iterdir())


def test_the_reports_pictures_change_no_weight_and_cannot_fail_a_run(
    run, files, quick, tmp_path, monkeypatch
):
    monkeypatch.setattr(Ranking, "exhibit_slices", lambda *_: ())
    monkeypatch.setattr(Ranking, "exhibit_model", lambda *_: 1 / 0)
    train(files / "train.csv", tmp_path, recipe=quick())
    assert Predictor.load(tmp_path).fingerprint == Predictor.load(run).fingerprint
    assert "division by zero" in (tmp_path / "report.html").read_text()
