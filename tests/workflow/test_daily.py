"""What a chain of runs learns, keeps and warns of."""

import json
import shutil
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from safetensors.torch import load_file

from serrate import Predictor
from serrate.cli import build_app
from serrate.training.hooks.logs import read_log
from serrate.workflow import evaluate, train
from tests.objectives.retrieval.conftest import shop as shop

BY_TIME = {"data": {"label": "y", "split_by": "at", "ignore": "at"}}


def day(number, rows=2000, **planted):
    """Items `i0` to `i19` are clicked ever more. A `planted` one has these rows, all clicked."""
    rng = np.random.default_rng(number)
    item = rng.integers(20, size=rows)
    names, clicked = np.char.add("i", item.astype(str)).astype(object), rng.random(rows) < item / 25
    for name, places in planted.items():
        names[places], clicked[places] = name, True
    columns = {"item": names, "price": rng.lognormal(3, 0.5, rows), "y": clicked}
    return pa.table(columns | {"at": number * rows + np.arange(rows)})


def replaced(table, **columns):
    return pa.table({name: table[name] for name in table.column_names} | columns)


def flipped(table):
    return replaced(table, y=~table["y"].to_numpy())


def scores(run, *items):
    return Predictor.load(run).predict([{"item": item, "price": 20} for item in items])


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    run = tmp_path_factory.mktemp("first")
    train(day(0, late=slice(1950, None), rare=[5]), run, recipe=BY_TIME)
    return run


def test_the_last_tenth_is_learnt_once_it_has_measured_the_model(first, tmp_path):
    late, unknown = scores(first, "late", "never seen")
    assert late > unknown + 0.2
    recipe = BY_TIME | {"training": {"learn_held_out": False}}
    results = train(day(0, late=slice(1950, None), rare=[5]), tmp_path, recipe=recipe)
    assert len(set(scores(tmp_path, "late", "never seen"))) == 1
    stored = json.loads((first / "metrics.json").read_text())["results"]
    assert stored["valid"]["auc"] == pytest.approx(results["valid"]["auc"], abs=0.03)


def test_the_rows_of_valid_and_test_are_never_learnt(tmp_path):
    given = day(1, late=slice(0, 300))
    recipe = {"data": {"label": "y"}, "training": {"epochs": 2, "patience": 0, "calibrate": False}}
    for name, rows in {"a": given, "b": flipped(given)}.items():
        train(day(0), tmp_path / name, valid=rows, test=rows, recipe=recipe)
    assert (scores(tmp_path / "a", "i3", "late") == scores(tmp_path / "b", "i3", "new")).all()


@pytest.mark.parametrize("place", [5, 1999], ids=["trained on", "held out"])
def test_an_item_seen_once_a_day_gets_a_row_on_its_second(first, tmp_path, place):
    assert len(set(scores(first, "rare", "never seen"))) == 1
    train(day(1), tmp_path / "1", start_from=first)  # A day without it forgets nothing.
    train(day(2, rare=[place], once=[7]), tmp_path / "2", start_from=tmp_path / "1")
    rare, once, unknown = scores(tmp_path / "2", "rare", "once", "never seen")
    assert rare > once == unknown


@pytest.mark.parametrize("patience", ["", "patience = 0"])
def test_after_flipped_labels_the_earlier_weights_win_and_the_command_says_so(
    first, tmp_path, monkeypatch, capsys, patience
):
    monkeypatch.chdir(tmp_path)
    before, rows = day(0, rare=[5])["y"][:1800], flipped(day(1, fresh=slice(0, 50)))
    pyarrow.csv.write_csv(rows, "day.csv")
    pyarrow.csv.write_csv(day(2), "clean.csv")
    (tmp_path / "recipe.toml").write_text(f"[training]\n{patience}")
    line = f"train day.csv --valid clean.csv --from {first} --out run --recipe recipe.toml"
    assert not build_app()(line.split(), standalone_mode=False)
    printed, said = capsys.readouterr()
    assert f"from {np.mean(before):.2%} to {np.mean(rows['y']):.2%}" in printed
    assert "the earlier weights won" in said
    assert "the earlier weights won" in (tmp_path / "run" / "report.html").read_text()

    old, new = (load_file(run / "state/tensors-0.safetensors") for run in (first, tmp_path / "run"))
    for name, value in old.items():  # The optimizers' sums too.
        assert torch.equal(new[name][: len(value)] if value.dim() else new[name], value), name
    assert len(set(scores("run", "fresh", "never seen"))) == 1


