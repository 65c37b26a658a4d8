"""Vectors, however they are written, from the file to the score."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from serrate import Predictor
from serrate.data import Encoder
from serrate.data.values.chunks import RecordError
from serrate.errors import SerrateError
from serrate.models.ranking.spec import MODELS, LabelSpec, RankerSpec
from serrate.serving.exporting import export_model
from serrate.workflow import train

VECTORS = np.random.default_rng(0).normal(3, 2, (60, 4)).round(3).astype(np.float32)
STANDARD = (VECTORS - VECTORS.mean(axis=0)) / VECTORS.std(axis=0)
LABELS = [0, 1, 1] * 20


def joined(separator, form="{}"):
    return lambda vector: form.format(separator.join(map(str, vector)))


@pytest.mark.parametrize(
    "write",
    [
        lambda vector: json.dumps(vector.tolist()),
        lambda vector: np.array2string(vector, max_line_width=20),
        lambda vector: repr(list(vector)),
        lambda vector: repr(torch.tensor(vector)),
        lambda vector: joined(";")(vector).replace(".", ","),
        repr,
        joined("|"),
        joined(" "),
        joined(",", "{{{}}}"),
    ],
)
def test_each_spelling_is_recognised_and_read_alike(write, as_csv, save, fit):
    rows = [{"v": write(vector), "y": y} for vector, y in zip(VECTORS, LABELS, strict=True)]
    prepared = fit(save(as_csv(rows)), label="y", decimal="," if ";" in rows[0]["v"] else None)
    assert prepared.encoder.inputs == {"v": "vector"}
    np.testing.assert_allclose(prepared.train.take(np.arange(60))[0].dense, STANDARD, atol=1e-4)
    if ";" not in rows[0]["v"]:
        np.testing.assert_allclose(prepared.encoder.encode_arrays(rows).dense, STANDARD, atol=1e-4)


def test_a_missing_vector_is_the_mean_with_a_mark(fit):
    cells = [*VECTORS.tolist(), None, [], [np.nan] * 4]
    table = pa.table({"v": cells, "y": [*LABELS, 0, 1, 0]})
    prepared = fit(table, label="y")
    encoder = Encoder.load(prepared.folder)
    expected = np.block([[STANDARD, np.zeros((60, 1))], [np.zeros((3, 4)), np.ones((3, 1))]])
    for rows in (table, table.to_pylist()):
        np.testing.assert_allclose(encoder.encode_arrays(rows).dense, expected, atol=1e-5)
    assert prepared.summary.columns[0].missing == 3 / 63


def test_only_fractions_or_marks_of_one_length_are_vectors_unasked(fit):
    random = np.random.default_rng(0)
    columns = {
        "ids": random.integers(0, 9, (60, 3)).tolist(),
        "one_hot": np.eye(3, dtype=int)[LABELS].tolist(),
        "ragged": [[0.5] * (1 + at % 4) for at in range(60)],
        "price": [f"1,{at}00.5" for at in range(6)] * 10,
    }
    table = pa.table(columns | {"y": LABELS[::-1]})
    found = [column.role for column in fit(table, label="y").summary.columns]
    assert found == ["list", "vector", "left out", "numeric", "label"]
    assert fit(table, label="y", vector="ids").encoder.inputs["ids"] == "vector"
    assert "vector" not in fit(table, label="y", rules=1).encoder.inputs.values()


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ([0.5, 1.5, 2.5], r"has 3 number\(s\), where this column's have 4. Give them all"),
        ([0.5, 1.5, 2.5, np.inf], "infinite"),
    ],
)
def test_a_bad_vector_is_named_by_file_and_row(cell, reason, tmp_path, fit):
    table = pa.table({"v": [*VECTORS[:59].tolist(), cell], "y": LABELS})
    pq.write_table(table, tmp_path / "log.parquet")
    with pytest.raises(SerrateError, match=rf"log.parquet, row 60, column 'v': .*{reason}"):
        fit(tmp_path / "log.parquet", label="y")
    encoder = fit(tmp_path / "log.parquet", label="y", skip_bad_rows=True).encoder
    with pytest.raises(RecordError, match=rf"row 59, field 'v': .*{reason}"):
        encoder.encode(table.to_pylist())


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"din"}))
def test_a_model_learns_curves_for_its_numbers_alone(name):
    model = RankerSpec(name, [], 386, [LabelSpec("y")], numeric_bins=8, vector_width=384).build()
    assert model.curves.rises.shape[:2] == (2, 8)
    assert model(torch.randn(5, 386), None).shape == (5, 1)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A run whose label follows the vector alone, and rows that it has not seen."""
    random, run = np.random.default_rng(0), tmp_path_factory.mktemp("vectors") / "run"
    vectors = random.normal(size=(900, 24))
    columns = {"user": random.integers(0, 9, 900), "price": random.random(900)}
    table = pa.table(columns | {"v": vectors.tolist(), "y": vectors[:, :3].sum(axis=1) > 0})
    train(table[:800], run, label="y", recipe={"training": {"epochs": 8}}, device="cpu")
    return run, table[800:]


def test_a_stored_model_scores_by_its_vectors_and_says_that_it_needs_a_newer_reader(taught):
    run, table = taught
    scores = Predictor.load(run).predict(table.to_pylist())
    assert np.mean((scores > 0.5) == np.asarray(table["y"])) > 0.85
    for file in ("manifest.json", "encoder.json"):
        assert json.loads((run / "model" / file).read_text())["version"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_a_graph_takes_vectors_among_its_dense_values(form, taught, tmp_path):
    run, table = taught
    export_model(run, tmp_path / "out", format=form)
    scores = Predictor.load(tmp_path / "out", trust_code=True).predict(table)
    np.testing.assert_allclose(scores, Predictor.load(run).predict(table), atol=1e-5)
