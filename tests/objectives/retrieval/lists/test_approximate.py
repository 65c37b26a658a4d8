import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from serrate import Recommender, SerrateError
from serrate.objectives.retrieval.lists import approximate
from serrate.serving.exporting import export_model
from serrate.workflow import recommend, train

pytest.importorskip("faiss")

ITEMS = 4000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    skus = np.arange(ITEMS)
    events = pa.table({"u": skus // 10, "sku": random.permutation(skus)})
    items = pa.table({"sku": skus, "brand": [f"b{sku % 50}" for sku in skus], "odd": skus % 2 > 0})
    recipe = {"model": {"width": 16, "blend": 0}, "training": {"epochs": 1}}
    train(events, folder / "run", user="u", item="sku", items=items, recipe=recipe)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(approximate, "LARGE", ITEMS * 16)
        export_model(folder / "run", folder / "export")
        export_model(folder / "run", folder / "exact", exact=True)
    return folder


@pytest.fixture
def shortlisted(monkeypatch):
    """Whether the index gave each list."""
    outcomes, search = [], approximate.Approximate.search

    def watched(*arguments):
        outcomes.append((found := search(*arguments)) is not None)
        return found

    monkeypatch.setattr(approximate.Approximate, "search", watched)
    return outcomes


def test_an_index_finds_what_exact_search_does_as_often_as_it_states(folder, shortlisted, tmp_path):
    exact, model = (Recommender.load(folder / name) for name in ("exact", "export"))
    stated = json.loads((folder / "export" / "index.json").read_text())["recall@10"]
    for name in ("recommend", "similar"):
        pairs = [[getattr(m, name)(id)["items"] for m in (exact, model)] for id in range(60)]
        recall = np.mean([len({*best} & {*ours}) / 10 for best, ours in pairs])
        assert recall >= 0.95 and recall >= stated - 0.03
    assert len(shortlisted) == 120 and np.mean(shortlisted) > 0.5
    recommend(folder / "export", tmp_path / "top.parquet", asked=pa.table({"u": range(20)}))
    listed = [item for user in range(20) for item in model.recommend(user)["items"]]
    assert pq.read_table(tmp_path / "top.parquet")["sku"].to_pylist() == listed


def test_filters_caps_and_exclusions_still_give_k_items(folder):
    exact, model = (Recommender.load(folder / name) for name in ("exact", "export"))
    whole = exact.recommend(3, ITEMS)["items"]
    assert model.recommend(3, ITEMS)["items"] == whole
    assert model.recommend(3, only=whole[-12:])["items"] == whole[-12:-2]
    assert model.recommend(3, exclude=whole[:900])["items"] == whole[900:910]
    odd = model.recommend(3, where={"odd": True})["items"]
    assert len(odd) == 10 and all(item % 2 for item in odd) and {*odd} <= {*whole[:60]}
    assert len({item % 50 for item in model.recommend(3, 50, max_per={"brand": 1})["items"]}) == 50


def test_an_item_that_the_index_lacks_or_has_wrong_is_found(folder, shortlisted):
    rows = pa.table({"sku": [9000, 9001, 7], "brand": ["b1"] * 3, "odd": [True] * 3})
    exact, model = (Recommender.load(folder / name, items=rows) for name in ("exact", "export"))
    assert model.similar(9000)["items"][0] == 9001 and shortlisted[-1]
    assert model.similar(9000, 1) == exact.similar(9000, 1)


def test_a_damaged_index_is_refused_by_name(folder, tmp_path):
    file = shutil.copytree(folder / "export", tmp_path / "copy") / "index.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x07")
    with pytest.raises(SerrateError, match=r"index\.safetensors is damaged"):
        Recommender.load(tmp_path / "copy")


@pytest.mark.parametrize("scale", [0.002, 1, 50])
def test_keys_of_any_scale_are_indexed_as_well(scale):
    """Plain dot products have keys that are far from length 1."""
    random = torch.Generator().manual_seed(0)
    keys, queries = (scale * torch.randn(n, 16, generator=random) for n in (20_000, 30))
    best = (queries @ keys.T).topk(10).indices

    def recall(index):
        found = [index.search(query[None], keys, 10, np.empty(0, int), None) for query in queries]
        hits = [np.isin(row, f.ids) if f else [0] * 10 for row, f in zip(best, found, strict=True)]
        return np.mean(hits)

    assert approximate.Approximate.build(keys, recall).depth == 20
