import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose

from serrate import SerrateError
from serrate.serving.exporting import export_model
from serrate.serving.http.server import Limits, build_app
from serrate.serving.http.versions import open_versions
from serrate.serving.served import ServedModel
from tests.objectives.retrieval.conftest import shop as shop
from tests.serving.http.running import metric, serving, wait_for


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "cache"))
    export_model(run.folder, tmp_path / "versions" / "1")
    return tmp_path / "versions"


def start(folder, deltas=None):
    """A client, and a function that lets the server look, and gives its health."""
    versions = open_versions(folder, ServedModel.load, deltas)
    client = TestClient(build_app(versions, Limits(1 << 20, 100, 9)))

    def look():
        for _ in range(3):
            versions.catch_up()
        return client.get("/health").json()

    return client, look


def copies(folder):
    return list(folder.parent.glob("cache/models/copy-*"))


def test_the_highest_whole_version_is_served_and_the_others_are_reported(days, folder, rows):
    client, look = start(folder)
    export_model(days[1].folder, folder / "9")
    shutil.copytree(days[2].folder / "model", folder / "v11")
    weights = shutil.copytree(days[2].folder / "model", folder / "10") / "weights.safetensors"
    whole = weights.read_bytes()
    for damaged in (whole[:999], whole[:-64] + b"\x01" * 64, None):
        weights.write_bytes(damaged) if damaged else weights.unlink()
        health = look()
        assert health["version"] == 9 and set(health["versions_refused"]) == {"10", "v11"}
        assert f"{weights} is damaged" in health["versions_refused"]["10"]
    weights.write_bytes(whole)
    for number, day in [(10, days[2]), (9, days[1]), (1, days[0])]:
        health, answer = look(), client.post("/predict", json={"rows": rows}).json()
        assert answer["version"] == number and answer["model"] == health["model"]
        assert_allclose(answer["scores"], day.scores(rows), atol=1e-6)
        assert list(health["versions_refused"]) == ["v11"] and len(copies(folder)) == 1
        shutil.rmtree(folder / str(number))
    assert look()["status"] == "stale"
    assert client.post("/predict", json={"rows": rows}).json() == answer
    assert client.post("/predict", json={}).json()["model"] == answer["model"]


def test_a_version_that_is_replaced_is_loaded_again(days, folder):
    _, look = start(folder)
    shutil.copytree(days[1].folder / "model", folder / "1", dirs_exist_ok=True)
    assert look()["model"] == ServedModel.load(days[1].folder).fingerprint


def test_a_server_with_nothing_to_serve_says_why(folder):
    (folder / "1" / "encoder.json").unlink()
    with pytest.raises(SerrateError, match=r"no version in .* 1: .*encoder.json is damaged"):
        start(folder)
    (folder / "1").rename(folder / "one")
    with pytest.raises(SerrateError, match="name their folders 1, 2, 3"):
        start(folder)


def test_each_version_gets_the_deltas_that_start_from_it(days, folder, tmp_path):
    export_model(days[2].folder, tmp_path / "deltas" / "a", since=[days[1].folder])
    _, look = start(folder, tmp_path / "deltas")
    export_model(days[1].folder, folder / "2")
    assert look()["model"] == ServedModel.load(days[2].folder).fingerprint


@pytest.mark.slow
def test_a_recommender_follows_a_ranker_and_leaves_no_copy(folder, shop):
    client, look = start(folder)
    export_model(shop.run, folder / "2")
    assert look()["version"] == 2
    answer = client.post("/recommend", json={"user": "003"}).json()
    assert answer == shop.model.recommend("003") | {"version": 2}
    client.post("/recommend", json={"user": "who", "history": [100, 101, 102, "new"]})
    assert metric(client, 'serrate_unknown_share{feature="shopper"}') == 0.5
    assert metric(client, 'serrate_unknown_share{feature="sku"}') == 0.25
    assert "/similar" in client.get("/openapi.json").json()["paths"]
    assert "Use /recommend" in client.post("/predict", json={"rows": []}).json()["error"]
    shutil.rmtree(folder / "2")
    assert look()["version"] == 1 and len(copies(folder)) == 1


@pytest.mark.filterwarnings("ignore:.*true or false")
def test_the_share_of_unknown_values_is_that_of_the_version_in_use(days, folder):
    client, look = start(folder)
    row = {"user": "u40", "item": "i1", "history": ["i1", "?", "i2"], "tags": None, "price": True}
    shared = {"rows": [{"item": "i1"}, {"item": "?"}], "shared": row | {"user": None}}
    del shared["shared"]["item"]
    for version, user in [(1, 0.5), (2, 0)]:
        assert look()["version"] == version
        for body in ({"rows": [row, row]}, shared, {"rows": [row | {"price": "bad"}]}):
            client.post("/predict", json=body)
        for feature, share in {"user": user, "item": 0.25, "history": 1 / 3}.items():
            assert metric(client, f'serrate_unknown_share{{feature="{feature}"}}') == share
        export_model(days[1].folder, folder / str(version + 1))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_workers_share_a_copy_and_change_versions_under_load(train, run, folder, rows):
    other, done, seen = train("dlrm"), threading.Event(), set()
    expected = {1: run.scores(rows[:9]), 2: other.scores(rows[:9])}

    def ask():
        """On a new connection, so that any worker may answer."""
        url = client.base_url.join("/predict")
        answer = httpx.post(url, json={"rows": rows[:9]}, timeout=300, **plain).json()
        assert_allclose(answer["scores"], expected[answer["version"]], atol=1e-6)
        seen.add(answer["version"])

    def load():
        count = 0
        while not done.wait(0.02):
            ask()
            count += 1
        return count

    def workers():
        return Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()

    def all_map_one_copy():
        maps = [Path(f"/proc/{pid}/maps").read_text() for pid in workers()]
        files = [{line.split()[5] for line in m.splitlines() if "/weights." in line} for m in maps]
        return files == [{str(copy / "weights.safetensors") for copy in copies(folder)}] * 2

    plain = {"trust_env": False, "verify": False}
    with serving(folder, "--workers", 2) as (server, client), ThreadPoolExecutor() as threads:
        calls = [threads.submit(load) for _ in range(2)]
        try:
            (first,) = copies(folder)
            assert all_map_one_copy()
            export_model(other.folder, folder / "2")
            wait_for(lambda: 2 in seen and not first.exists() and all_map_one_copy())
        finally:
            done.set()
        count = sum(call.result() for call in calls)
        assert metric(client, 'serrate_requests_total{status="200"}') == count

        os.kill(int(victim := workers()[0]), signal.SIGKILL)
        wait_for(lambda: len({*workers()} - {victim}) == 2 and all_map_one_copy())
        with httpx.Client(base_url=client.base_url, timeout=300, **plain) as fresh:
            assert metric(fresh, "serrate_batch_rows_sum") == 9 * count
        server.terminate()
        assert server.wait(300) == 0 and not copies(folder)
