"""The manual's nightly job lives through a week, beside a server that is never left in peace."""

import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from serrate import Predictor
from serrate.bench.train.daily import COLUMNS, GOOD_DAYS, generate_day
from tests.serving.http.running import serving, wait_for

PAGE = Path(__file__).parents[2] / "docs" / "daily.md"
ROWS, CORRUPT, KILLED = 10_000, 4, 6


@pytest.fixture
def night(tmp_path, monkeypatch):
    """Run the script for a day, and give its status. `whole` is a run on all the good days."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # OpenMP's threads do not survive a fork.
    for folder in ("days", "samples", "bin"):
        os.mkdir(folder)
    for day in range(1, 8):
        for folder, rows in (
            ("days", generate_day(day, ROWS)),
            ("samples", generate_day(day, ROWS, 1)[::4]),
        ):
            labels = rows["clicked"].to_numpy() ^ (day == CORRUPT)
            pq.write_table(
                rows.drop_columns("clicked").append_column("clicked", [labels]),
                f"{folder}/{day}.parquet",
            )
    (script,) = re.findall(r"```sh\n(#!.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    Path("bin/serrate").write_text('#!/bin/sh\necho "$@" > ask; read status < answer; exit $status')
    Path("bin/serrate").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    os.mkfifo("ask")
    os.mkfifo("answer")

    line = [sys.executable, Path(__file__).with_name("forking.py"), "train", "--out=whole"]
    line += [f"days/{day}.parquet" for day in GOOD_DAYS] + [
        f"--{k}={v}" for k, v in COLUMNS.items()
    ]
    with open("said", "w") as said, subprocess.Popen(line, stderr=said) as commands:
        yield lambda day: subprocess.call(["sh", "-c", script, "nightly.sh", str(day)], timeout=900)
        commands.kill()


def test_a_week_with_a_corrupt_day_and_a_kill_serves_only_good_models(night):
    pytest.importorskip("fastapi")
    answers, done, asked = [], threading.Event(), generate_day(8, ROWS)[:20]
    request = {"rows": asked.drop_columns(["at", "clicked"]).to_pylist()}

    def load(client):
        while not done.wait(0.02):
            answers.append(client.post("/predict", json=request).raise_for_status().json())

    assert night(1) == 0
    with serving("versions") as (_, client), ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(load, client) for _ in range(2)]

        def has_served(day):
            return any(each.done() for each in loads) or (answers and answers[-1]["version"] == day)

        try:
            wait_for(lambda: has_served(1))
            for day in range(2, 8):
                if day == KILLED:
                    Path("doomed").touch()
                    assert night(day) == -signal.SIGKILL % 256
                    Path("doomed").unlink()
                assert night(day) == (3 if day == CORRUPT else 0)
                wait_for(lambda day=day: day == CORRUPT or has_served(day))
        finally:
            done.set()
        for each in loads:
            each.result()  # No request failed.

    said = Path("said").read_text()
    assert f"resuming from runs/{KILLED}/checkpoints/0002" in said
    assert said.count("has moved") == said.count("'clicked' has moved since runs/3") == 1
    models = {day: Predictor.load(f"runs/{day}") for day in GOOD_DAYS}
    scores = {model.fingerprint: model.predict(request["rows"]) for model in models.values()}
    assert {answer["model"] for answer in answers} == set(scores)
    assert max(abs(answer["scores"] - scores[answer["model"]]).max() for answer in answers) < 1e-5

    rows = generate_day(8, ROWS)
    first, chain, whole = (
        roc_auc_score(rows["clicked"], model.predict(rows))
        for model in (models[1], models[7], Predictor.load("whole"))
    )
    assert chain > whole - 0.005 and chain > first + 0.02
