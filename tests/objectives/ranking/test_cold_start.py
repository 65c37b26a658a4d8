"""A new user is scored from their other columns, on logs whose true chances are known."""

import tomllib

import numpy as np
import pyarrow as pa
import pytest

from serrate import Predictor
from serrate.data.preparation import prepare
from serrate.objectives import objective_for
from serrate.recipe import read_recipe
from serrate.workflow import train

DATA = {"label": "y", "split_by": "at"}


def visits(first, users, each=20):
    """Users who come one after another. `segment` and `income` shift a user's chances, `taste`
    does so only with the item's kind, and `sign` and `height` tell nothing."""
    rng, rows = np.random.default_rng(first), users * each
    user, item = np.arange(users).repeat(each), rng.integers(10, size=rows)
    segment, taste, sign = (rng.integers(n, size=users)[user] for n in (3, 2, 12))
    income, height, own = (rng.normal(size=users)[user] for _ in range(3))
    logits = 1.2 * (segment - 1) + 0.8 * income + 2 * ((taste == item % 2) - 0.5)
    labels = rng.random(rows) < 1 / (1 + np.exp(-logits - 0.7 * own))
    codes = {"user": first + user, "email": first + user, "item": item}
    codes |= {"segment": segment, "taste": taste, "sign": sign}
    columns = {name: np.char.add(name, values.astype(str)) for name, values in codes.items()}
    columns |= {"income": income, "height": height, "y": labels}
    columns["at"] = 1_600_000_000 + 60 * (first * each + np.arange(rows))
    return pa.table(columns), 1 / (1 + np.exp(-logits / 1.09))  # The mean over `own`.


def defaults(rows, **sections):
    recipe = read_recipe(sections)
    return objective_for(recipe).defaults(recipe, prepare(rows, data=recipe.data), None)


def test_only_the_columns_that_merely_tell_users_apart_are_held_back():
    found = defaults(visits(0, 400)[0], data=DATA)
    new, swapped = found["training"]["masks"]
    assert (new["rate"], sorted(new["unknown"]), swapped["swapped"]) == (
        0.1,
        ["email", "user"],
        ["height"],
    )
    assert found["training"]["metric"] == "auc"
    assert {"sign", "at_hour"} <= set(found["tables"])
    assert not {"segment", "taste", "item"} & set(found["tables"])


def test_a_random_split_masks_a_few_ids_and_holds_nothing_back():
    found = defaults(visits(0, 400)[0], data={"label": "y"})
    assert [mask["rate"] for mask in found["training"]["masks"]] == [0.01]
    assert "tables" not in found and found["training"]["metric"] == "loss"


@pytest.mark.parametrize(
    "sections", [{"data": DATA | {"rules": 1}}, {"data": DATA, "training": {"masks": []}}]
)
def test_the_released_rules_and_given_masks_turn_it_all_off(sections):
    found = defaults(visits(0, 100)[0], **sections)
    assert "masks" not in found["training"] and "tables" not in found


def test_a_new_user_is_scored_from_their_other_columns_at_any_later_time(tmp_path):
    train(visits(0, 400)[0], tmp_path / "run", recipe={"data": DATA})
    predictor, (fresh, chances) = Predictor.load(tmp_path / "run"), visits(1000, 400)
    scores = predictor.predict(fresh)
    assert np.abs(chances - chances.mean()).mean() > 0.2  # what a constant score would miss by
    assert np.abs(scores - chances).mean() < 0.08
    assert scores.mean() == pytest.approx(chances.mean(), rel=0.04)
    later = fresh.drop_columns("at").append_column("at", [fresh["at"].to_numpy() + 520 * 604_800])
    assert (predictor.predict(later) == scores).all()

    train(visits(400, 50)[0], tmp_path / "next", start_from=tmp_path / "run")
    first, second = (
        tomllib.loads((tmp_path / run / "recipe.toml").read_text()) for run in ("run", "next")
    )
    assert second["tables"] == first["tables"] and second["training"]["masks"]


@pytest.mark.slow
def test_two_workers_learn_what_one_does(tmp_path):
    rows = visits(0, 200)[0]
    recipe = {"data": DATA, "model": {"dropout": 0.0}, "training": {"epochs": 2}}
    for workers in (1, 2):
        train(rows, tmp_path / str(workers), recipe=recipe, workers=workers)
    one, two = (Predictor.load(tmp_path / run).predict(rows) for run in "12")
    assert two == pytest.approx(one, abs=2e-3)
