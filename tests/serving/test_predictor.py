import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from serrate import EmbeddingBagCollection, Predictor, SerrateError
from serrate.objectives.ranking import sharing
from serrate.serving import scorers
from serrate.serving.exporting import export_model
from serrate.serving.stored import StoredModel, save_model

USER = {"user": "u3", "history": ["i1", "i5", "i1"]}
ITEMS = [{"item": f"i{n}", "tags": ["t1:2", "t2"][: n % 3], "price": n / 3} for n in range(7)]


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor.load(run.folder)


def test_a_stored_run_scores_as_the_model_that_was_trained(run, predictor, rows):
    scores = predictor.predict(rows)
    assert (scores.shape, scores.dtype) == ((len(rows),), np.float32)
    assert scores.std() > 0.01
    assert_allclose(scores, run.scores(rows), atol=1e-6)
    assert_allclose(predictor.logits(run.encoder.encode(rows)).sigmoid()[:, 0], scores, atol=1e-6)


def test_a_score_depends_on_neither_its_batch_nor_its_container(predictor, rows, monkeypatch):
    together = predictor.predict(rows)
    assert_allclose([predictor.predict([row])[0] for row in rows], together, atol=1e-6)
    assert_allclose(predictor.predict(pa.Table.from_pylist(rows[2:])), together[2:], atol=1e-6)
    assert predictor.predict([]).shape == (0,)
    monkeypatch.setattr(scorers, "CHUNK_ROWS", 25)
    assert_allclose(predictor.predict(rows), together, atol=1e-6)


def test_threads_that_share_a_predictor_get_their_own_scores(predictor, rows):
    batches = [rows[start:] * 3 for start in range(40)]
    expected = [predictor.predict(batch) for batch in batches]
    with ThreadPoolExecutor(8) as threads:
        for got, wanted in zip(threads.map(predictor.predict, batches), expected, strict=True):
            assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize("name", ["deepfm", "din"])
def test_one_user_against_many_items_scores_as_whole_rows_do(train, name, monkeypatch):
    run = train(name)
    predictor, expected = Predictor.load(run.folder), run.scores([USER | item for item in ITEMS])
    assert_allclose(predictor.predict(ITEMS, shared=USER), expected, atol=1e-6)
    frame = pa.Table.from_pylist(ITEMS)
    assert_allclose(predictor.predict(frame, shared=USER), expected, atol=1e-6)
    assert predictor.predict([], shared=USER).shape == (0,)
    loosely = {name.title(): value for name, value in USER.items()}
    assert_allclose(predictor.predict(ITEMS, shared=loosely), expected, atol=1e-6)
    monkeypatch.setattr(sharing, "CHUNK_IDS", 10)
    assert_allclose(predictor.predict(ITEMS, shared=USER), expected, atol=1e-6)


def test_a_long_shared_list_is_never_copied_for_all_rows_at_once(run):
    user = USER | {"history": ["i1"] * 100_000}
    sizes = [len(batch) for batch in sharing.encode_shared(run.encoder, ITEMS * 3, user)]
    assert sum(sizes) == 21 and max(sizes) < 10


def test_the_tables_are_handed_a_shared_user_once(predictor, monkeypatch):
    seen, forward = [], EmbeddingBagCollection.forward
    monkeypatch.setattr(
        EmbeddingBagCollection, "forward", lambda self, ids: seen.append(ids) or forward(self, ids)
    )
    predictor.predict(ITEMS, shared=USER)
    counts = {key: len(bags.values()) for key, bags in seen[0].to_dict().items()}
    assert counts.items() >= {"user": 1, "history": 3, "item": 7, "user_by_price": 7}.items()


@pytest.mark.parametrize(
    ("items", "shared", "message"),
    [
        (ITEMS, {"user": "u3", "history": {"a": 1}}, "shared field 'history'"),
        ([*ITEMS, ITEMS[0] | {"price": "dear"}], USER, "row 7, field 'price'"),
        ([ITEMS[0], ITEMS[1] | {"user": "u4"}], USER, "row 1, field 'user'.*one place"),
        (ITEMS, {"user": "u3"}, "row 0, field 'history'.*absent"),
        (ITEMS[0], USER, "Put one record in a list"),
        (ITEMS, [USER], "one dict of fields"),
    ],
)
def test_a_bad_value_beside_shared_fields_is_named(predictor, items, shared, message):
    with pytest.raises(SerrateError, match=message):
        predictor.predict(items, shared=shared)


def test_a_model_of_numbers_alone_takes_shared_fields(train):
    run = train(only=["price"])
    scores = Predictor.load(run.folder).predict([{}, {}], shared={"price": 1})
    assert_allclose(scores, run.scores([{"price": 1}] * 2))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tables_are_views_of_the_file(run):
    model = StoredModel.open(run.folder).build()
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = [line.split()[0].split("-") for line in lines if line.endswith("weights.safetensors")]
    for weight in model.parameters():
        assert any(int(low, 16) <= weight.data_ptr() < int(high, 16) for low, high in ranges)


def test_a_moved_export_scores_in_a_new_process_with_no_heavy_import(train, rows, tmp_path):
    run = train("dlrm")
    export_model(run.folder, tmp_path / "export")
    shutil.rmtree(run.folder)
    (tmp_path / "export").rename(tmp_path / "moved")
    code = (
        "import json, sys, serrate;"
        "print(serrate.Predictor.load('moved').predict([json.loads(sys.argv[1])])[0]);"
        "heavy = {'torch._dynamo', 'duckdb', 'pydantic', 'fastapi', 'serrate.data.sources'};"
        "print(sorted(heavy & set(sys.modules)))"
    )
    line = [sys.executable, "-c", code, json.dumps(rows[1])]
    score, heavy = subprocess.check_output(line, cwd=tmp_path, text=True).splitlines()
    assert float(score) == pytest.approx(run.scores(rows)[1], abs=1e-6)
    assert heavy == "[]"


def test_storing_a_run_again_replaces_its_model_and_spares_open_predictors(train, days, rows):
    run, later = train(), days[1]
    before = Predictor.load(run.folder)
    save_model(run.folder, later.spec, later.encoder, later.model.state_dict())
    assert [entry.name for entry in run.folder.iterdir()] == ["model"]
    assert_allclose(Predictor.load(run.folder).predict(rows), later.scores(rows), atol=1e-6)
    assert_allclose(before.predict(rows), run.scores(rows), atol=1e-6)


def edit_manifest(change):
    def edit(folder):
        manifest = json.loads((folder / "manifest.json").read_text())
        del manifest["seal"]  # As one who means the edit would.
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda folder: (folder / "manifest.json").unlink(), "holds no trained model"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "weights.safetensors").unlink(), "damaged"),
        (lambda folder: (folder / "weights.safetensors").write_bytes(b"cut short"), "damaged"),
        (edit_manifest(lambda manifest: manifest.pop("bits")), "damaged"),
        (edit_manifest(lambda manifest: manifest.update(version=99)), "Upgrade Serrate"),
        (edit_manifest(lambda manifest: manifest.update(bits=8)), "do not fit"),
        (edit_manifest(lambda manifest: manifest["model"].update(model="os:abort")), "trust"),
    ],
)
def test_a_folder_that_cannot_be_loaded_says_why(run, tmp_path, damage, message):
    folder = shutil.copytree(run.folder / "model", tmp_path / "model")
    damage(folder)
    with pytest.raises(SerrateError, match=message):
        Predictor.load(folder)
