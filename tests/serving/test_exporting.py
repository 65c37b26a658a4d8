import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from serrate import Predictor, SerrateError, quantize
from serrate.models.spec import MODELS
from serrate.serving.exporting import export_model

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

# What docs/export.md says that another language must do, for a category and a weighted list.
WITHOUT_TORCH = """
import json, struct, sys
import numpy as np, onnxruntime

raw = open("encoder.safetensors", "rb").read()
size = struct.unpack("<Q", raw[:8])[0]
header, body = json.loads(raw[8 : 8 + size]), raw[8 + size :]

def row(table, value):
    spans = (header[f"{table}.{part}"]["data_offsets"] for part in ("text", "offsets"))
    text, offsets = (body[start:end] for start, end in spans)
    ends = np.frombuffer(offsets, "<i8")
    values = [text[a:b].decode() for a, b in zip(ends, ends[1:])]
    return 1 if value is None else 2 + values.index(value) if value in values else 0

records = json.loads(sys.argv[1])
features = json.load(open("manifest.json"))["graph"]["inputs"]["ids"]["features"]
tags = [tag.split(":") for record in records for tag in record["tags"]]
inputs = {
    "ids": np.array([[row(name, record[name]) for record in records] for name in features]),
    "tags.ids": np.array([row("tags", name) for name, _ in tags]),
    "tags.weights": np.array([float(weight) for _, weight in tags], np.float32),
    "tags.lengths": np.array([len(record["tags"]) for record in records]),
}
(scores,) = onnxruntime.InferenceSession("model.onnx").run(["scores"], inputs)
assert not {"torch", "serrate"} & set(sys.modules)
print(scores[:, 0].tolist())
"""


def assert_scores_alike(predictor, run, rows):
    expected = run.scores(rows)
    for size in (1, 2, 7, len(rows)):
        assert_allclose(predictor.predict(rows[:size]), expected[:size], rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_scores_in_onnx_as_it_did_in_training(train, name, rows, tmp_path):
    pytest.importorskip("onnxruntime")
    run = train(name, labels=["click", "spent"] if name == "mmoe" else ["click"])
    export_model(run.folder, tmp_path, "onnx")
    predictor = Predictor.load(tmp_path)
    assert predictor.format == "onnx"
    assert_scores_alike(predictor, run, rows)
    user = {"user": "u1", "history": ["i1", "i2"]}
    items = [{key: row[key] for key in ("item", "tags", "price")} for row in rows]
    expected = run.scores([user | item for item in items])
    assert_allclose(predictor.predict(items, shared=user), expected, rtol=0, atol=1e-5)


def test_an_onnx_export_is_fed_with_neither_torch_nor_serrate(train, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("serrate.export.onnx.EXTERNAL_BYTES", 0)  # as for tables over 2 GB
    run = train(only=["user", "item", "tags"])
    export_model(run.folder, tmp_path / "export", "onnx")
    folder = (tmp_path / "export").rename(tmp_path / "moved")
    assert (folder / "model.onnx.data").stat().st_size
    records = [
        {"user": "u7", "item": "i2", "tags": ["t1:10", "t2:100"]},
        {"user": "new", "item": None, "tags": []},
    ]
    line = [sys.executable, "-c", WITHOUT_TORCH, json.dumps(records)]
    scores = json.loads(subprocess.check_output(line, cwd=folder))
    assert_allclose(scores, run.scores(records), rtol=0, atol=1e-5)


def test_a_graph_that_runs_code_is_used_only_when_trusted(run, rows, tmp_path):
    export_model(run.folder, tmp_path, "pt2")
    trusting = Predictor.load(tmp_path, trust_code=True)
    assert trusting.format == "pt2"
    assert_scores_alike(trusting, run, rows)
    (tmp_path / "model.pt2").write_text("never opened")
    assert_allclose(Predictor.load(tmp_path).predict(rows), run.scores(rows), atol=1e-6)
    with pytest.raises(SerrateError, match=r"model\.pt2 is damaged"):
        Predictor.load(tmp_path, trust_code=True)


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
    assert_scores_alike(Predictor.load(tmp_path / "graph"), run, rows)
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


def test_the_command_exports_and_then_overwrites_nothing(command, run, tmp_path):
    done = command("export", run.folder, "--out", tmp_path / "out", "--bits", 16)
    predictor = Predictor.load(tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "")
    assert predictor.fingerprint in done.stdout
    with pytest.raises(SerrateError, match="already exists"):
        export_model(run.folder, tmp_path / "out")
    assert Predictor.load(tmp_path / "out").fingerprint == predictor.fingerprint
