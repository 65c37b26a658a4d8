"""The commands, in processes that lack what only Linux, or only a developer's machine, has."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest

import serrate
from serrate.workflow.click_log import generate_clicks

HERE, PACKAGE = Path(__file__).parent, Path(serrate.__file__).parent
PROBE = """
from serrate.kernels.caching import cached_jit
@cached_jit()
def twice(x):
    return 2 * x
"""
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


class Machine:
    def __init__(self, folder, environment, wrapper=()):
        self.folder, self.python = folder, [*wrapper, sys.executable]
        self.options = {"cwd": folder, "env": environment, "encoding": "utf-8"}
        clicks = generate_clicks(1500)[0]
        clicks = clicks.append_column("città", pa.array(["東京", "Köln", "Nice"] * 500))
        pyarrow.csv.write_csv(clicks, folder / "log.csv")
        (self.row,) = clicks[:1].drop_columns("clicked").to_pylist()

    def run(self, line):
        line = [*self.python, "-m", "serrate", *line.split()]
        done = subprocess.run(line, capture_output=True, timeout=1800, **self.options)
        assert done.returncode == 0, done.stdout + done.stderr

    @contextmanager
    def serving(self, model):
        line = [*self.python, "-m", "serrate", "serve", model, "--port", "0"]
        with subprocess.Popen(line, stdout=subprocess.PIPE, **self.options) as server:
            try:
                yield int(server.stdout.readline().rpartition(":")[2])
            finally:
                server.terminate()
            assert server.wait(300) == 0

    def assert_trains_predicts_and_serves(self):
        pytest.importorskip("fastapi")
        self.run("train log.csv --label clicked --out run --epochs 2")
        self.run("predict run log.csv --out scores.csv")
        with self.serving("run") as port:
            connection = HTTPConnection("127.0.0.1", port, timeout=600)
            connection.request("POST", "/predict", json.dumps({"rows": [self.row]}))
            (score,) = json.load(connection.getresponse())["scores"]
        written = pyarrow.csv.read_csv(self.folder / "scores.csv")
        assert score == pytest.approx(written["score"][0].as_py(), abs=1e-5)


def test_nothing_needs_a_call_that_only_linux_has_nor_a_utf_8_locale(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")]),
        "LC_ALL": "C",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONUTF8": "0",
        "PYTHONWARNDEFAULTENCODING": "1",
    }
    machine = Machine(tmp_path, environment)
    machine.assert_trains_predicts_and_serves()
    machine.run("train log.csv --from run --out later --epochs 1 --workers 2")
    machine.run("export later --out export")
    machine.run("train log.csv --user user_id --item item_id --out lists --epochs 2")
    machine.run("recommend lists --out top.csv")


@pytest.fixture
def nobody():
    """In a namespace of its own, even root becomes a user with no name and no privileges."""
    line = ["unshare", "--map-user=54321"]
    if not shutil.which("unshare") or subprocess.run([*line, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return line


def test_kernels_compiled_ahead_are_read_with_nowhere_to_write(nobody, tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    environment = {"PYTHONPATH": f"{PACKAGE.parent}:{tmp_path}", "SERRATE_CACHE": os.devnull}
    environment |= {"TMPDIR": str(tmp_path / "tmp")}
    (tmp_path / "tmp").mkdir(), (tmp_path / "tmp/serrate-54321").touch()

    def hits(number):
        program = f"from probe import twice; twice({number}); print(len(twice.stats.cache_hits))"
        return int(
            subprocess.check_output([*nobody, sys.executable, "-c", program], env=environment)
        )

    assert hits(1) == 0
    (tmp_path / "__pycache__").chmod(0o555)
    assert [hits(1), hits(1.0), hits(1.0)] == [1, 0, 0]


def test_a_read_only_install_with_no_home_trains_and_serves(nobody, tmp_path):
    install, work, temporary = (tmp_path / name for name in ("install", "work", "tmp"))
    shutil.copytree(PACKAGE, install / "serrate")  # with the kernels compiled so far
    work.mkdir(), temporary.mkdir()
    environment = {"PYTHONPATH": str(install), "TMPDIR": str(temporary), "PATH": os.environ["PATH"]}
    machine, before = Machine(work, environment, nobody), sorted(install.rglob("*"))
    subprocess.run(["chmod", "-R", "a-w", install], check=True)
    try:
        machine.assert_trains_predicts_and_serves()
        assert sorted(install.rglob("*")) == before
        assert (temporary / "serrate-54321/data").is_dir()
        assert (temporary / "serrate-54321").stat().st_mode & 0o777 == 0o700
    finally:
        subprocess.run(["chmod", "-R", "u+w", install], check=True)


def test_every_cpu_kernel_compiles_for_aarch64():
    printed = subprocess.check_output([sys.executable, HERE / "for_arm.py"], text=True)
    kernel = re.compile(r"def \w+\(address: int, \w+: int, \w+: int\) -> int|@cached_jit")
    files = (PACKAGE / "kernels/cpu").rglob("*.py")
    holding = {str(file) for file in files if kernel.search(file.read_text("utf-8"))}
    assert len(holding) > 15
    assert not holding - {line.rpartition(":")[0] for line in printed.splitlines()}
