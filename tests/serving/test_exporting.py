import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from serrate import EmbeddingBagCollection, Predictor, SerrateError, quantize, workflow
from serrate.cli import build_app
from serrate.export.formats import FORMATS
from serrate.models.ranking.spec import MODELS
from serrate.serving.exporting import export_model

slow = pytest.mark.slow

OWN_MODEL = """
import os
from torch import nn

os.environ["OWN_MODEL_RAN"] = "yes"

class Own(nn.Module):
    def __init__(self, tables, dense_in_features, out_features):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(8, out_features)
        self.tied = self.head

    def forward(self, dense, features):
        counts = features.lengths().view(len(features.keys()), -1).sum(0)
        return self.head(self.tables(features)["user"]) + counts[:, None] / 10
"""


def assert_scores_alike(predictor, run, rows):
    expected = run.scores(rows)
    for size in (1, 2, 7, len(rows)):
        assert_allclose(predictor.predict(rows[:size]), expected[:size], rtol=0, atol=1e-5)


# A trace takes seconds, so by default these stand for the rest. Other tests export DeepFM.
ALWAYS = [("din", "onnx"), ("mmoe", "onnx"), ("dlrm", "pt2")]
EXPORTS = [
    pytest.param(*pair, marks=() if pair in ALWAYS else slow) for pair in product(MODELS, FORMATS)
]


@pytest.mark.parametrize(("name", "format"), EXPORTS)
def test_every_model_scores_in_every_format_as_it_did_in_training(
    train, name, format, rows, tmp_path
):
    pytest.importorskip("onnxruntime")
    run = train(name, labels=["click", "spent"] if name == "mmoe" else ["click"])
    export_model(run.folder, tmp_path, format)
    predictor = Predictor.load(tmp_path, trust_code=True)
    assert predictor.format == format
    assert_scores_alike(predictor, run, rows)
    assert_allclose(predictor.scores(run.encoder.encode(rows)), run.scores(rows), atol=1e-5)


