"""A run touches only what it wrote."""

import json
import shutil
from pathlib import Path

import pytest

from serrate import SerrateError
from serrate.workflow import train

STORED = Path(__file__).parents[1] / "stored" / "1"


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def resume(run):
    return train(STORED / "first.csv", run, recipe=STORED / "interrupted.toml", resume=True)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "interrupted", tmp_path / "run")


@pytest.mark.parametrize(
    "files",
    [
        {"run.json": '{"lr": 1}', "model/weights.pt": "mine", ".partial-0123abcd-a": "mine"},
        {"run.json": '{"format": "other", "version": 1}', "state/state.json": "mine"},
        {"run.json": '{"format": "serrate.run", "version": 99}', "model/a": "later"},
        {".partial-notes": "mine"},
        {".lock": "mine"},
    ],
)
def test_a_folder_that_is_not_a_run_is_refused_untouched(files, tmp_path):
    put(tmp_path, files)
    before = contents(tmp_path)
    with pytest.raises(SerrateError, match=str(tmp_path)):
        resume(tmp_path)
    assert contents(tmp_path) == before


def test_a_users_files_and_links_in_a_run_outlast_it(run, tmp_path):
    names = ".partial-notes", "state/notes", "checkpoints/0001-step-4/state/notes"
    put(run, dict.fromkeys(names, "mine"))
    archive = shutil.copytree(run / "checkpoints/0002-step-6", tmp_path / "archive")
    for name in ("checkpoints/0000-step-2", ".partial-0123abcd-link"):
        (run / name).symlink_to(archive)
    archived = contents(archive)

    put(run, {"model/notes": "mine"})
    with pytest.raises(SerrateError, match="holds notes, a file that Serrate did not write"):
        resume(run)
    (run / "model/notes").unlink()
    resume(run)
    assert [(run / name).read_text() for name in names] == ["mine"] * 3
    assert contents(archive) == archived
    assert not list(run.glob("checkpoints/000[12]-*/*.json"))

    (run / "metrics.json").unlink()  # As if it were killed just before the end.
    assert resume(run)["steps"] == 16


def test_settings_that_were_damaged_but_still_parse_are_refused(tmp_path):
    resume(run := tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["resolved"]["training"]["epochs"] += 1
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(SerrateError, match=r"run\.json is damaged"):
        train(STORED / "second.csv", tmp_path / "next", start_from=run)
