import json

import numpy as np
import pyarrow as pa
import pytest

from serrate.workflow import evaluate, train, tune


def test_slices_are_the_metrics_of_their_own_events(shop):
    later = pa.concat_tables([shop.walk([8]), shop.walk([8], users=range(500, 530))])
    odd = np.arange(150) % 3 == 0
    found = evaluate(shop.run, later.append_column("page", [np.where(odd, "a", "b")]), by="page")
    slices = {(each["column"], each["value"]): each for each in found["slices"]}
    for name, rows in {("page", "a"): later.filter(odd), ("users", "new"): later[120:]}.items():
        assert slices[name]["rows"] == len(rows)
        assert slices[name]["ndcg@10"] == pytest.approx(evaluate(shop.run, rows)["ndcg@10"])
    low, high = found["intervals"]["ndcg@10"]
    assert low < found["ndcg@10"] < high
    assert (low + high) / 2 == pytest.approx(found["ndcg@10"])


def test_a_side_tables_column_slices_and_new_items_stand_apart(shop):
    unknown = shop.walk([8], users=[0]).set_column(1, "sku", [[999]])
    found = evaluate(shop.run, [shop.walk([8]), unknown], by="stock")["slices"]
    rows = {(each["column"], each["value"].lower()): each["rows"] for each in found}
    assert rows["items", "new"] == rows["stock", "(missing)"] == 1
    assert rows["stock", "true"] == np.count_nonzero(np.array(shop.walk([8])["sku"]) % 3)


def test_a_recommender_of_the_wrong_walks_is_worse_and_none_is_worse_than_itself(shop, tmp_path):
    recipe = shop.small(model={"name": "two_tower"}, training={"epochs": 2})
    events = shop.walk(range(6), users=range(119, 20, -1), stride=-3)
    train(events, tmp_path, **shop.columns, recipe=recipe)
    later = shop.walk([8])
    assert evaluate(tmp_path, later, against=shop.run)["worse"]
    assert not evaluate(shop.run, later, against=tmp_path)["worse"]
    assert not evaluate(shop.run, later, against=shop.run, margin=0)["worse"]


def test_a_recommender_is_tuned_in_its_own_space(shop, tmp_path):
    pytest.importorskip("optuna")
    recipe = shop.small(training={"epochs": 2})
    results = tune(shop.events, tmp_path, **shop.columns, trials=2, recipe=recipe)
    trials = json.loads((tmp_path / "tuning.json").read_text())["trials"]
    assert "model.temperature" in trials[1]["settings"]
    assert results["valid"]["ndcg@10"] == max(each["valid"]["ndcg@10"] for each in trials)
