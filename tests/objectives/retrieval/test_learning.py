import json
import math
import shutil
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate import Predictor, Recommender, SerrateError
from serrate.serving.exporting import export_model
from serrate.workflow import evaluate, recommend, train


def settings(run):
    return tomllib.loads((run / "recipe.toml").read_text())


def clubs(users=150, each=6):
    """With no times: a user takes items of one club of ten."""
    random = np.random.default_rng(0)
    rows = [(u, u % 5 * 10 + i) for u in range(users) for i in random.permutation(10)[:each]]
    return pa.table(dict(zip(("user", "item"), zip(*rows, strict=True), strict=True)))


def test_times_choose_a_sequence_model_which_finds_the_next_item(shop):
    model = settings(shop.run)["model"]
    assert (model["name"], model["timed"], model["repeats"]) == ("hstu", True, False)
    assert shop.results["valid"]["rows"] == shop.results["test"]["rows"] == 120
    assert shop.results["test"]["ndcg@10"] > 0.9 > 0.4 > shop.results["test"]["ndcg@10/popularity"]
    assert shop.model.recommend("003")["items"][0] == 100 + (21 + 8) % 40


def test_evaluate_gives_the_metrics_of_the_lists_that_recommend_writes(shop, tmp_path, capfd):
    later = pa.concat_tables([shop.walk([10], range(60)), shop.walk([8], range(500, 520))])
    recommend(shop.run, tmp_path / "top.parquet", asked=later)
    ranks = {
        (row["shopper"], row["sku"]): row["rank"]
        for row in pq.read_table(tmp_path / "top.parquet").to_pylist()
    }
    found = [ranks.get((row["shopper"], row["sku"]), math.inf) for row in later.to_pylist()]
    gains, results = 1 / np.log2(1 + np.array(found)), evaluate(shop.run, later)
    assert results["ndcg@10"] == pytest.approx(gains.mean())
    assert results["ndcg@10/new_users"] == pytest.approx(gains[60:].mean())
    assert (results["known_users"], results["new_users"]) == (60, 20)
    assert results["coverage@10"] == len({sku for _, sku in ranks}) / 40
    evaluate(shop.run, shop.walk([7]))
    assert "120 of these events are in the histories already" in capfd.readouterr().err


def test_the_report_shows_baselines_and_example_lists(shop):
    page = (shop.run / "report.html").read_text()
    for part in ("Beside the baselines: test", "popularity", "120 known users", "<td>000</td>"):
        assert part in page


def test_a_run_says_when_a_baseline_wins_and_otherwise_blends_it_in(shop, tmp_path, capfd):
    def run(name, **model):
        idle = {key: {"lr": 1e-9} for key in ("tables", "dense")}
        recipe = shop.small(model=model, training={"epochs": 1}, optimizer=idle)
        events, later = shop.events, shop.walk([8])
        return train(events, tmp_path / name, **shop.columns, valid=later, recipe=recipe)["valid"]

    alone = run("alone", blend=0)
    assert "the neighbours baseline beats the model" in capfd.readouterr().err
    assert alone["ndcg@10"] < 0.5 < 0.99 < alone["ndcg@10/neighbours"]
    assert run("blended")["ndcg@10"] > 0.8
    model = Recommender.load(tmp_path / "blended")
    everything = model.recommend("003", k=40)  # The validation event is stored, and so is seen.
    assert len(everything["items"]) == 31
    assert everything["items"][:3] == model.recommend("003", k=3)["items"]


