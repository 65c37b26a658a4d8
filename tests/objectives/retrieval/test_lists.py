import csv
import itertools
import json
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from serrate import Recommender, SerrateError
from serrate.cli import build_app
from serrate.export.formats import FORMATS
from serrate.serving.exporting import export_model
from serrate.workflow import evaluate, recommend, train

SEEN = [100 + (21 + step) % 40 for step in range(8)]  # by user "003"


@pytest.fixture(scope="module")
def client(shop):
    server = pytest.importorskip("serrate.serving.http.server")
    testclient = pytest.importorskip("fastapi.testclient")
    with testclient.TestClient(server.build_app(shop.model, server.Limits(10**6, 50, 9))) as client:
        yield client


def command(*words):
    build_app()(list(map(str, words)), standalone_mode=False)


def test_files_python_and_http_give_the_same_lists_from_a_moved_export(shop, client, tmp_path):
    export_model(shop.run, tmp_path / "export")
    moved, top = (tmp_path / "export").rename(tmp_path / "moved"), tmp_path / "top.csv"
    (tmp_path / "out.csv").write_text("sku\n130\n5\n")
    flags = "--exclude", tmp_path / "out.csv", "--where", "stock=true", "--max-per", "brand=2"
    filters = {"k": 5, "exclude": [130, 5], "where": {"stock": True}, "max_per": {"brand": 2}}
    for name, key, header in (
        ("recommend", "user", ["shopper", "sku", "rank", "score"]),
        ("similar", "item", ["sku", "similar", "rank", "score"]),
    ):
        command(name, moved, "--out", top, "-k", 5, *flags)
        first, *rows = csv.reader(top.read_text().splitlines())
        assert first == header and len(rows) == 5 * (120 if name == "recommend" else 40)
        for asked, own in itertools.groupby(rows[:50], lambda row: row[0]):
            _, items, ranks, scores = zip(*own, strict=True)
            answer = getattr(shop.model, name)(asked, **filters)
            assert client.post(f"/{name}", json={key: asked, **filters}).json() == answer
            assert list(map(int, items)) == answer["items"] and ranks == tuple("12345")
            assert list(map(float, scores)) == pytest.approx(answer["scores"], abs=1e-4)


