"""The manual is run: its Python blocks, the tutorial's commands, and its links."""

import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sysconfig
import tomllib
from pathlib import Path

import pytest
import typer.main

from serrate.cli import build_app
from serrate.recipe import Recipe, read_recipe

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("python")
def test_a_pages_python_runs_in_order_in_an_empty_folder(page, tmp_path, monkeypatch):
    script, folder = tmp_path / "page.py", tmp_path / "empty"
    script.write_text("\n".join(blocks(page, "python")))
    folder.mkdir()
    monkeypatch.chdir(folder)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except ModuleNotFoundError as error:
        if str(error.name).startswith("serrate"):
            raise
        pytest.skip(f"this page needs {error.name}")


@pages_with("toml")
def test_a_pages_recipes_are_valid(page):
    assert all(read_recipe(tomllib.loads(text)).given() for text in blocks(page, "toml"))


def run_commands(page, tmp_path, monkeypatch):
    if not shutil.which("curl"):
        pytest.skip("the tutorials use curl")
    pytest.importorskip("fastapi")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    lines = "".join(blocks(DOCS / page, "sh")).replace("8731", port).splitlines()

    # Serrate's commands run in this process, which spares each a fresh import of torch.
    for ours, group in itertools.groupby(lines, lambda x: x.startswith("serrate") and "&" not in x):
        if ours:
            for line in group:
                build_app()(shlex.split(line)[1:], standalone_mode=False)
        else:
            script = ["trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT", *group]
            subprocess.run(["bash", "-ec", "\n".join(script)], check=True, timeout=600)


def test_the_tutorial_goes_from_events_to_a_served_list(tmp_path, monkeypatch, capfd):
    run_commands("tutorial.md", tmp_path, monkeypatch)
    printed = capfd.readouterr().out
    ours, popular = re.search(r"test NDCG@10 (\S+);.* popularity (\S+)", printed).groups()
    assert float(ours) > 2 * float(popular)
    in_demo, served = map(json.loads, re.findall(r'\{"items".*?\}', printed))
    rows = [line.split(",") for line in (tmp_path / "top.csv").read_text().split()]
    assert served["items"] == [item for user, item, *_ in rows if user == "1"]
    assert len(in_demo["items"]) == len(served["items"]) == 3


@pytest.mark.slow
def test_the_rankers_tutorial_goes_from_a_raw_file_to_a_served_score(tmp_path, monkeypatch, capfd):
    run_commands("tutorial-ranker.md", tmp_path, monkeypatch)
    printed = capfd.readouterr().out
    reached, best = map(float, re.search(r"test AUC (\S+); the best.* (\S+)", printed).groups())
    assert best - 0.02 < reached < best
    first_score = float((tmp_path / "demo" / "scores.csv").read_text().split()[1].split(",")[-1])
    assert f"gets the score {first_score:.4f} from the export" in printed
    assert (tmp_path / "scores.csv").read_text() == (tmp_path / "demo" / "scores.csv").read_text()
    (served,) = json.loads(re.search(r'\{"scores".*?\}', printed)[0])["scores"]
    assert 0 < served < 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_every_command_and_its_flags():
    text = (DOCS / "reference.md").read_text()
    for name, command in typer.main.get_command(build_app()).commands.items():
        flags = [flag for option in command.params for flag in option.opts if flag[:2] == "--"]
        explained_here = name in ("train", "evaluate", "predict", "demo")
        assert f"serrate {name}" in text
        assert [flag for flag in flags if explained_here and f"`{flag}" not in text] == []


def test_the_recipe_page_names_every_key():
    text = (DOCS / "recipes.md").read_text()
    sections = [Recipe().model, Recipe().training, Recipe().checkpoints]
    keys = [key for section in sections for key in type(section).model_fields]
    assert [key for key in keys if f"`{key}`" not in text] == []
