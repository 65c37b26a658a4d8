import json

import pytest

from serrate import SerrateError
from serrate.bench.serve import formats as serve
from serrate.bench.serve import one_row
from serrate.bench.train.dlrm import Shape
from serrate.cli import build_app
from serrate.testing import Workload


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shapes = [Shape(Workload(26, 50, 8, 1), (8,), (8, 1))]
    monkeypatch.setattr("serrate.bench.train.dlrm.SHAPES", shapes)
    monkeypatch.setattr(serve, "SHAPES", shapes)
    monkeypatch.setattr(serve, "_LOG_ROWS", 500)
    monkeypatch.setattr(serve, "_CALLS", {1: 2, 256: 2})


def test_formats_are_timed_and_a_real_server_gives_every_client_its_own_score(tmp_path):
    pytest.importorskip("fastapi")
    line = [
        "bench",
        "serve",
        "--formats",
        "safetensors",
        "--rounds",
        "1",
        "--clients",
        "4",
        "--seconds",
        "1",
        "--out",
    ]
    build_app()([*line, str(tmp_path)], standalone_mode=False)
    race, load = (json.loads((tmp_path / f"{x}.json").read_text()) for x in ("serve", "serve-load"))
    assert [row["contender"] for row in race["rows"]] == [
        "plain torch",
        "safetensors",
        "whole call",
        "encoding",
    ] * 2
    figures = load["rows"][0]["figures"]
    assert figures["errors"] == 0 and figures["requests"] >= 4
    assert figures["p50 ms"] <= figures["p99 ms"]


def test_every_ranker_agrees_with_its_eager_twin_and_is_timed(tmp_path, monkeypatch):
    for name, value in {"_ROWS": 200, "_RECORDS": 3, "_SHAPES": {"tiny": (2, 1, 8)}}.items():
        monkeypatch.setattr(one_row, name, value)
    assert len(one_row.race_one_row(tmp_path, 1).rows) == 3 * len(one_row.MODELS)


def test_a_format_with_wrong_scores_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(serve.RankerSpec, "scores", lambda self, logits: logits)
    with pytest.raises(SerrateError, match="so was not timed"):
        serve.race_formats(serve.Models(tmp_path), ["safetensors"], 1)
