import json
import subprocess
import sys
import time

import numpy as np
import pytest
import tomli_w
import torch

from serrate import Predictor, SerrateError
from serrate.cli import build_app
from serrate.workflow import evaluate, train

WAIT_TO_BE_KILLED = """
import time
from pathlib import Path
from serrate import Hook

class Wait(Hook):
    def on_step(self, task):
        marker = Path(__file__).with_suffix(".waiting")
        if task.step == 17 and not marker.exists():
            marker.touch()
            time.sleep(600)
"""


def serrate(*arguments):
    """A command in this process, which spares a fresh import of torch."""
    build_app()(list(map(str, arguments)), standalone_mode=False)


def scores(run, rows):
    return Predictor.load(run).predict(rows)


def test_flags_reach_the_run_and_the_roles_are_printed(files, tmp_path, capsys):
    flags = "--label clicked --categorical price --ignore tags,device --model dlrm --epochs 1"
    serrate("train", files / "train.csv", "--out", tmp_path, *flags.split(), "--batch-size", 900)
    predictor, printed = Predictor.load(tmp_path), capsys.readouterr().out
    assert predictor.encoder.inputs == dict.fromkeys(["user_id", "item_id", "price"], "categorical")
    assert predictor.spec.model == "dlrm"
    assert json.loads((tmp_path / "metrics.json").read_text())["results"]["steps"] in (3, 4)
    assert "categorical" in printed and "auc" in printed


def test_evaluate_prints_json_alone(run, files, capsys):
    serrate("evaluate", run, files / "test.csv", "--json")
    assert json.loads(capsys.readouterr().out) == evaluate(run, files / "test.csv")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_device_that_is_not_there_is_refused(files, quick, tmp_path):
    with pytest.raises(SerrateError, match="GPU"):
        train(files / "train.csv", tmp_path / "run", recipe=quick(), device="cuda")
    assert not list(tmp_path.iterdir())


def test_the_demo_refuses_a_folder_that_is_in_use(files):
    with pytest.raises(SerrateError, match="in use"):
        serrate("demo", "--out", files)


def test_an_empty_file_gives_one_line_and_leaves_nothing(command, tmp_path):
    (tmp_path / "empty.csv").touch()
    done = command("train", "empty.csv", "--label", "y", "--out", "run", cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "empty.csv is empty" in line
    assert [path.name for path in tmp_path.iterdir()] == ["empty.csv"]


def test_a_killed_command_resumes_to_the_same_scores(run, files, clicks, quick, tmp_path):
    (tmp_path / "hook.py").write_text(WAIT_TO_BE_KILLED)
    recipe = quick(hooks=[{"name": "hook.py:Wait"}], checkpoints={"every_steps": 5})
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    line = [
        "train",
        files / "train.csv",
        "--recipe",
        tmp_path / "recipe.toml",
        "--out",
        tmp_path / "run",
    ]
    with subprocess.Popen([sys.executable, "-m", "serrate", *line]) as process:
        while not (tmp_path / "hook.waiting").exists() and process.poll() is None:
            time.sleep(0.1)
        process.kill()
    assert process.returncode == -9
    serrate(*line, "--resume")
    assert np.array_equal(scores(tmp_path / "run", clicks), scores(run, clicks))


@pytest.mark.slow
def test_workers_and_torchrun_train_the_model_that_one_process_does(files, clicks, quick, tmp_path):
    tables = {"user_id": {"sharding": "row_wise"}, "item_id": {"sharding": "column_wise"}}
    recipe = quick(model={"dropout": 0.0}, tables=tables)  # Each rank draws its own dropout masks.
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    first = ["train", files / "train.csv", "--recipe", tmp_path / "recipe.toml"]
    serrate(*first, "--out", tmp_path / "one")
    serrate(*first, "--out", tmp_path / "two", "--workers", 2)
    expected = scores(tmp_path / "one", clicks)
    np.testing.assert_allclose(scores(tmp_path / "two", clicks), expected, atol=1e-3)

    # On the next day the tables grow, so that their shards' boundaries move.
    second = ["train", files / "test.csv", "--from", tmp_path / "two"]
    serrate(*second, "--out", tmp_path / "next-one")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = [
        sys.executable,
        *torchrun.split(),
        "-m",
        "serrate",
        *second,
        "--out",
        tmp_path / "next-two",
    ]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("report.html") == 1
    expected = scores(tmp_path / "next-one", clicks)
    np.testing.assert_allclose(scores(tmp_path / "next-two", clicks), expected, atol=1e-3)
