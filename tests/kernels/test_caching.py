"""Numba's own cache, in a copy of the package whose sources change."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import serrate

PACKAGE = Path(serrate.__file__).parent
PROBE = """
from serrate.data.values.keys import AHEAD, kernel

@kernel
def ahead():
    return AHEAD
"""
LOOKUP = """
import torch, serrate
from serrate.testing import ramp_
tables = ramp_(serrate.EmbeddingBagCollection([serrate.EmbeddingBagConfig(9, 4, "a")]))
print(float(tables(serrate.KeyedJaggedTensor.from_rows([{"a": [3, 5]}]))["a"].detach().sum()))
"""


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "serrate", ignore=lambda *_: ["__pycache__"])


def run(package, program):
    """What the program printed, and whether it compiled anything."""
    environment = {name: value for name, value in os.environ.items() if "NUMBA_CACHE" not in name}
    environment |= {"PYTHONPATH": str(package.parent), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-B", "-c", program]
    output = subprocess.check_output(command, env=environment, text=True)
    assert str(package) in output
    return output.splitlines()[-1], "data saved" in output


def edit(file, pattern, replacement):
    text, count = re.subn(pattern, replacement, file.read_text(), flags=re.MULTILINE)
    assert count
    file.write_text(text)


def test_an_edit_to_an_imported_file_compiles_a_kernel_anew_and_no_other_edit_does(copied):
    (copied / "probe.py").write_text(PROBE)
    program = "from serrate.probe import ahead; print(ahead())"
    edit(copied / "data/values/keys.py", "^AHEAD = ", "from serrate.far import AHEAD  # ")
    (copied / "far.py").write_text("AHEAD = 1")
    assert run(copied, program) == ("1", True)
    edit(copied / "recipe.py", r"\Z", "# An edit.")
    assert run(copied, program) == ("1", False)
    (copied / "far.py").write_text("AHEAD = 2")
    assert run(copied, program) == ("2", True)


@pytest.mark.slow
def test_a_lookup_is_compiled_anew_after_an_edit_outside_the_kernels(copied):
    before, _ = run(copied, LOOKUP)
    edit(copied / "kernels/cpu/formats.py", r"\Z", "\nfrom serrate.far import AHEAD")
    (copied / "far.py").write_text("AHEAD = 1")
    assert run(copied, LOOKUP) == (before, True)
    assert run(copied, LOOKUP) == (before, False)
    (copied / "far.py").write_text("AHEAD = 2")
    assert run(copied, LOOKUP) == (before, True)


def test_nothing_is_cached_but_through_the_one_module():
    assert not [file for file in PACKAGE.rglob("*.py") if "cache=True" in file.read_text("utf-8")]


@pytest.fixture
def probed(copied, tmp_path, monkeypatch):
    """Run a kernel with a cache and a temporary folder of its own."""
    (copied / "probe.py").write_text(PROBE)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "cache"))
    program = "import serrate.probe as p; print(p.__file__); print(p.ahead())"
    return lambda: run(copied, program)[1]


@pytest.mark.skipif(os.name != "posix", reason="users share no temporary folder")
def test_kernels_go_to_the_next_folder_and_never_to_one_that_others_share(probed, copied, tmp_path):
    (copied / "__pycache__").touch()  # A file in its place, which stops root too.
    assert probed()
    (tmp_path / "cache").rename(private := tmp_path / f"tmp/serrate-{os.getuid()}")
    (tmp_path / "cache").touch()
    private.chmod(0o700)
    os.utime(copied / "probe.py", (0, 0))
    assert not probed()
    private.chmod(0o777)
    before = {file: file.stat().st_mtime_ns for file in private.rglob("*")}
    shown = "import serrate.probe as p; print(p.__file__); p.ahead()"
    assert run(copied, shown + "; print(len(p.ahead.compiled.stats.cache_hits))") == ("0", False)
    assert before == {file: file.stat().st_mtime_ns for file in private.rglob("*")}
