import json
import sys

import pytest
import torch

from serrate import SerrateError
from serrate.bench.ops.races import Options, add_race
from serrate.bench.report import Report
from serrate.bench.tables.memory import watch_memory
from serrate.cli import build_app
from serrate.kernels.memory import keep_freed_blocks, new_floats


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("allocate", [torch.empty, new_floats])
def test_a_peak_counts_memory_that_earlier_work_had_freed(allocate):
    keep_freed_blocks()
    for _ in range(3):
        peak = watch_memory(torch.device("cpu"))
        block = allocate(4_000_000).fill_(1)
        assert peak() > 0.8 * block.nbytes
        del block
