import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from serrate import Predictor
from serrate.errors import SerrateError
from serrate.serving.exporting import export_model
from serrate.workflow import evaluate, predict, train

COLUMNS = {"label": "clicked", "user": "user", "item": "item", "time": "step"}
RECIPE = {"data": {"history_length": 1}, "training": {"epochs": 4, "batch_size": 64}}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A click follows a red item: the one in hand, or the user's last."""
    folder, rng, count = tmp_path_factory.mktemp("shop"), np.random.default_rng(0), 3000
    users, items, last = rng.integers(30, size=count), rng.integers(24, size=count), {}
    clicked = []
    for user, item in zip(users, items, strict=True):
        clicked.append(int(item % 3 == 0 or last.get(user, 1) % 3 == 0))
        last[user] = item
    events = pa.table({"user": users, "item": items, "step": range(count), "clicked": clicked})
    tables = {
        "day1": events[:2000],
        "day2": events[2000:],
        "users": pa.table({"user": range(30), "age": 20.5 + np.arange(30)}),
        "items": pa.table({"item": range(24), "colour": ["red", "blue", "green"] * 8}),
    }
    for name, table in tables.items():
        pyarrow.csv.write_csv(table, folder / f"{name}.csv")
    sides = {"users": folder / "users.csv", "items": folder / "items.csv"}
    test = folder / "day2.csv"
    results = train(
        folder / "day1.csv", folder / "run", test=test, recipe=RECIPE, **sides, **COLUMNS
    )
    return folder, tables, results


def test_validation_and_test_rows_see_the_events_before_them(shop):
    folder, _, results = shop
    assert min(results["valid"]["auc"], results["test"]["auc"]) > 0.97
    assert evaluate(folder / "run", folder / "day2.csv")["auc"] < 0.9
    fresh = evaluate(folder / "run", folder / "day2.csv", history=folder / "day*.csv")
    assert fresh == results["test"]


def test_ids_alone_give_the_same_scores_everywhere(shop, tmp_path):
    folder, _, _ = shop
    export_model(folder / "run", tmp_path / "export")
    rows = [{"user": 3, "item": item} for item in (0, 1, 2, 99)]
    predict(folder / "run", rows, tmp_path / "scores.parquet")
    expected, predictor = (
        pq.read_table(tmp_path / "scores.parquet"),
        Predictor.load(tmp_path / "export"),
    )
    shared = predictor.predict([{"item": row["item"]} for row in rows], shared={"user": 3})
    for scores in (predictor.predict(rows), predictor.predict(pa.Table.from_pylist(rows)), shared):
        np.testing.assert_allclose(scores, expected["score"], rtol=1e-5)


def test_a_new_item_is_scored_from_its_row(shop):
    folder, tables, _ = shop
    last = {row["user"]: row["item"] for row in tables["day1"].to_pylist()}
    user = next(user for user, item in last.items() if item % 3)  # Only the item can make a click.
    items = [{"item": "new", "colour": "red"}, {"item": 0, "colour": "blue"}]
    stored, fresh = Predictor.load(folder / "run"), Predictor.load(folder / "run", items=items)
    told = stored.predict([{"user": user, **item} for item in items])
    asked = [{"user": user, "item": item["item"]} for item in items]
    assert fresh.predict(asked).tolist() == told.tolist() != stored.predict(asked).tolist()
    with pytest.raises(SerrateError, match="has no column 'colour'"):
        stored.use(items=[{"item": "new"}])


def test_a_delta_carries_new_events_and_rows_and_keeps_what_was_given_at_load(shop, tmp_path):
    folder, tables, _ = shop
    added, given = [{"item": 50, "colour": "red"}], [{"user": 1, "age": 77}]
    later = {"items": added, "start_from": folder / "run", "recipe": {"training": {"epochs": 1}}}
    train(tables["day2"][:200], tmp_path / "next", **later)
    export_model(tmp_path / "next", tmp_path / "delta", since=[folder / "run"])
    predictor = Predictor.load(folder / "run", users=given)
    predictor.apply(tmp_path / "delta")
    rows = [{"user": 1, "item": 50}, {"user": 2, "item": 1}]
    expected = Predictor.load(tmp_path / "next", users=given).predict(rows)
    assert predictor.predict(rows).tolist() == expected.tolist()
    first, _ = predictor.encoder.context.fill(rows)
    events = pa.concat_tables([tables["day1"], tables["day2"][:200]])
    count = pc.sum(pc.equal(events["user"], 1)).as_py()
    assert (first["colour"], first["age"], first["history.count"]) == ("red", 77, count)


def test_a_run_resumes_only_with_the_same_side_tables(shop):
    folder, tables, results = shop
    again = {"recipe": RECIPE, "resume": True, "users": folder / "users.csv", **COLUMNS}
    assert (
        train(folder / "day1.csv", folder / "run", items=folder / "items.csv", **again) == results
    )
    with pytest.raises(SerrateError, match="digest of --items"):
        train(folder / "day1.csv", folder / "run", items=tables["items"][1:], **again)


def test_din_attends_to_the_history_unasked(shop, tmp_path):
    recipe = {**RECIPE, "model": {"name": "din"}}
    assert train(shop[0] / "day1.csv", tmp_path, recipe=recipe, **COLUMNS)["valid"]["auc"] > 0.97


@pytest.mark.slow
def test_the_commands_take_the_flags_on_two_workers(shop, command, tmp_path):
    folder, _, _ = shop
    flags = [f"--{name}={column}" for name, column in COLUMNS.items()] + ["--items=items.csv"]
    done = command("inspect", "day1.csv", *flags, "--out", tmp_path / "recipe.toml", cwd=folder)
    assert "colour" in done.stdout, done.stderr
    settings = ["--recipe", tmp_path / "recipe.toml", "--workers=2", "--epochs=2"]
    done = command("train", "day1.csv", *settings, "--out", tmp_path / "run", cwd=folder)
    assert done.returncode == 0, done.stderr
    given = ["--items=items.csv", "--history=day2.csv", "--out", tmp_path / "scores.csv"]
    done = command("predict", tmp_path / "run", "day2.csv", *given, cwd=folder)
    assert "Wrote 1,000 scores" in done.stdout, done.stderr
