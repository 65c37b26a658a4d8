"""From raw files to a server, on the device, beside the same commands on the CPU."""

import json
import subprocess
import sys
import warnings
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import tomli_w
from typer.testing import CliRunner

from serrate import Predictor, Recommender
from serrate.cli import build_app
from serrate.training import hooks
from serrate.workflow.click_log import generate_clicks
from tests.gpu import card

pytestmark = pytest.mark.slow
RANKER = {
    "data": {"label": "clicked", "user": "user_id", "item": "item_id"},
    "model": {"width": 8},
    "training": {"epochs": 2, "batch_size": 64},
    "checkpoints": {"every_steps": 2},
}
RECOMMENDER = {
    "data": {"user": "user", "item": "item", "time": "at"},
    "model": {"width": 16, "blocks": 1},
    "training": {"epochs": 2, "batch_size": 12},
}


def serrate(*arguments):
    result = CliRunner().invoke(build_app(), [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def trained(folder, table, recipe):
    pyarrow.csv.write_csv(table, data := folder / "data.csv")
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe), encoding="utf-8")
    line = ["train", data, "--recipe", folder / "recipe.toml", "--device", card.NAME, "--out"]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as second_step:
        caught = []

        def on_step(hook, task):
            if task.training and task.step == 1 and not caught:
                watching = warnings.catch_warnings(record=True, action="always")
                caught.append(second_step.enter_context(watching))
                second_step.enter_context(card.waiting_is("warn"))
            else:
                second_step.close()

        patch.setattr(hooks.Progress, "on_step", on_step)
        assert f"on {card.NAME}" in serrate(*line, folder / "run")
    waits = card.waits_among(caught[0])
    return SimpleNamespace(table=table, data=data, train=line, run=folder / "run", waits=waits)


@pytest.fixture(scope="module")
def ranker(device, tmp_path_factory):
    return trained(tmp_path_factory.mktemp("ranker"), generate_clicks(200)[0], RANKER)


@pytest.fixture(scope="module")
def recommender(device, tmp_path_factory):
    users, steps = np.indices((24, 5)).reshape(2, -1)
    events = pa.table({"user": users, "item": (users * 7 + steps) % 20, "at": steps * 3600})
    return trained(tmp_path_factory.mktemp("recommender"), events, RECOMMENDER)


def on_both(folder, *line):
    """The table that a command writes on the device, and on the CPU."""
    for name in (card.NAME, "cpu"):
        serrate(*line, "--out", folder / "out.csv", "--device", name)
        yield pyarrow.csv.read_csv(folder / "out.csv").to_pydict()


@pytest.mark.parametrize("kind", ["ranker", "recommender"])
def test_a_step_with_the_default_settings_never_waits(device, kind, request):
    assert request.getfixturevalue(kind).waits == []


def test_a_run_that_fails_resumes_to_the_same_scores(ranker, tmp_path):
    def fail(hook, task):
        if task.step == 3:
            raise ZeroDivisionError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(hooks.Progress, "on_step", fail)
        serrate(*ranker.train, tmp_path / "run")
    assert any((tmp_path / "run").glob("checkpoints/*-step-2"))
    serrate(*ranker.train, tmp_path / "run", "--resume")
    resumed, whole = (
        Predictor.load(run).predict(ranker.table) for run in (tmp_path / "run", ranker.run)
    )
    np.testing.assert_allclose(resumed, whole, atol=1e-5)


def test_a_ranker_learns_what_it_would_on_the_cpu(ranker, tmp_path):
    serrate(*ranker.train, tmp_path / "run", "--device", "cpu")
    losses = [
        json.loads(serrate("evaluate", run, ranker.data, "--json"))["log_loss"]
        for run in (ranker.run, tmp_path / "run")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)  # A card draws other first weights.


def test_a_run_goes_on_from_another(ranker, tmp_path):
    assert "The model is in" in serrate(*ranker.train, tmp_path / "next", "--from", ranker.run)


@pytest.mark.parametrize("kind", ["ranker", "recommender"])
def test_evaluate(device, kind, request):
    made = request.getfixturevalue(kind)
    ours, theirs = (
        json.loads(serrate("evaluate", made.run, made.data, "--json", "--device", name))
        for name in (card.NAME, "cpu")
    )
    assert ours == pytest.approx(theirs, abs=0.02)  # Two scores that nearly tie may swap.


@pytest.mark.parametrize("bits", [32, 8])
def test_export_and_predict(ranker, bits, tmp_path):
    serrate(
        "export", ranker.run, "--out", tmp_path / "model", "--bits", bits, "--device", card.NAME
    )
    ours, theirs = on_both(tmp_path, "predict", tmp_path / "model", ranker.data)
    np.testing.assert_allclose(ours["score"], theirs["score"], atol=1e-4)


def test_a_graph_of_a_model_that_was_trained_on_the_device(ranker, tmp_path):
    serrate("export", ranker.run, "--out", tmp_path / "m", "--format", "pt2", "--device", card.NAME)
    graph = Predictor.load(tmp_path / "m", trust_code=True)
    weights = Predictor.load(ranker.run, device=card.NAME)
    assert graph.format == "pt2"
    np.testing.assert_allclose(
        graph.predict(ranker.table), weights.predict(ranker.table), atol=1e-4
    )


@pytest.mark.parametrize("command", ["recommend", "similar"])
def test_lists(recommender, command, tmp_path):
    ours, theirs = on_both(tmp_path, command, recommender.run, "-k", 3)
    np.testing.assert_allclose(ours["score"], theirs["score"], atol=1e-3)
    listed = "item" if command == "recommend" else "similar"
    assert np.mean(np.equal(ours[listed], theirs[listed])) > 0.9


@pytest.mark.parametrize("kind", ["ranker", "recommender"])
def test_serve(device, kind, request):
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        pytest.importorskip(package)
    made = request.getfixturevalue(kind)
    if kind == "ranker":
        rows = made.table.slice(0, 5).to_pylist()
        route, asked, wanted = "predict", {"rows": rows}, Predictor.load(made.run).predict(rows)
    else:
        route, asked = "recommend", {"user": 3, "k": 4, "exclude": [1]}
        wanted = Recommender.load(made.run).recommend(**asked)["scores"]
    start = "import tests.gpu.card, serrate.cli; serrate.cli.main()"
    line = [sys.executable, "-c", start, "serve", made.run, "--port", "0", "--device", card.NAME]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"{server.stdout.readline().split()[-1].rstrip('/')}/{route}"
            post = Request(url, json.dumps(asked).encode(), {"Content-Type": "application/json"})
            with build_opener(ProxyHandler({})).open(post, timeout=300) as reply:
                np.testing.assert_allclose(json.load(reply)["scores"], wanted, atol=1e-3)
        finally:
            server.kill()
