import json
import re
import sys

import numpy as np
import pyarrow as pa
import pytest

from serrate import Predictor, SerrateError
from serrate.cli import main
from serrate.metrics import Metrics, Scored
from serrate.metrics.intervals import folds_of
from serrate.objectives.evaluation import Cuts, Evaluation, Slicing
from serrate.workflow import evaluate, train
from serrate.workflow.comparing import MARGIN, Gate


@pytest.fixture(scope="module")
def ruined(clicks, quick, tmp_path_factory):
    """Of another architecture, with other columns and vocabularies."""
    rows, out = clicks[:1500].drop_columns("tags"), tmp_path_factory.mktemp("ruined")
    flipped = pa.array(1 - np.array(rows["clicked"]))
    rows = rows.drop_columns("clicked").append_column("clicked", flipped)
    train(rows, out, recipe=quick(model={"name": "dlrm"}))
    return out


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["serrate", "evaluate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_only_a_worse_model_exits_with_3(run, ruined, files, command):
    status, out, _ = command(ruined, files / "test.csv", "--against", run, "--by", "device")
    assert (status, "WORSE" in out, "new - old" in out) == (3, True, True)
    assert command(run, files / "test.csv", "--against", ruined)[0] == 0
    assert command(ruined, files / "test.csv", "--against", run, "--margin", 5)[0] == 0
    status, out, _ = command(run, files / "test.csv", "--against", run, "--json", "--margin", 0)
    assert (status, json.loads(out)["against"]["auc"]["interval"]) == (0, [0, 0])


def test_a_program_still_reads_a_name_and_a_value_a_line(run, files, command):
    _, out, err = command(run, files / "test.csv")
    assert list(dict(map(str.split, out.splitlines()))) == list(evaluate(run, files / "test.csv"))
    assert re.search(r"auc +0\.\d+ +0\.\d+ to 0\.\d+", err)
    assert "resampled by 'user_id'" in err


def test_the_old_values_are_the_old_models_own(run, ruined, clicks):
    found = evaluate(run, clicks[3000:].to_reader(), against=ruined)
    old = evaluate(ruined, clicks[3000:])
    for name, change in found["against"].items():
        assert change["old"] == old[name]
        assert change["interval"][0] < found[name] - old[name] < change["interval"][1]


def test_slices_are_scikit_learns_of_their_rows(run, clicks):
    sklearn, rows = pytest.importorskip("sklearn.metrics"), clicks[3000:]
    new = np.arange(1000) % 4 == 0
    users = np.where(new, 10**6 + np.arange(1000), clicks["user_id"][0].as_py())
    rows = rows.drop_columns("user_id").append_column("user_id", pa.array(users))
    rows = rows.append_column("shop", pa.array([None, "b", "a", "a", "a"] * 200))
    scores, labels = Predictor.load(run).predict(rows), np.array(rows["clicked"])
    slices = {(s["column"], s["value"]): s for s in evaluate(run, rows, by="shop")["slices"]}
    place = np.arange(1000) % 5
    masks = {("shop", "a"): place > 1, ("shop", "b"): place == 1, ("shop", "(missing)"): place == 0}
    for name, mask in (masks | {("users", "new"): new}).items():
        assert slices[name]["rows"] == mask.sum()
        expected = sklearn.roc_auc_score(labels[mask], scores[mask])
        assert slices[name]["auc"] == pytest.approx(expected, abs=1e-4)


def test_repeated_rows_of_a_user_narrow_no_interval(run, clicks):
    rows = clicks[3000:]
    once, often = (evaluate(run, [rows] * n, intervals=True)["intervals"]["auc"] for n in (1, 9))
    assert often == pytest.approx(once, abs=1e-3)
    rows = pa.concat_tables([rows] * 9).append_column("row", pa.array(range(9000)))
    assert np.ptp(evaluate(run, rows, user="row")["intervals"]["auc"]) < np.ptp(once) / 2


@pytest.mark.parametrize(
    ("values", "first", "count"),
    [
        (["10", "9", "9.0", " 9"], "9", 2),
        (list(range(1000)), "under 99", 10),
        (
            [f"2024-03-0{1 + n % 3} 10:{n % 60:02}" for n in range(900)] + ["2024-03-03"],
            "2024-03-01",
            3,
        ),
        ([f"id{n}" for n in range(99)] + ["id7"], "id7", 21),
    ],
)
def test_a_column_of_many_values_gives_few_slices(values, first, count):
    cuts = Cuts.fit("x", [pa.array(values)])
    assert (cuts.names[0], len(set(cuts.codes(pa.array(values))))) == (first, count)


def test_what_cannot_be_compared_is_refused(run, ruined, clicks, quick, tmp_path):
    train(clicks[:300], tmp_path, recipe=quick(data={"positive": "0"}))
    one_user = clicks.drop_columns("user_id").append_column("user_id", [[1] * 4000])
    for message, call in {
        "same labels": lambda: evaluate(run, clicks, against=tmp_path),
        "'acu'": lambda: evaluate(run, clicks, against=ruined, metrics=["acu"]),
        "Add --against": lambda: evaluate(run, clicks, margin=0.1),
        "nowhere": lambda: evaluate(run, clicks, by="nowhere"),
        "too few users": lambda: evaluate(ruined, one_user, against=run),
    }.items():
        with pytest.raises(SerrateError, match=message):
            call()


def alarms(trials, users, noise=1.0, by_user=True):
    """The share of test sets on which the gate stops a model with `noise` times the old one's.

    Users differ in activity, and each model errs about a user as a whole, as a real one does.
    """
    count, gate = 0, Gate(["auc", "log_loss"], MARGIN)
    for seed in range(trials):
        random, found = np.random.default_rng(seed), []
        ids = np.repeat(np.arange(users), random.lognormal(2, 1, users).astype(int) + 1)
        truth = random.normal(-1, 1, users)[ids] + random.normal(0, 0.7, len(ids))
        labels = random.random(len(ids)) < 1 / (1 + np.exp(-truth))
        folds = folds_of(seed * 10**6 + (ids if by_user else np.arange(len(ids))))
        for scale in (0.7 * noise, 0.7):
            metrics = Metrics(gate.metrics)
            metrics.update(Scored(truth + random.normal(0, scale, users)[ids], labels), folds)
            found.append(Evaluation(metrics, len(ids), [], metrics.estimates()))
        count += gate.compare(*found, Slicing("user", None))["worse"]
    return count / trials


def test_resampling_by_user_stops_the_false_alarms_that_rows_would_raise():
    assert alarms(30, 300) <= 1 / 30
    assert alarms(30, 300, by_user=False) > 1 / 30
    assert alarms(10, 300, noise=2) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("users", [10, 300])
def test_one_in_a_hundred_equal_models_raises_an_alarm_at_most(users):
    assert alarms(1000, users) <= 0.016  # two standard errors of the simulation above 1%


@pytest.mark.slow
def test_a_model_that_errs_half_as_much_again_is_mostly_stopped():
    assert alarms(100, 300, noise=1.5) >= 0.65  # two standard errors below 74%, of 600 trials
