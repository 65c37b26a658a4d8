"""The cache removes only its own, and takes the blame only for its own faults."""

import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest

from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings
from serrate.errors import SerrateError


def prepared(data, cache):
    return prepare(data, data=DataSettings(), cache=cache)


def test_old_entries_and_drafts_go_and_a_users_folders_stay(tmp_path):
    old = prepared(pa.table({"x": [0.5, 1.5] * 9}), tmp_path).folder
    draft = old.with_name(f".partial-0123abcd-{'a' * 32}")
    mine = [old.with_name(name) for name in ("b" * 32, "backup-" + "c" * 32, "z" * 32)]
    for folder in (draft, *mine):
        folder.mkdir()
        (folder / "dataset.json").write_text('{"format": "mine", "version": 1}')
    for folder in (old, *mine):
        os.utime(folder, (0, 0))
    prepared(pa.table({"x": [0.5, 2.5] * 9}), tmp_path)
    assert all(map(Path.exists, mine)) and not old.exists() and not draft.exists()


def test_an_unreadable_input_is_not_blamed_on_the_cache():
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o777)
        (log := folder / "log.csv").write_text("x\n" + "0.5\n1.5\n" * 9)
        prepared(log, folder / "first")
        log.chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Root may read anything.
        try:
            with pytest.raises(SerrateError, match=f"cannot read {log}: Permission denied"):
                prepared(log, folder / "second")
        finally:
            os.seteuid(user)
        with pytest.raises(SerrateError, match=r"Not a directory.*SERRATE_CACHE"):
            prepared(pa.table({"x": [0.5, 1.5]}), log)