def test_no_times_choose_two_towers_which_find_the_users_club(shop, tmp_path):
    recipe = shop.small(model={"blend": 0}, training={"epochs": 10})
    train(clubs(), tmp_path, user="user", item="item", recipe=recipe)
    model = Recommender.load(tmp_path)
    assert settings(tmp_path)["model"]["name"] == "two_tower"
    assert {item // 10 for item in model.recommend(7, k=4)["items"]} == {2}
    assert {item // 10 for item in model.similar(31, k=5)["items"]} == {3}
    with pytest.raises(SerrateError, match="trained without --time"):
        model.recommend(7, time=3)


def test_what_is_held_out_is_learnt_in_the_end(shop, tmp_path):
    last = shop.walk([3])
    last = last.set_column(1, "sku", pa.array([999] * len(last)))
    recipe = shop.small(model={"name": "sasrec", "blend": 0}, training={"epochs": 8, "patience": 0})
    events = pa.concat_tables([shop.walk(range(3)), last])
    assert train(events, tmp_path, **shop.columns, recipe=recipe)["valid"]["hit_rate@10"] < 0.2
    assert 999 in Recommender.load(tmp_path).recommend(history=[100, 101, 102], k=3)["items"]


def test_a_log_of_baskets_holds_out_whole_ones(shop, tmp_path):
    rows = [(user, 5 * day + n, day) for user in range(20) for day in range(3) for n in range(5)]
    rows += [(20, n, 0) for n in range(5)]  # A single visit leaves nothing to predict it from.
    events = pa.table(dict(zip("uit", zip(*rows, strict=True), strict=True)))
    recipe = shop.small(training={"epochs": 1})
    valid = train(events, tmp_path, user="u", item="i", time="t", recipe=recipe)["valid"]
    assert (valid["rows"], valid["known_users"]) == (100, 20)


def test_weights_say_which_events_count_and_how_much(shop, tmp_path, capfd):
    rows = [(None, 1, 0, 1.0)] * 3
    for user in range(120):
        item, weight = (2, 10.0) if user % 3 == 0 else (3, 1.0)
        rows += [(user, 1, 0, 1.0), (user, item, 1, weight), (user, 4, 2, -1.0)]
    events = pa.table(dict(zip(("u", "i", "t", "w"), zip(*rows, strict=True), strict=True)))
    recipe = shop.small(data={"weight": "w"})
    train(events, tmp_path, user="u", item="i", time="t", recipe=recipe)
    said = capfd.readouterr().out
    assert "120 events do not count" in said and "3 events lack a user" in said
    assert Recommender.load(tmp_path).recommend(history=[1])["items"] == [2, 3]


def test_kinds_of_event_have_weights_which_hold_for_fresh_events_too(shop, tmp_path):
    rows = []
    for user in range(120):
        item, kind = (2, "buy") if user % 3 == 0 else (3, "view")
        rows += [(user, 1, 0, "view"), (user, item, 1, kind), (user, 4, 2, "return")]
    events = pa.table(dict(zip(("u", "rank", "t", "kind"), zip(*rows, strict=True), strict=True)))
    columns, run = {"user": "u", "item": "rank", "time": "t"}, tmp_path / "run"
    with pytest.raises(SerrateError, match="row 2, field 'kind': --weights lacks 'return'"):
        train(
            events, run, **columns, recipe={"data": {"weight": "kind", "weights": "buy=9,view=1"}}
        )
    weights = {"buy": 10, "view": 1, "return": 0}
    train(events, run, **columns, recipe=shop.small(data={"weight": "kind", "weights": weights}))
    fresh = pa.table({"u": ["7", "7"], "rank": [1, 2], "t": [0, 1], "kind": ["view", "return"]})
    recommend(run, tmp_path / "top.csv", history=fresh, asked=pa.table({"u": ["7", "007"]}))
    lines = [line.rpartition(",")[0] for line in (tmp_path / "top.csv").read_text().split()]
    assert lines[:4] == ["u,rank_id,rank", "7,2,1", "7,3,2", "007,1,1"]


def test_repeat_purchases_are_recognised_and_measured_with_seen_items(shop, tmp_path, capfd):
    recipe = shop.small(training={"epochs": 1})
    results = train(shop.walk(range(6), stride=20), tmp_path, **shop.columns, recipe=recipe)
    assert settings(tmp_path)["model"]["repeats"] and results["valid"]["hit_rate@10"] > 0.9
    assert "--include-seen" in capfd.readouterr().err


def test_a_users_table_informs_the_list(shop, tmp_path):
    users = pa.table({"u": range(200), "land": ["north", "south"] * 100, "age": np.arange(200.0)})
    rows = [(u, item, t) for u in range(160) for t, item in enumerate([1, 2 + u % 2])]
    events = pa.table(dict(zip("uit", zip(*rows, strict=True), strict=True)))
    train(events, tmp_path / "run", user="u", item="i", time="t", users=users, recipe=shop.small())
    export_model(tmp_path / "run", tmp_path / "less", without_users=pa.table({"u": [3]}))
    model = Recommender.load(tmp_path / "less")
    assert [model.recommend(u, k=1, history=[1])["items"] for u in (190, 191)] == [[2], [3]]
    assert "3" not in model.encoder.context.tables["users"].timeline.ids.texts.to_pylist()


def test_a_resumed_run_ends_as_the_whole_one(shop, tmp_path):
    run = shutil.copytree(shop.run, tmp_path / "run")
    (run / "metrics.json").unlink()
    shutil.rmtree(max((run / "checkpoints").glob("0*")))
    given = {"items": shop.items, "test": shop.walk([8]), "recipe": shop.small(), "resume": True}
    assert train(shop.events, run, **shop.columns, **given) == shop.results
    assert Recommender.load(run).fingerprint == shop.model.fingerprint


def test_a_run_goes_on_from_an_earlier_one_and_reaches_a_server_as_a_delta(shop, tmp_path):
    today = shop.walk([8], range(100)).set_column(1, "sku", pa.array([777] * 100))
    recipe = {"data": {"holdout": 0}}
    train(today, tmp_path / "next", start_from=shop.run, recipe=recipe)
    export_model(tmp_path / "next", tmp_path / "delta", since=[shop.run])
    model = Recommender.load(shop.run)
    model.apply(tmp_path / "delta")
    listed = model.recommend("00110", k=41)["items"]
    assert 777 in listed[:2] and len(listed) == 41 - 8
    assert model.recommend("00110", where={"name": "Item 100"})["items"] == [100]


def test_an_export_may_be_quantized(shop, tmp_path):
    export_model(shop.run, tmp_path / "small", bits=8)
    assert evaluate(tmp_path / "small", shop.walk([8]))["ndcg@10"] > 0.9
    with pytest.raises(SerrateError, match="only a ranker"):
        Predictor.load(shop.run)


@pytest.mark.slow
def test_two_workers_with_dynamic_ids_learn_the_same_signal(shop, tmp_path):
    sections = {"features": {"sku": {"dynamic": 64}}, "tables": {"sku": {"sharding": "row_wise"}}}
    recipe = shop.small(model={"blend": 0, "negatives": 16}, training={"epochs": 12}, **sections)
    later = shop.walk([8], range(119))
    train(shop.events, tmp_path, **shop.columns, test=later, recipe=recipe, workers=2)
    results = json.loads((tmp_path / "metrics.json").read_text())["results"]
    assert results["valid"]["known_users"] == 120 and results["test"]["ndcg@10"] > 0.8


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"model": {"name": "hstu"}}, "hstu reads events in order. Give --time"),
        ({"model": {"name": "deepfm"}}, "Choose from hstu, sasrec, two_tower"),
        ({"model": {"negatives": -1}}, "model.negatives is -1"),
        ({"model": {"negativs": 1}}, "Did you mean 'negatives'"),
        ({"data": {"positive": ">=4"}}, "`positive` is for a ranker"),
        ({"data": {"weight": "w"}}, "has no column 'w'"),
        ({"features": {"item": {"min_count": 2}}}, "every 'item' needs a row"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, message, tmp_path):
    with pytest.raises(SerrateError, match=message):
        train(clubs(), tmp_path / "run", user="user", item="item", recipe=recipe)


def test_a_log_of_single_events_is_refused(tmp_path):
    with pytest.raises(SerrateError, match="no user has two events"):
        train(clubs(each=1), tmp_path / "run", user="user", item="item")
