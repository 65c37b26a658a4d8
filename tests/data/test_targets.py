"""Labels: comparisons, gaps, and the choice of a regression's loss."""

import json

import numpy as np
import pyarrow as pa
import pytest

from serrate.data.encoder import Encoder
from serrate.errors import SerrateError

RATINGS = [1, 2, 3, 4, 4.5, 5]


def table(**labels):
    rows = len(next(iter(labels.values())))
    return pa.table({"x": list("ab" * rows)[:rows], **labels})


def labels_of(prepared):
    return prepared.train.take(np.arange(len(prepared.train)))[1].labels.T


def version_of(prepared):
    return json.loads((prepared.folder / "encoder.json").read_text())["version"]


@pytest.mark.parametrize(
    ("positive", "expected"),
    {
        ">=4": [0, 0, 0, 1, 1, 1],
        "> 4": [0, 0, 0, 0, 1, 1],
        "<=2": [1, 1, 0, 0, 0, 0],
        "<4.5": [1, 1, 1, 1, 0, 0],
        "==4": [0, 0, 0, 1, 0, 0],
        "=4.0": [0, 0, 0, 1, 0, 0],
        "!=3": [1, 1, 0, 1, 1, 1],
        ">3.5": [0, 0, 0, 1, 1, 1],
    }.items(),
)
def test_a_comparison_makes_a_binary_label(positive, expected, fit, save):
    text = save("x,y\n" + "".join(f"{'ab'[at % 2]},{y}\n" for at, y in enumerate(RATINGS)))
    for source in (text, table(y=RATINGS)):
        prepared = fit(source, label="y", positive=positive)
        assert labels_of(prepared).tolist() == [expected]
    assert Encoder.load(prepared.folder).labels == prepared.encoder.labels
    assert version_of(prepared) == 2


@pytest.mark.parametrize(
    ("values", "positive", "expected", "version"),
    [
        (["<=50K", ">50K", "<=50K"], ">50K", [0, 1, 0], 1),
        (["5", ">4", "3"], ">4", [0, 1, 0], 1),
        (["view", "buy", "cart"], "!=view", [0, 1, 1], 2),
        (pa.array([0.6, 0.7, 0.8], pa.float32()), ">=0.7", [0, 1, 1], 2),
    ],
)
def test_a_value_that_the_label_holds_comes_before_a_comparison(
    values, positive, expected, version, fit
):
    prepared = fit(table(y=values), label="y", positive=positive)
    assert (labels_of(prepared).tolist(), version_of(prepared)) == ([expected], version)


@pytest.mark.parametrize(
    ("values", "positive", "message"),
    [
        (RATINGS, ">5", "is never >5 in the training rows"),
        (RATINGS, ">=1", "is always >=1"),
        (RATINGS, "=>4", "never '=>4'.*a comparison, such as >=4"),
        (RATINGS, ">=four", "never '>=four'.*a comparison, such as >=4"),
        (["low", "high"], ">=4", "never '>=4'. Give --positive one of"),
        (["1", "5", "good"], ">=4", "row 2.*'good' is not a number"),
        ([1, 5, None], ">=4", "row 2.*the label is missing"),
    ],
)
def test_a_comparison_that_cannot_be_used_is_refused(values, positive, message, fit):
    with pytest.raises(SerrateError, match=message):
        fit(table(y=values), label="y", positive=positive)


def test_of_several_labels_a_comparison_applies_to_those_that_it_divides(fit):
    rows = table(stars=RATINGS, seen=[1, 0, 1, 0, 0, 0])
    prepared = fit(rows, label=["stars", "seen"], positive=">=4")
    assert labels_of(prepared).tolist() == [[0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 0, 0]]
    with pytest.raises(SerrateError, match="fits none of the labels"):
        fit(rows, label=["stars", "seen"], positive=">=9")


def test_an_empty_label_is_left_out_of_its_own_statistics_and_counted(fit, save):
    path = save("x,click,buy,paid\na,1,1,10\nb,0,,\na,1,0,20\nb,0,,30\na,1,0,\nb,1,0,40\n")
    prepared = fit(path, label=["click", "buy", "paid"])
    assert [y.mean for y in prepared.encoder.labels] == pytest.approx([4 / 6, 1 / 4, 25])
    assert prepared.encoder.labels[2].std == pytest.approx(np.std([10, 20, 30, 40]))
    assert np.isnan(labels_of(prepared)).sum(1).tolist() == [0, 2, 2]
    assert "2 training rows with no label for task buy are left out" in str(prepared.summary)
    with pytest.raises(SerrateError, match="line 3, column 'buy': the label is missing"):
        fit(path, label=["click", "buy"], rules=1)


def test_a_leak_is_found_among_the_rows_that_have_the_label(fit):
    bought = [[1, None, 0][at % 3] for at in range(300)]
    rows = table(click=[1, 0] * 150, buy=bought, paid=[(y or 0) * 9.5 for y in bought])
    assert "'paid' gives the label 'buy' away" in str(fit(rows, label=["click", "buy"]).summary)


SKEWED = np.random.default_rng(0).lognormal(size=500)


@pytest.mark.parametrize(
    ("values", "settings", "loss"),
    [
        (SKEWED, {}, "poisson"),
        (SKEWED, {"task": "regression"}, "poisson"),
        (SKEWED, {"loss": "squared"}, None),
        (SKEWED, {"rules": 1}, None),
        (np.append(SKEWED, -1), {}, None),
        (SKEWED + 100, {}, None),
        (np.arange(500) % 5, {}, None),
        (np.arange(500) % 3, {"loss": "poisson"}, "poisson"),
    ],
)
def test_a_skewed_label_that_is_never_negative_takes_the_poisson_loss(values, settings, loss, fit):
    prepared = fit(table(y=values), label="y", **settings)
    assert (prepared.encoder.labels[0].loss, version_of(prepared)) == (loss, 2 if loss else 1)


def test_the_poisson_loss_refuses_a_negative_label(fit):
    with pytest.raises(SerrateError, match=r"row 1.*negative.*--loss squared"):
        fit(table(y=[1, -2, 3, 4]), label="y", loss="poisson")