def test_an_onnx_export_is_fed_by_the_manual_with_neither_torch_nor_serrate(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("serrate.export.onnx.EXTERNAL_BYTES", 0)  # as for tables over 2 GB
    random = np.random.default_rng(0)
    records = [
        {
            "user.id": random.choice(["007", "7", "Zoë", "TRUE", None]),
            "page": f"/{random.integers(99)}",
            "prix €": random.choice([None, random.lognormal()]),
            "count": int(random.integers(-5, 500)),
            "at": f"2024-{random.integers(1, 13):02}-{random.integers(1, 29):02} {n % 24:02}:30:00",
            "tags": [f"t{tag}:{tag / 2}" for tag in random.integers(1, 6, n % 5)],
        }
        for n in range(400)
    ]
    features = {
        "page": {"hash": 20},
        "prix €": {"scaling": "quantile", "buckets": 5},
        "count": {"role": "numeric", "scaling": "log"},
        "at": {"parts": ["time", "hour", "weekday", "day", "month"]},
        "tags": {"weight_separator": ":", "max_length": 3},
        "pair": {"cross": ["user.id", "prix €"], "hash": 30},
    }
    log = pa.Table.from_pylist([record | {"y": n % 2} for n, record in enumerate(records)])
    pq.write_table(log, "log.parquet")
    recipe = {
        "features": features,
        "model": {"width": 8, "init_std": 0.2},
        "training": {"epochs": 1},
    }
    workflow.train("log.parquet", "run", label="y", recipe=recipe)
    records = [
        *records[:30],
        dict.fromkeys(records[0]),
        records[9] | {"user.id": " 7.0", "count": 1e9},
    ]
    records += [records[9] | {"user.id": "new", "tags": ["new", " ", "t1:10"]}]
    expected = Predictor.load("run").predict(records)

    build_app()(["export", "run", "--out", "export", "--format", "onnx"], standalone_mode=False)
    shutil.rmtree("run")
    Path("log.parquet").unlink()
    folder = Path("export").rename("moved")
    assert (folder / "model.onnx.data").stat().st_size
    line = [sys.executable, Path(__file__).with_name("onnx_alone.py"), folder]
    scores = json.loads(subprocess.check_output(line, input=json.dumps(records), text=True))
    assert expected.std() > 0.01
    assert_allclose(scores, expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def small_pt2(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pt2")
    export_model(run.folder, folder, "pt2", bits=4)
    return folder


def test_a_graph_that_runs_code_is_used_only_when_trusted(small_pt2, rows, tmp_path):
    scores = Predictor.load(small_pt2, trust_code=True).predict(rows)
    folder = shutil.copytree(small_pt2, tmp_path / "copy")
    (folder / "model.pt2").write_text("never opened")
    assert_allclose(Predictor.load(folder, verify=False).predict(rows), scores, atol=1e-5)
    with pytest.raises(SerrateError, match=r"model\.pt2 is damaged"):
        Predictor.load(folder, trust_code=True)


def test_a_shared_user_is_looked_up_once_beside_a_graph(small_pt2, rows, monkeypatch):
    predictor, user = Predictor.load(small_pt2, trust_code=True), {"user": "u1", "history": ["i1"]}
    items = [{key: row[key] for key in ("item", "tags", "price")} for row in rows]
    expected = predictor.predict([user | item for item in items])
    seen, forward = [], EmbeddingBagCollection.forward
    monkeypatch.setattr(
        EmbeddingBagCollection, "forward", lambda self, ids: seen.append(ids) or forward(self, ids)
    )
    assert_allclose(predictor.predict(items, shared=user), expected, rtol=0, atol=1e-5)
    assert [len(ids["user"].values()) for ids in seen] == [1]


def test_a_users_class_travels_with_the_export_and_runs_only_when_trusted(
    train, rows, tmp_path, monkeypatch
):
    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("OWN_MODEL_RAN", "no")
    run = train("own.py:Own", code=OWN_MODEL)
    (run.folder / "own.py").unlink()
    export_model(run.folder, tmp_path / "graph", "onnx", trust_code=True)
    monkeypatch.setenv("OWN_MODEL_RAN", "no")
    export_model(run.folder, tmp_path / "plain")
    with pytest.raises(SerrateError, match="--trust-code"):
        Predictor.load(tmp_path / "plain")
    predictor = Predictor.load(tmp_path / "graph")
    assert_scores_alike(predictor, run, rows)
    assert_allclose(predictor.predict([{}], shared=rows[5]), run.scores(rows[5:6]), atol=1e-5)
    assert os.environ["OWN_MODEL_RAN"] == "no"
    assert_scores_alike(Predictor.load(tmp_path / "plain", trust_code=True), run, rows)


@pytest.mark.parametrize("bits", [16, 8, 4, 2])
def test_a_quantized_export_scores_as_the_quantized_model(run, rows, bits, tmp_path):
    export_model(run.folder, tmp_path, bits=bits)
    scores = Predictor.load(tmp_path).predict(rows)
    assert_allclose(scores, replace(run, model=quantize(run.model, bits)).scores(rows), atol=1e-6)
    assert 0 < np.abs(scores - run.scores(rows)).max() < 2.0 ** -min(bits, 10)
    with pytest.raises(SerrateError, match=f"{bits} bits already"):
        export_model(tmp_path, tmp_path / "again", bits=32)


@slow
def test_small_tables_cost_little_auc_on_movielens(real_data, tmp_path):
    train, valid, test = (
        real_data / f"movielens-1m/{x}.parquet" for x in ("train", "valid", "test")
    )
    full = workflow.train(train, tmp_path / "run", label="label", valid=valid, test=test)["test"]
    for bits, most in ((8, 0.0005), (4, 0.003)):
        export_model(tmp_path / "run", tmp_path / str(bits), bits=bits)
        assert full["auc"] - workflow.evaluate(tmp_path / str(bits), test)["auc"] < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "3 bits"),
        ({"format": "tflite"}, "no format 'tflite'"),
        ({"format": "pt2", "since": ["base"]}, "a delta has no graph"),
    ],
)
def test_bad_options_write_nothing(run, tmp_path, options, message):
    with pytest.raises(SerrateError, match=message):
        export_model(run.folder, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_exports_and_then_overwrites_nothing(run, tmp_path, capsys):
    line = ["export", str(run.folder), "--out", str(tmp_path / "out"), "--bits", "16"]
    build_app()(line, standalone_mode=False)
    predictor = Predictor.load(tmp_path / "out")
    assert predictor.fingerprint in capsys.readouterr().out
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    with pytest.raises(SerrateError, match="already exists"):
        export_model(run.folder, tmp_path / "out")
    assert Predictor.load(tmp_path / "out").fingerprint == predictor.fingerprint
