import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate import Predictor, Recommender, SerrateError
from serrate.cli import build_app
from serrate.workflow import recommend, train

THEN = "2023-11-15 02:30:00"
PHONE = {"device": "phone"}


@pytest.fixture(scope="module")
def ranker(shop, tmp_path_factory):
    """People like dear items on a phone, and cheap ones elsewhere."""
    skus, phone = shop.events["sku"].to_numpy(), np.arange(len(shop.events)) % 7 < 4
    events = shop.events.append_column("device", [np.where(phone, "phone", "desk")])
    events = events.append_column("liked", [((skus >= 120) == phone).astype(int)])
    items = shop.items.select(["sku", "brand"]).append_column("price", [np.arange(40) + 0.5])
    run, recipe = tmp_path_factory.mktemp("ranker") / "run", {"training": {"epochs": 2}}
    train(events, run, label="liked", items=items, recipe=recipe, **shop.columns)
    return run


def by_hand(predictor, user, items, k, **fields):
    scores = predictor.predict([{"shopper": user, "sku": item, **fields} for item in items])
    best = np.argsort(-scores, kind="stable")[:k]
    return {"items": [items[at] for at in best], "scores": pytest.approx(scores[best], abs=1e-5)}


def lists(answer):
    return {name: answer[name] for name in ("items", "scores")}


@pytest.mark.parametrize("time", [None, THEN])
def test_files_python_and_http_give_the_candidates_in_the_rankers_order(
    shop, ranker, tmp_path, time
):
    server = pytest.importorskip("serrate.serving.http.server")
    testclient = pytest.importorskip("fastapi.testclient")
    model, predictor = Recommender.load(shop.run, ranker=ranker), Predictor.load(ranker)
    users, top = ["003", "0050", "new"], tmp_path / "top.parquet"
    (asked := tmp_path / "for.csv").write_text(
        "shopper,at,device\n" + "".join(f"{user},{time or ''},phone\n" for user in users)
    )
    words = "recommend", shop.run, "--ranker", ranker, "--for", asked, "--out", top, "-k", 4
    build_app()([*map(str, words), "--candidates", "12"], standalone_mode=False)
    written = pq.read_table(top)
    with testclient.TestClient(server.build_app(model, server.Limits(10**6, 50, 9))) as client:
        for at, user in enumerate(users):
            request = {"user": user, "k": 4, "time": time, "candidates": 12, "context": PHONE}
            candidates = shop.model.recommend(user, 12, time=time)["items"]
            expected = by_hand(predictor, user, candidates, 4, at=time, **PHONE)
            assert lists(answer := model.recommend(**request)) == expected
            assert answer["ranker"] == predictor.fingerprint
            assert client.post("/recommend", content=json.dumps(request)).json() == answer
            own = written.slice(4 * at, 4).to_pydict()
            assert {"items": own["sku"], "scores": own["score"]} == expected


def test_the_ranker_reads_a_requests_history_and_fresh_rows(shop, ranker):
    times = [f"2024-01-01 0{hour}:00" for hour in range(3)]
    events = pa.table({"shopper": ["003"] * 3, "sku": [104, 105, 106], "at": times})
    prices = pa.table({"sku": [107, 108], "brand": ["b26", "b27"], "price": [39.0, 1.0]})
    stock = pa.table({"sku": [109], "stock": [False]})
    asked = {"user": "003", "k": 40, "time": "2024-01-02", "context": PHONE}
    predictor = Predictor.load(ranker, history=events, items=prices)
    unseen = [item for item in range(100, 140) if item not in (104, 105, 106)]
    expected = by_hand(predictor, "003", unseen, 40, at=asked["time"], **PHONE)

    model = Recommender.load(shop.run, ranker=ranker, items=prices)
    assert (
        lists(model.recommend(**asked, history=zip([104, 105, 106], times, strict=True)))
        == expected
    )
    model.use(history=events)
    assert lists(model.recommend(**asked)) == expected
    model.use(items=stock)
    assert 109 not in model.recommend(**asked, where={"stock": True})["items"]
    with pytest.raises(SerrateError, match=r"for the ranker: .*no column 'brand'"):
        model.use(items=prices.drop_columns("brand"))


def test_caps_apply_to_the_rankers_order_and_still_give_k_items(shop, ranker):
    model = Recommender.load(shop.run, ranker=ranker)
    whole = model.recommend("003", 40, context=PHONE)["items"]
    firsts = sorted({item // 4: item for item in reversed(whole)}.values(), key=whole.index)
    capped = {"max_per": {"brand": 1}, "context": PHONE}
    assert model.recommend("003", 5, **capped)["items"] == firsts[:5]
    few = model.recommend("003", 8, candidates=8, **capped)["items"]
    assert len({item // 4 for item in few}) == 8 and few == sorted(few, key=whole.index)
    assert model.recommend("003", only=[], **capped)["items"] == []


def test_what_a_second_stage_lacks_is_refused(shop, ranker, tmp_path):
    with pytest.raises(SerrateError, match="the ranker also reads 'device'"):
        recommend(shop.run, tmp_path / "top.csv", ranker=ranker)
    with pytest.raises(SerrateError, match="only a ranker scores"):
        Recommender.load(shop.run, ranker=shop.run)
    with pytest.raises(SerrateError, match="Give --ranker"):
        shop.model.recommend("003", candidates=50)
    assert not list(tmp_path.iterdir())
