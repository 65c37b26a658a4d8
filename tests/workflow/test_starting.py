"""What a command imports and compiles before it does its work."""

import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose

from serrate import processor
from serrate.serving.exporting import export_model
from tests.serving.conftest import make_log
from tests.serving.conftest import run as run
from tests.serving.conftest import train as train
from tests.serving.http.running import serving


@pytest.mark.slow
def test_an_onnx_export_scores_without_torch_and_a_small_file_without_numba(run, tmp_path):
    export_model(run.folder, tmp_path / "model", "onnx")
    for count, expected in [(0, set()), (5, set()), (20_000, {"numba"})]:
        rows = [row | {"history": "|".join(row["history"])} for row in make_log(count=count or 1)]
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows)[:count], tmp_path / "rows.csv")
        line = "-X importtime -m serrate predict model rows.csv --out scores.csv"
        told = subprocess.run([sys.executable, *line.split()], cwd=tmp_path, capture_output=True)
        names = {line.split()[-1] for line in told.stderr.decode().splitlines()}
        heavy = {"torch", "numba", "duckdb", "pandas.core"}
        assert names & heavy == expected and told.returncode == 0
        scores = pyarrow.csv.read_csv(tmp_path / "scores.csv")["score"].to_pylist()
        assert_allclose(scores, run.scores(rows)[:count], atol=1e-6)


@pytest.mark.slow
def test_a_server_compiles_nothing_after_compile(command, run, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), processor.PORTABLE: "1"}
    assert command("compile", run.folder, env=environment).returncode == 0
    before = set(tmp_path.rglob("*.nbc"))
    with serving(run.folder, env=environment) as (_, client):
        for count in (1, 1000):
            assert client.post("/predict", json={"rows": make_log(count=count)}).status_code == 200
    assert before and set(tmp_path.rglob("*.nbc")) == before


def test_a_processor_gets_only_the_levels_whose_every_feature_it_has():
    third = "sse2 cx16 popcnt ssse3 sse4_1 sse4_2 avx avx2 bmi1 bmi2 f16c fma abm movbe"
    fourth = third + " avx512f avx512bw avx512cd avx512dq avx512vl"
    assert list(processor.levels_of(fourth)) == ["x86-64-v4", "x86-64-v3"]
    assert list(processor.levels_of(fourth.replace("avx512vl", ""))) == ["x86-64-v3"]
    assert "+avx2,+bmi,+bmi2" in processor.levels_of(third)["x86-64-v3"]
    assert processor.levels_of(fourth.replace("fma", "")) == processor.levels_of("fp asimd") == {}
