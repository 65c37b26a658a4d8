import os
import resource
import subprocess
import sys

import pytest

from serrate import SerrateError
from serrate.storage import atomic, output, read_record, write_record


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"scores.csv": "old"}


def test_a_folder_never_replaces_one_that_holds_something(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes").write_text("mine")
    with pytest.raises(OSError), atomic(tmp_path / "run") as draft:
        draft.mkdir()
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "notes"]


def test_a_record_is_refused_if_newer_of_another_kind_or_damaged(tmp_path):
    path = tmp_path / "record.json"
    write_record(path, "run", 2, {"name": "é"})
    assert read_record(path, "run", 2)["name"] == "é"
    with pytest.raises(SerrateError, match="run format version 2, and this Serrate reads up to"):
        read_record(path, "run", 1)
    with pytest.raises(SerrateError, match="not a Serrate model"):
        read_record(path, "model", 2)
    for damaged in (path.read_bytes()[:-9], b"[]", b"\xff"):
        path.write_bytes(damaged)
        with pytest.raises(SerrateError, match="is damaged"):
            read_record(path, "run", 2)


def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    script = """
import pathlib, sys, serrate.storage
with serrate.storage.output(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("theirs"), print(flush=True), input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    line = [sys.executable, "-c", script]
    with subprocess.Popen([*line, tmp_path / "scores.csv"], **pipes) as live:
        with subprocess.Popen([*line, tmp_path / "monday.csv"], **pipes) as killed:
            live.stdout.readline(), killed.stdout.readline()
            killed.kill()
        for name in (".partial-notes", ".partial-0123abcd-scores.csv"):
            (tmp_path / name).touch()
        with output(tmp_path / "scores.csv") as draft:
            draft.write_text("ours")
        live.communicate(b"\n")
    assert (tmp_path / "scores.csv").read_text() == "theirs"
    assert sorted(os.listdir(tmp_path)) == [".partial-notes", "scores.csv"]


def test_a_disk_that_takes_no_more_is_named_with_the_cause_and_the_fix(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    message = f"cannot write {tmp_path / 'export'}: File too large. Raise the limit"
    with pytest.raises(SerrateError, match=message), output(tmp_path / "export") as draft:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            write_record(draft / "record.json", "run", 1, {"text": "x" * 200})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)
