"""Values that are probably mistakes are never taken in silence, wherever they come from."""

import asyncio
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from fastapi.testclient import TestClient

from serrate import Predictor, SerrateError
from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings
from serrate.serving.http.batching import Batcher
from serrate.serving.http.server import Limits, build_app
from serrate.workflow import predict

SOUND = {"user": "u1", "item": "i1", "history": "i1 | i2", "tags": "t1:1", "price": 1}


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor.load(run.folder)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("price", "inf", "'price' holds an infinite value"),
        ("price", -1e300, "'price' holds an infinite value"),
        ("price", True, "'price' holds numbers, and true or false"),
        ("price", "False", "'price' holds numbers, and true or false"),
        ("history", "i1,i2,i3", "an item of 'history' holds ','"),
        ("history", "i1 i2", "an item of 'history' holds ' '"),
    ],
)
def test_a_doubtful_value_is_named(run, predictor, field, value, message, tmp_path, capsys):
    rows = [SOUND | {field: value}]
    for form in (rows, pa.Table.from_pylist(rows)):
        with pytest.warns(UserWarning, match=message):
            predictor.predict(form)
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), tmp_path / "rows.csv")
    predict(run.folder, tmp_path / "rows.csv", tmp_path / "scores.csv")
    assert f"Warning: {message}" in capsys.readouterr().err
    with TestClient(build_app(predictor, Limits(999, 9, 9))) as client, pytest.warns(UserWarning):
        assert message in client.post("/predict", json={"rows": rows}).json()["warnings"][0]
        assert "warnings" not in client.post("/predict", json={"rows": [SOUND]}).json()


def test_a_doubt_goes_only_to_the_request_that_raised_it(predictor):
    async def ask():
        await asyncio.gather(*map(batcher.score, [job] * 3, requests, [None] * 3, doubts))

    batcher = Batcher(9)
    job = SimpleNamespace(answer=lambda rows, _: predictor.predict(rows), record=lambda *_: None)
    requests, doubts = [[SOUND], [SOUND | {"price": True}], [SOUND]], [[], [], []]
    asyncio.run(ask())
    batcher.close()
    assert list(map(len, doubts)) == [0, 1, 0]


def prepared(**columns):
    random = np.random.default_rng(0)
    table = pa.table({"x": random.normal(size=200), "y": random.lognormal(0, 2, 200)} | columns)
    return prepare(table, data=DataSettings(label=["y"], numeric=["x"]))


def test_training_names_infinite_numbers_and_labels_that_swamp_the_rest():
    usual = np.linspace(1, 5, 199).tolist()
    assert "Warning" not in str(prepared().summary)
    assert "'x' holds an infinite value" in str(prepared(x=[*usual, np.inf]).summary)
    assert "true or false" in str(prepared(x=[*map(str, usual), "true"]).summary)
    assert "will swamp the loss" in str(prepared(y=[*usual, 1e12]).summary)
    with pytest.raises(SerrateError, match=r"199.*'y': the label is infinite, or its square"):
        prepared(y=[*usual, 1e30])


def test_what_training_held_too_raises_no_doubt():
    encoder = prepared(x=[0, 1] * 100, genres=["a, b|c d", "c d|e"] * 100).encoder
    with warnings.catch_warnings(action="error"):
        encoder.encode([{"x": True, "genres": "new, too|c d"}])
