import shutil

import pytest
from fastapi.testclient import TestClient

from serrate import Predictor
from serrate.serving.exporting import export_model
from serrate.serving.http.server import Limits, build_app
from serrate.serving.http.watching import DeltaWatcher


@pytest.fixture
def drop(days, tmp_path):
    def drop(name, old, new):
        export_model(days[new].folder, tmp_path / name, since=[days[old].folder])

    return drop


@pytest.fixture
def replica(days, tmp_path):
    def start():
        model = Predictor.load(days[0].folder)
        watcher = DeltaWatcher(model, tmp_path)
        client = TestClient(build_app(model, Limits(1, 1, 1), watcher))
        return lambda: watcher.catch_up() or client.get("/health").json()

    return start


def test_two_deltas_from_one_base_are_reported_by_every_server(days, drop, replica, tmp_path):
    drop("b", 0, 1)
    early = replica()
    assert early()["status"] == "ok"
    drop("a", 0, 2)
    for health in (early(), (late := replica())()):
        assert health["status"] == "conflict" and set(health["deltas_refused"]) == {"a", "b"}
    assert late()["deltas_applied"] == 0

    shutil.rmtree(tmp_path / "b")
    assert late()["model"] == Predictor.load(days[2].folder).fingerprint
    assert (late()["status"], late()["deltas_refused"]) == ("ok", {})
    assert early()["status"] == "conflict"


@pytest.mark.parametrize("steps", [[(0, 1), (1, 2), (0, 2)], [(0, 1), (1, 0), (0, 2)]])
def test_ways_that_end_at_one_model_are_no_conflict(days, drop, replica, steps):
    early = replica()
    for name, step in zip("cba", steps, strict=True):
        drop(name, *step)
        early()
    for health in (early(), replica()()):
        assert health["status"] == "ok"
        assert health["model"] == Predictor.load(days[2].folder).fingerprint