def test_filters_give_what_going_down_the_whole_list_gives(shop):
    whole = shop.model.recommend("003", k=1000, include_seen=True)["items"]
    unseen = [item for item in whole if item not in SEEN]
    assert sorted(whole) == list(range(100, 140))

    def listed(k=6, **filters):
        return shop.model.recommend("003", k, **filters)["items"]

    assert listed() == unseen[:6]
    assert listed(only=[*unseen[-7:], SEEN[0], "none"]) == unseen[-7:-1]
    assert listed(only=[]) == []
    assert listed(exclude=unseen[:20]) == unseen[20:26]
    assert listed(where={"stock": False}) == [item for item in unseen if item % 3 == 0][:6]
    brands = {"brand": ["b25", "b26"], "stock": True}
    assert listed(where=brands) == [item for item in unseen if item < 108 and item % 3][:6]
    assert listed(where={"name": "Item 101"}) == [101]
    firsts = list({item // 4: item for item in reversed(unseen)}.values())
    assert listed(30, max_per={"brand": 1}) == sorted(firsts, key=unseen.index)


def test_a_text_files_numbers_and_truths_match_however_they_are_written(shop, tmp_path):
    rows = "SKU,Price,Shelf,Open\n101,9.50,007,True\n102,9.5e0,7,FALSE\n103,,7,true\n"
    (tmp_path / "stock.csv").write_text(rows)
    model = Recommender.load(shop.run, items=tmp_path / "stock.csv")
    for where, items in (
        ({"price": 9.5}, [101, 102]),
        ({"shelf": 7}, [102, 103]),
        ({"open": True}, [101, 103]),
    ):
        assert sorted(model.recommend(where=where)["items"]) == items
    with pytest.raises(SerrateError, match="holds numbers, not '<10'"):
        model.recommend(where={"price": "<10"})


def test_a_cap_searches_on_when_the_best_items_all_share_a_value(shop):
    whole = shop.model.recommend("003", k=40)["items"]
    kinds = pa.table({"sku": whole[:25], "kind": [["a", "b"]] * 25})
    model = Recommender.load(shop.run, items=kinds)
    assert model.recommend("003", 3, max_per={"kind": 1})["items"] == [whole[0], *whole[25:27]]


def test_a_history_stands_for_a_user_and_its_unknown_items_are_counted(shop):
    events = [(e["sku"], e["at"]) for e in shop.events.to_pylist() if e["shopper"] == "003"]
    assert shop.model.recommend(history=events) == shop.model.recommend("003")
    answer = shop.model.recommend("003", history=[104, "none", 105, {"sku": 106}])
    assert answer["items"][0] == 107 and answer["unknown_items"] == 1


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars"])
def test_a_frame_stands_for_its_rows(shop, library):
    frame = getattr(pytest.importorskip(library), "table" if library == "pyarrow" else "DataFrame")
    ask, times = shop.model.recommend, ["2024-01-01", "2024-01-02"]
    history = frame({"sku": [104, 105], "at": times})
    assert ask(history=history) == ask(history=[(104, times[0]), (105, times[1])])
    for name in "history", "only", "exclude":
        assert ask(k=40, **{name: frame({"sku": [104, 105]})}) == ask(k=40, **{name: [104, 105]})
    assert sorted(ask(where={"brand": frame({"b": ["b26"]})["b"]})["items"]) == [104, 105, 106, 107]
    with pytest.raises(SerrateError, match="not a single value"):
        ask(exclude=history)


def test_a_user_whose_fresh_events_are_all_unknown_gets_a_list(shop, tmp_path):
    fresh = pa.table({"shopper": ["bob", "ann"], "sku": [5, 110], "at": ["2024-01-01"] * 2})
    recommend(shop.run, tmp_path / "top.parquet", history=fresh, k=1)
    top = pq.read_table(tmp_path / "top.parquet").to_pydict()
    (popular,), (own,) = (
        shop.model.recommend(k=1, history=each)["items"] for each in ([], [(110, "2024-01-01")])
    )
    assert dict(zip(top["shopper"], top["sku"], strict=True)) == {"bob": popular, "ann": own}


def test_users_to_remove_whom_the_model_lacks_are_counted(shop, tmp_path, caplog):
    users = pa.table({"shopper": ["003", "3", "3"]})
    export_model(shop.run, tmp_path / "less", without_users=users)
    assert "does not hold 1 of the users to remove, such as '3'" in caplog.text


@pytest.mark.parametrize("then", ["2001-01-01 00:00", "2023-11-15 01:13:20"])
def test_the_time_of_a_request_removes_no_event(shop, client, tmp_path, then):
    events = [(e["sku"], e["at"]) for e in shop.events.to_pylist() if e["shopper"] == "003"]
    answer = shop.model.recommend("003", 40, time=then)
    assert sorted(answer["items"] + SEEN) == list(range(100, 140))
    assert shop.model.recommend(history=events, k=40, time=then) == answer
    assert client.post("/recommend", json={"user": "003", "k": 40, "time": then}).json() == answer
    asked = pa.table({"shopper": ["003"], "at": [then], "sku": answer["items"][:1]})
    recommend(shop.run, tmp_path / "top.parquet", asked=asked, k=40)
    assert pq.read_table(tmp_path / "top.parquet")["sku"].to_pylist() == answer["items"]
    assert evaluate(shop.run, asked)["mrr@10"] == 1
    assert evaluate(shop.run, asked.set_column(2, "sku", [SEEN[-1:]]))["recall@20"] == 0


def test_a_user_with_no_history_gets_the_popular_items(shop, tmp_path):
    export_model(shop.run, tmp_path / "less", without_users=shop.walk([0], range(100)))
    counts = Counter(shop.walk(range(8), range(100, 120))["sku"].to_pylist())
    model = Recommender.load(tmp_path / "less")
    listed = model.recommend("0042", exclude=[101])["items"]
    assert [counts[item] for item in listed] == sorted((counts - Counter({101: 99})).values())[
        ::-1
    ][:10]
    assert model.recommend()["items"] == model.recommend(history=["none"])["items"]
    assert model.fingerprint != shop.model.fingerprint
    assert b"0042" not in (tmp_path / "less" / "encoder.safetensors").read_bytes()
    with pytest.raises(SerrateError, match="holds none of the users"):
        export_model(shop.run, tmp_path / "same", without_users=pa.table({"shopper": ["x"]}))


def test_fresh_events_stock_and_items_need_no_training(shop, tmp_path):
    model = Recommender.load(shop.run)
    times = [f"2024-01-01 0{hour}:00" for hour in (0, 1, 1, 2)]
    fresh = pa.table({"shopper": ["new"] * 4, "sku": [109, 110, 5, 111], "at": times})
    model.use(history=fresh, items=pa.table({"sku": [112, 900], "brand": ["b28", "b28"]}))
    assert model.recommend("new", k=1)["items"] == [112]
    assert 900 in model.similar(113, k=6)["items"]
    texts = Recommender.load(shop.run, items=pa.table({"sku": ["900"], "brand": ["b28"]}))
    assert 900 in texts.similar(113, k=6)["items"]
    assert model.recommend("003")["items"] == model.recommend()["items"]
    model.use(items=pa.table({"sku": [112], "stock": [False]}))
    assert 112 not in model.recommend("new", where={"stock": True})["items"]
    assert 112 in model.recommend("new", where={"brand": "b28"})["items"]
    assert recommend(shop.run, tmp_path / "top.parquet", history=fresh, k=1) == 1
    (row,) = pq.read_table(tmp_path / "top.parquet").to_pylist()
    assert (row["shopper"], row["sku"], row["rank"]) == ("new", 112, 1)


def test_a_running_server_takes_up_changed_files_and_outlives_a_bad_one(
    shop, tmp_path, monkeypatch
):
    server = pytest.importorskip("serrate.serving.http.server")
    testclient = pytest.importorskip("fastapi.testclient")
    monkeypatch.setattr("serrate.serving.http.watching.LOOK_SECONDS", 0)
    (events := tmp_path / "events").mkdir()
    pq.write_table(shop.events, events / "1.parquet")
    (stock := tmp_path / "stock.csv").write_text("sku,stock\n112,true\n")
    app = server.build_app(
        Recommender.load(shop.run, history=events, items=stock), server.Limits(10**6, 50, 9)
    )

    def first():
        request = {"user": "new", "where": {"stock": True}}
        return client.post("/recommend", json=request).json()["items"][0]

    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with testclient.TestClient(app) as client:
        assert first() != 112
        times = [f"2024-01-01 0{hour}:00" for hour in range(3)]
        fresh = pa.table({"shopper": ["new"] * 3, "sku": [109, 110, 111], "at": times})
        pq.write_table(fresh, events / "2.parquet")
        wait_for(lambda: first() == 112)
        stock.write_text("id,stock\n112,false\n")
        wait_for(lambda: "files_refused" in client.get("/health").json())
        assert first() == 112
        stock.write_text("sku,stock\n112,false\n")
        wait_for(lambda: first() != 112 and "files_refused" not in client.get("/health").json())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "pt2"])
