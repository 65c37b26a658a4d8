import json

import pytest
import torch

from serrate import SerrateError
from serrate.bench.ops.races import Options, add_race
from serrate.bench.report import Report
from serrate.cli import build_app


def test_every_suite_agrees_with_its_peers_and_is_written(tmp_path):
    build_app()(
        ["bench", "ops", "--small", "--rounds", "1", "--out", str(tmp_path)], standalone_mode=False
    )
    reports = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert set(reports) == {"attention", "jagged", "softmax", "top-k"}
    assert all("torch" in reports[name]["speed_ups"] for name in set(reports) - {"jagged"})


def test_a_contender_that_differs_is_not_timed():
    works = {"serrate": lambda: {"x": torch.ones(2)}, "other": lambda: {"x": torch.zeros(2)}}
    with pytest.raises(SerrateError, match="other differs from serrate"):
        add_race(Report("r", "R"), "case", works, Options(1, torch.device("cpu"), True))
