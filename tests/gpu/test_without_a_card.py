"""The checks that need a card, run on a fake one and on the CPU; and the program that runs them."""

import os
import re
import subprocess
import sys

import pytest

from tests.gpu.check import ROOT, Part, check

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")


def passed_on_a_fake_card(marks, file):
    pytest.importorskip("triton")
    line = [sys.executable, "-m", "pytest", "-q", "-m", marks, f"tests/gpu/{file}"]
    environment = os.environ | {"SERRATE_DEVICE": "fake"}
    run = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return int(re.findall(r"(\d+) passed", run.stdout)[-1])


def test_steps_on_a_fake_card_keep_to_it_and_never_wait():
    assert passed_on_a_fake_card("gpu and not slow", "test_steps.py") >= 8


@pytest.mark.slow
@pytest.mark.parametrize("file", ["test_steps.py", "test_commands.py", "test_ranks.py"])
def test_the_rest_of_the_product_on_a_fake_card(file):
    assert passed_on_a_fake_card("gpu and slow", file) >= 3


@pytest.mark.slow
def test_the_whole_check_passes_on_the_cpu(tmp_path):
    line = [sys.executable, ROOT / "tests/gpu/check.py", "--device", "cpu", "--seconds", "6000"]
    run = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, (tmp_path / "gpu-check.txt").read_text(encoding="utf-8")


def test_the_check_goes_on_past_a_crash_a_hang_and_a_missing_package(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.gpu.check.FACTS", "")
    monkeypatch.setattr("tests.gpu.check.VERSIONS", "")
    monkeypatch.setattr("tests.gpu.check.TESTS_SHARE", 0.005)
    together = [Part("hangs", ["-c", "import time; time.sleep(600)"])]
    alone = [
        Part("crashes", ["-c", "import os; print('last words'); os._exit(9)"]),
        Part("lacks", ["-c", ""], ("no_such_package",)),
        Part("works", ["-c", ""]),
    ]
    assert not check("cpu", 400, tmp_path / "report", together, alone)
    report = (tmp_path / "report").read_text(encoding="utf-8")
    for line in ("hangs.*time", "crashes.*status 9", "lacks.*no_such_package", "works.*passed"):
        assert re.search(line, report, re.IGNORECASE), report
    assert "last words" in report
