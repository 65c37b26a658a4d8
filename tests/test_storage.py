import pytest

from serrate import SerrateError
from serrate.storage import atomic, read_record, write_record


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
