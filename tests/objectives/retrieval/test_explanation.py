import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.workflow import explain, recommend, train


def test_the_last_step_of_the_walk_led_to_the_next(shop, tmp_path):
    users = shop.walk([7], users=range(20))
    found = explain(shop.run, users.select(["shopper"]), tmp_path / "why.parquet")
    why = pq.read_table(tmp_path / "why.parquet")
    assert why["shopper"].to_pylist() == users["shopper"].to_pylist()
    assert np.mean(np.array(why["because_1"]) == np.array(users["sku"])) >= 0.8
    assert found["importance"]["(history)"] > 3 * found["importance"]["stock"]
    assert "What moves the scores" in (shop.run / "report.html").read_text()


def test_an_effect_is_what_the_listed_score_loses_without_that_item(shop, tmp_path):
    recipe = shop.small(model={"name": "two_tower", "blend": 1.0}, training={"epochs": 1})
    users = pa.table({"shopper": [f"00{n}" for n in range(120)], "town": ["a", "b"] * 60})
    run, top, why = tmp_path / "run", tmp_path / "top.parquet", tmp_path / "why.parquet"
    train(shop.events, run, **shop.columns, users=users, recipe=recipe)
    recommend(run, top, k=2, asked=pa.table({"shopper": ["003", "nobody"]}))
    assert "town" in explain(run, top, why)["importance"]
    listed, explained = pq.read_table(top), pq.read_table(why)
    np.testing.assert_allclose(explained["score"], listed["score"], rtol=1e-4)
    first, *_, blank = explained.to_pylist()
    assert blank["because_1"] is None

    past = shop.walk(range(8), users=[3])
    rest = past.filter(np.array(past["sku"]) != first["because_1"])
    recommend(run, top, k=1, history=rest, only=pa.table({"sku": [first["sku"]]}))
    (without,) = pq.read_table(top)["score"].to_pylist()
    assert first["effect_1"] == pytest.approx(first["score"] - without, abs=1e-3)
