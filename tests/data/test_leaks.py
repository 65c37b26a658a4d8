"""A column that all but gives a label away is named, and an honest one is not."""

import numpy as np
import pyarrow as pa
import pytest

from serrate.workflow import train

RANDOM, ROWS = np.random.default_rng(0), 2000
NOISE = RANDOM.normal(size=ROWS)


def warned(prepared):
    notes = prepared.summary.notes
    return {note.split("'")[1] for note in notes if "gives the label 'y' away" in note}


def tags():
    return [f"t{tag}" for tag in RANDOM.integers(0, 400, RANDOM.integers(1, 12))]


@pytest.mark.parametrize("rate", [0.5, 0.03])
def test_each_kind_of_column_is_caught_though_it_is_sometimes_wrong(rate, fit):
    y = RANDOM.random(ROWS) < rate
    nearly = y ^ (RANDOM.random(ROWS) < 0.01 * np.where(y, rate, 1))
    leaks = {
        "number": 4 * y + NOISE,
        "band": np.where(nearly, NOISE / 100, np.sign(NOISE) + NOISE),
        "category": np.where(nearly, "thanks", "home"),
        "gap": np.where(nearly, NOISE, np.nan),
        "item": [[*tags(), "paid" if each else "t0"] for each in nearly],
        "length": [tags()[:1] + ["t1"] * (3 * each) for each in nearly],
        "vector": [
            [0.5, noise] if each else None for each, noise in zip(nearly, NOISE, strict=True)
        ],
    }
    honest = {
        "strong": 1.5 * y + NOISE,
        "user": RANDOM.integers(0, 900, ROWS),
        "tags": [tags() for _ in y],
    }
    assert warned(fit(pa.table(leaks | honest | {"y": y}), label="y")) == set(leaks)


def test_a_skewed_regression_label_is_caught_by_its_ranks(fit):
    y = RANDOM.lognormal(3, 2, ROWS)
    columns = {
        "share": y / 60,
        "band": [f"b{n:.0f}" for n in np.log(y)],
        "rough": np.log(y) + 2 * NOISE,
    }
    assert warned(fit(pa.table(columns | {"y": y}), label="y")) == {"share", "band"}


def test_the_warning_ends_a_run_and_heads_its_report(tmp_path, capsys):
    data = pa.table({"<paid>": NOISE[:200], "y": NOISE[:200] > 0})
    train(data, tmp_path / "run", label="y", recipe={"training": {"epochs": 1}}, device="cpu")
    assert "gives the label 'y' away" in capsys.readouterr().err.splitlines()[-1]
    report = (tmp_path / "run" / "report.html").read_text()
    assert 0 < report.index("column &#x27;&lt;paid&gt;&#x27; gives") < report.index("<h2>Results")
