"""Whole runs on partitioned folders and streams."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pytest
import tomli_w
from fastapi.testclient import TestClient

from serrate import Hook, Predictor
from serrate.serving.http.server import Limits, build_app
from serrate.workflow import evaluate, predict, train


class Stop(Hook):
    def on_step(self, task):
        if "STOP" in os.environ and task.step == 5:
            raise RuntimeError("stopped")


@pytest.fixture(scope="module")
def folder(clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("partitioned")
    options = {"partitioning": ["device"], "partitioning_flavor": "hive", "use_threads": False}
    ds.write_dataset(clicks[:3000], folder, format="parquet", **options)
    (folder / "_SUCCESS").touch()
    return folder


def test_a_column_from_folders_may_be_absent_and_is_counted(folder, clicks, quick, tmp_path, capfd):
    train(folder, tmp_path / "run", recipe=quick())
    evaluate(tmp_path / "run", folder)
    predict(tmp_path / "run", folder, tmp_path / "scores.csv", keep=["device"])
    assert "".join(capfd.readouterr()).count(str(folder / "_SUCCESS")) == 3

    predictor = Predictor.load(tmp_path / "run")
    bare = clicks[:4].drop_columns(["device"])
    rows = json.loads(json.dumps(bare.to_pylist(), default=str))
    expected = predictor.predict([row | {"device": None} for row in rows])
    assert not predictor.absent
    for given in (bare, rows):
        np.testing.assert_array_equal(predictor.predict(given), expected)
    predictor.predict(rows, shared={"device": "any"})
    assert predictor.absent == {"device": 8}
    with TestClient(build_app(predictor, Limits(1 << 20, 100, 10))) as client:
        assert client.post("/predict", json={"rows": rows}).json()["scores"] == expected.tolist()
        assert 'serrate_absent_fields_total{field="device"} 4.0' in client.get("/metrics").text


def test_a_run_that_recorded_no_rules_resumes_by_the_first(
    folder, clicks, quick, tmp_path, monkeypatch
):
    later = {"checkpoints": {"every_steps": 2}, "hooks": [{"name": f"{__file__}:Stop"}]}
    train(folder, tmp_path / "unbroken", recipe=quick(data={"rules": 1}, **later))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="stopped"):
        patch.setenv("STOP", "1")
        train(folder, tmp_path / "run", recipe=quick(data={"rules": 1}, **later))
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["seal"], record["asked"]["data"]["rules"], record["resolved"]["data"]["rules"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    train(folder, tmp_path / "run", recipe=quick(**later), resume=True)
    resumed, unbroken = (Predictor.load(tmp_path / run) for run in ("run", "unbroken"))
    assert "device" not in resumed.encoder.inputs
    np.testing.assert_array_equal(resumed.predict(clicks), unbroken.predict(clicks))


def test_streams_that_come_once_are_enough(clicks, quick, tmp_path):
    sets = {"data": clicks[:2000], "valid": clicks[2000:3000], "test": clicks[3000:]}
    whole = train(out=tmp_path / "whole", recipe=quick(), **sets)
    streams = {name: table.to_reader() for name, table in sets.items()}
    assert train(out=tmp_path / "run", recipe=quick(), **streams)["test"] == whole["test"]
    assert predict(tmp_path / "run", clicks.to_reader(), tmp_path / "scores.csv") == len(clicks)
    assert evaluate(tmp_path / "run", sets["test"].to_reader()) == whole["test"]


@pytest.mark.slow
def test_ranks_prepare_what_one_process_does(clicks, quick, tmp_path):
    (tmp_path / "log").mkdir()
    for day in range(40):
        pyarrow.csv.write_csv(pa.concat_tables([clicks[day:]] * 3), tmp_path / f"log/{day}.csv")
    recipe = quick(training={"epochs": 1, "batch_size": 65536})
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 "
    entries = []
    for launcher in ("", torchrun):
        line = f"{launcher}-m serrate train log --recipe recipe.toml --out run --device cpu".split()
        cache = tmp_path / f"cache-{len(entries)}"
        own = {"SERRATE_CACHE": str(cache), "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run([sys.executable, *line], cwd=tmp_path, env=os.environ | own, check=True)
        shutil.rmtree(tmp_path / "run")
        (entry,) = (path for path in cache.glob("data/*") if path.is_dir())
        entries.append({path.name: path.read_bytes() for path in entry.iterdir()})
    assert entries[0] == entries[1]