def test_training_rows_that_did_harm_are_not_learnt_with_the_held_out_ones(first, tmp_path):
    rows = day(1, later=slice(1950, None))
    rows = pa.concat_tables([flipped(rows[:1800]), rows[1800:]])
    assert train(rows, tmp_path, start_from=first)["best_step"] == 0
    low, high, later, unknown = scores(tmp_path, "i1", "i19", "later", "never seen")
    assert high > low + 0.4 and later > unknown


def test_a_sound_day_gives_no_warning_and_shuffled_labels_do(first, tmp_path, capsys):
    assert train(day(1), tmp_path / "sound", start_from=first)["moved"] == {}
    assert "Check the labels" not in capsys.readouterr().err
    rows = replaced(day(1, 8000), y=day(2, 8000)["y"])
    assert train(rows, tmp_path / "shuffled", start_from=first)["moved"] == {}
    assert "Check the labels" in capsys.readouterr().err


def test_each_column_that_moved_is_named_before_training(first, tmp_path, capsys):
    rows = day(1, i3=slice(0, 1000))
    rows = replaced(rows, price=rows["price"].to_numpy() * 100, colour=["red"] * 2000)
    moved = train(rows, tmp_path, start_from=first, recipe={"training": {"epochs": 1}})["moved"]
    assert moved.keys() == {"y", "item", "price", "colour"}
    assert moved["item"].startswith("'i3' went from 5% to 5")
    assert moved["price"].startswith("its median went from 19.") or "from 20." in moved["price"]
    printed = capsys.readouterr().out
    assert all(f"{name!r} has moved" in printed.partition("training deepfm")[0] for name in moved)


def test_the_new_defaults_are_recorded(first):
    training = tomllib.loads((first / "recipe.toml").read_text())["training"]
    assert all(map(training.get, ["learn_held_out", "calibrate", "keep_earlier", "carry_counts"]))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_day_resumes_to_the_same_scores_from_its_first_evaluation_and_its_last(
    first, tmp_path, workers
):
    rows, whole = day(1, fresh=slice(0, 200), later=slice(1950, None), rare=[300]), tmp_path / "0"
    recipe = {"training": {"epochs": 2}, "checkpoints": {"keep": 9}}
    recipe["tables"] = {"item": {"sharding": "row_wise"}}
    options = {"start_from": first, "recipe": recipe, "workers": workers, "resume": True}
    results, items = train(rows, whole, **options), ("i3", "fresh", "later", "rare", "never seen")
    assert results["best_step"] > 0 and len(set(scores(whole, *items))) == len(items)
    logged = next(each for each in read_log(whole / "log.jsonl") if each["step"] == 0)
    assert logged["auc"] == pytest.approx(evaluate(first, rows[1800:])["auc"], abs=1e-4)

    lost = "metrics.json", "model"  # as when it is killed while it learns the held-out rows
    for name, patterns in {"last": lost, "first": (*lost, "*-step-[1-9]*")}.items():
        shutil.copytree(whole, tmp_path / name, ignore=shutil.ignore_patterns(*patterns))
        assert train(rows, tmp_path / name, **options) == results
        assert (scores(tmp_path / name, *items) == scores(whole, *items)).all()


def test_a_recommender_keeps_the_earlier_weights_after_a_day_of_one_item(shop, tmp_path, capsys):
    broken = replaced(shop.walk(range(4), range(120, 240)), sku=[100] * 480)  # of new users
    recipe = {"training": {"epochs": 4}}
    results = train(broken, tmp_path, valid=shop.walk([8]), start_from=shop.run, recipe=recipe)
    assert results["moved"]["sku"].endswith("to 100% of its values")
    assert results["moved"]["shopper"].startswith("100% of its values are new")
    assert results["best_step"] == 0 and "the earlier weights won" in capsys.readouterr().err


def test_a_side_tables_unused_column_and_a_respelled_one_have_not_moved(tmp_path):
    items = {"item": [f"i{n}" for n in range(20)], "kind": list("ab" * 10), "shop": ["ours"] * 20}
    recipe = {"data": {"label": "y", "item": "item", "ignore": "at"}, "training": {"epochs": 1}}
    train(day(0), tmp_path / "0", items=pa.table(items), recipe=recipe)
    rows = day(1).drop_columns("at").rename_columns({"price": "Price"})
    assert train(rows, tmp_path / "1", start_from=tmp_path / "0")["moved"] == {"at": "it is gone"}
