"""With only a label, a run comes close to the probabilities that generated its data."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from serrate import Predictor
from serrate.data.preparation import prepare
from serrate.objectives.ranking.defaults import ranker_defaults
from serrate.recipe import read_recipe
from serrate.workflow import train

RECIPES = Path(__file__).parents[3] / "recipes"


def generate(rows, logit_of, seed):
    """Six numbers in awkward units, a category, and each row's true probability."""
    rng = np.random.default_rng(seed)
    x, kind = rng.normal(size=(6, rows)), rng.integers(3, size=rows)
    chances = 1 / (1 + np.exp(-logit_of(x, kind)))
    columns = {f"x{n}": 1e6 + 1e4 * column for n, column in enumerate(x)}
    columns |= {"kind": np.array(list("abc"))[kind], "y": (rng.random(rows) < chances).astype(int)}
    return pa.table(columns), chances


def linear(x, kind):
    return 1.5 * x[0] - x[1] + kind - 1


def crossed(x, kind):
    return 1.5 * x[0] * x[1] + 2 * (x[2] > 0.5) - 1


@pytest.mark.parametrize(("rows", "logit_of", "gap"), [(100, linear, 0.12), (2000, crossed, 0.08)])
def test_a_small_table_is_learned_and_calibrated(rows, logit_of, gap, tmp_path):
    train(generate(rows, logit_of, seed=0)[0], tmp_path / "run", label="y")
    fresh, chances = generate(2000, logit_of, seed=1)
    scores = Predictor.load(tmp_path / "run").predict(fresh)
    assert np.abs(chances - chances.mean()).mean() > 0.2  # what a constant score would miss by
    assert np.abs(scores - chances).mean() < gap


@pytest.mark.parametrize("model", ["dlrm", "mmoe"])
def test_weight_decay_does_not_flatten_a_deep_model_on_a_tiny_table(model, tmp_path):
    rows, fresh = generate(300, linear, seed=0)[0], generate(1000, linear, seed=1)[0]
    recipe = {"model": {"name": model}}
    assert train(rows, tmp_path / "run", label="y", test=fresh, recipe=recipe)["test"]["auc"] > 0.75


def test_regularisers_follow_the_rows_weights_and_a_given_batch_size():
    rows = generate(400, linear, seed=0)[0].append_column("w", pa.array([0.001] * 400))

    def tables(batch_size, **data):
        recipe = read_recipe(
            {"data": {"label": "y", **data}, "training": {"batch_size": batch_size}}
        )
        train = prepare(rows, data=recipe.data).train
        return ranker_defaults(recipe, train, None)["optimizer"]["tables"]

    plain, light = tables(10), tables(10, weight="w")
    assert tables(100)["eps"] == pytest.approx(plain["eps"] / 10)
    assert light["eps"] == pytest.approx(plain["eps"] / 1000)
    assert light["weight_decay"] == pytest.approx(plain["weight_decay"] / 1000)


@pytest.mark.slow
def test_the_defaults_learn_movielens(real_data, tmp_path):
    folder = real_data / "movielens-1m"
    files = {part: folder / f"{part}.parquet" for part in ("valid", "test")}
    results = train(folder / "train.parquet", tmp_path / "run", label="label", **files)["test"]
    assert results["auc"] >= 0.9 and results["calibration"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["criteo", "mlperf-dlrm"])
def test_a_criteo_recipe_trains_on_the_original_layout(name, real_data, tmp_path):
    small = {"width": 8, "layer_sizes": [16], "rank": 4}
    recipe = read_recipe(RECIPES / f"{name}.toml", {"model": small}).given()
    recipe["training"] = recipe.get("training", {}) | {"epochs": 1, "batch_size": 256}
    results = train(real_data / "criteo" / "train.tsv", tmp_path / "run", recipe=recipe)
    assert results["valid"]["auc"] > 0.6
