import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from serrate import Predictor
from serrate.training.hooks.logs import read_log

STRIDE = os.environ.get("SERRATE_KILL_STRIDE", "17")  # With 1, no moment is left out.


def outcome(run, rows):
    log = [{**record, "seconds": None} for record in read_log(run / "log.jsonl")]
    scores = Predictor.load(run).predict(rows).view(np.int32).tolist()
    return scores, (run / "metrics.json").read_text(), log, sorted(os.listdir(run))


@pytest.mark.slow
def test_a_command_killed_at_any_moment_resumes_to_the_same_scores(files, clicks, quick, tmp_path):
    recipe = quick(
        model={"dropout": 0.2},
        training={"average": 0.9, "evaluate_every": 8, "patience": 9},
        schedule={"name": "cosine", "warmup": 3},
        checkpoints={"every_steps": 7, "keep": 1},
        hooks=[{"name": "__main__:Tick"}],
    )
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    shutil.copy(files / "train.csv", tmp_path)
    line = [sys.executable, Path(__file__).with_name("killing.py"), tmp_path, STRIDE]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP's threads do not survive a fork.
    done = subprocess.run(line, env=one_thread, capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stderr[-3000:]

    kills = json.loads((tmp_path / "kills.json").read_text())
    moments = " ".join(str(what) for both in kills.values() for what in both)
    for activity in ("/cache/data/.partial", "tick training", "/checkpoints/.partial"):
        assert activity in moments
    assert len(kills) >= 12 and "resuming from" in done.stderr
    expected = outcome(tmp_path / "unbroken" / "run", clicks)
    for name, what in kills.items():
        assert outcome(tmp_path / name / "run", clicks) == expected, what
        assert not list((tmp_path / name / "run").rglob(".partial-*")), what
