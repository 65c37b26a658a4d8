"""Texts are encoded once each, by the model that training used, and only on request."""

import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate import Predictor
from serrate.data import DataSettings, Encoder, prepare
from serrate.data.features import text
from serrate.errors import SerrateError
from serrate.workflow import train

TITLES = ["red hat", "blue shoe", None, "old red shoe"]
TABLE = pa.table({"title": TITLES * 10, "y": [0, 1, 1, 0, 1] * 8})


def counts(words):
    return [words.count(letter) for letter in "deho"]


def restart():
    text._load.cache_clear()
    text._known.cache_clear()


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The texts that reach the model. It counts letters, as the library takes long to import."""
    seen = []

    class Letters:
        def __init__(self, name, device, trust_remote_code):
            assert trust_remote_code is False

        def encode(self, texts, show_progress_bar):
            if isinstance(texts, str):
                return counts(texts)
            seen.extend(texts)
            return list(map(counts, texts))

    library = SimpleNamespace(SentenceTransformer=Letters)
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "cache"))
    restart()
    yield seen
    restart()


def test_a_text_gives_what_its_vector_would_and_is_encoded_once(encoded, fit, contents):
    prepared = fit(TABLE, TABLE, label="y", text="title")
    vectors = TABLE.set_column(0, "title", [[title and counts(title) for title in TITLES] * 10])
    expected = contents(fit(vectors, label="y", vector="title").train)[0]
    assert contents(prepared.train)[0] == expected
    restart()
    encoder = Encoder.load(prepared.folder)
    for rows in (TABLE, TABLE.to_pylist(), vectors, vectors.to_pylist()):
        assert encoder.encode_arrays(rows).dense.tolist() == expected
    assert sorted(encoded) == ["blue shoe", "old red shoe", "red hat"]


def test_rows_are_encoded_again_once_the_models_folder_has_changed(encoded, fit, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "weights").write_text("first")
    settings = {"label": "y", "text": "title", "text_model": str(folder)}
    assert [fit(TABLE, **settings).reused for _ in range(2)] == [False, True]
    (folder / "weights").write_text("another")
    assert not fit(TABLE, **settings).reused


def test_only_a_new_text_needs_the_library(encoded, fit, monkeypatch):
    encoder = fit(TABLE, label="y", text="title").encoder
    restart()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert fit(TABLE, label="y").encoder.inputs == {"title": "categorical"}
    encoder.encode([{"title": " red hat"}, {"title": [1, 0, 0, 2]}, {"title": None}])
    with pytest.raises(SerrateError, match=r"pip install 'serrate\[text\]'"):
        encoder.encode([{"title": "green hat"}])


def test_known_items_need_neither_the_library_nor_its_cache(encoded, fit, monkeypatch, tmp_path):
    pq.write_table(pa.table({"item": range(4), "title": TITLES}), tmp_path / "items.parquet")
    events = pa.table({"item": [*range(4)] * 10, "y": TABLE["y"]})
    items = str(tmp_path / "items.parquet")
    folder = fit(events, label="y", item="item", items=items, text="title").folder
    expected = fit(TABLE, label="y", text="title").encoder.encode_arrays(TABLE).dense.tolist()
    restart()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "empty"))
    for rows in (events, events.to_pylist()):
        assert Encoder.load(folder).encode_arrays(rows).dense.tolist() == expected


def test_a_damaged_cache_is_encoded_again(encoded, fit, tmp_path):
    encoder = fit(TABLE, label="y", text="title").encoder
    expected = encoder.encode_arrays(TABLE).dense.tolist()
    [file] = (tmp_path / "cache" / "texts").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-120] + bytes(24) + file.read_bytes()[-96:])
    restart()
    assert encoder.encode_arrays(TABLE).dense.tolist() == expected
    assert len(encoded) == 6


def test_another_model_under_the_same_name_is_refused(encoded, fit, monkeypatch):
    encoder = fit(TABLE, label="y", text="title").encoder
    restart()
    monkeypatch.setattr(text, "_PROBE", "so its vector differs")
    with pytest.raises(SerrateError, match="is not the one that column 'title' was trained with"):
        encoder.encode([{"title": "green hat"}])


def test_the_default_model_is_recorded_where_it_is_used():
    assert "text_model" in DataSettings(text=["title"]).model_dump(exclude_unset=True)
    assert "text_model" not in DataSettings().model_dump(exclude_unset=True)


@pytest.mark.slow
def test_a_model_from_the_hub_or_a_folder_scores_titles_that_it_never_saw(tmp_path, fit):
    liked = ["apple", "banana", "cherry", "grape", "lemon", "melon", "peach", "plum"]
    others = ["hammer", "wrench", "drill", "saw", "chisel", "pliers", "shovel", "crowbar"]
    rows = [{"title": f"a {word}", "y": int(word in liked)} for word in liked + others] * 10
    model = "sentence-transformers/all-MiniLM-L6-v2"
    recipe = {"data": {"text": ["title"], "text_model": model}}
    train(rows, tmp_path / "run", label="y", recipe=recipe, device="cpu")
    predictor, new = Predictor.load(tmp_path / "run"), ["a mango", "a screwdriver"]
    fruit, tool = predictor.predict([{"title": title} for title in new])
    assert tool < 0.5 < fruit

    text._load(model)[0].save(str(tmp_path / "copy"))
    encoder = fit(rows, label="y", text="title", text_model=str(tmp_path / "copy")).encoder
    found = encoder.schema.features[0].parse_records([{"title": title} for title in new])
    np.testing.assert_allclose(found, text._load(model)[0].encode(new), atol=1e-5)


def test_a_side_tables_known_items_need_no_text_model(encoded, monkeypatch, tmp_path):
    events = pa.table({"item": [0, 1, 2, 3] * 10, "y": TABLE["y"]})
    items, data = pa.table({"item": range(4), "title": TITLES}), {"text": "title", "item": "item"}
    folder = prepare(events, data=DataSettings(label="y", **data), items=items).folder
    expected = Encoder.load(folder).encode_arrays(items).dense.tolist()
    restart()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "elsewhere"))
    for rows in (events[:4], events[:4].to_pylist()):
        assert Encoder.load(folder).encode_arrays(rows).dense.tolist() == expected