@pytest.mark.parametrize("name", ["hstu", "two_tower"])
def test_a_graph_scores_a_history_as_the_model_does(shop, tmp_path, name, format):
    pytest.importorskip("onnxscript")
    users = pa.table({"shopper": ["003", "004"], "town": ["Ayr", "Bath"]})
    recipe = shop.small(model={"name": name, "blend": 0}, training={"epochs": 1})
    run, out = tmp_path / "run", tmp_path / "export"
    train(shop.events, run, **shop.columns, users=users if name == "hstu" else None, recipe=recipe)
    export_model(run, out, format)
    ids, times = json.loads((out / "ids.json").read_text()), 1_700_000_000 + 3600.0 * np.arange(9)
    inputs = [[ids["items"].index(str(item)) for item in SEEN], times[:8], [8], times[8:]]
    inputs += [[ids["users"].index("003")]] if "users" in ids else []
    graph = FORMATS[format].files().load(out / FORMATS[format].file)
    ((scores,),) = graph([torch.tensor(each) for each in inputs])
    model = Recommender.load(out, trust_code=True)
    answer = model.recommend("003", 40, time=times[8], include_seen=True)
    places = [ids["items"].index(str(item)) for item in answer["items"]]
    assert scores[places].tolist() == pytest.approx(answer["scores"], abs=1e-3)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("recommend", {"k": -1}, 422, "k is -1"),
        ("recommend", {"k": 1.5}, 422, "k is 1.5"),
        ("recommend", {"k": 10**12}, 413, "limit is 10,000"),
        ("recommend", {"history": [100] * 51}, 413, "limit of 50"),
        ("recommend", {"history": "100"}, 422, "JSON array"),
        ("recommend", {"history": [{"id": 100}]}, 422, "is no event"),
        ("recommend", {"history": [[100, "2024-02-01"], [101, "2024-01-01"]]}, 422, "oldest first"),
        ("recommend", {"time": "soon"}, 422, "time cannot be read"),
        ("recommend", {"user": [1]}, 422, "not a single value"),
        ("recommend", {"users": 1}, 422, "no field 'users'"),
        ("recommend", {"where": {"colour": "red"}}, 422, "no column 'colour'"),
        ("recommend", {"max_per": {"brand": 0}}, 422, "cap on 'brand' is 0"),
        ("recommend", [], 422, "must be an object"),
        ("similar", {"item": 5}, 422, "no item '5'"),
        ("similar", {}, 422, "name the item"),
    ],
)
def test_a_bad_request_is_refused(client, route, body, status, message):
    reply = client.post(f"/{route}", json=body)
    assert reply.status_code == status and message in reply.json()["error"]


def test_a_refused_command_writes_nothing(shop, tmp_path):
    (tmp_path / "for.csv").write_text("sku\n100\n5\n")
    with pytest.raises(SerrateError, match="no item '5'"):
        command("similar", shop.run, "--for", tmp_path / "for.csv", "--out", tmp_path / "near.csv")
    with pytest.raises(SerrateError, match="Choose another --out"):
        command("similar", shop.run, "--for", tmp_path / "for.csv", "--out", tmp_path / "for.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["for.csv"]
