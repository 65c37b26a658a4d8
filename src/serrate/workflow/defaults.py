"""The settings that follow from the data, wherever a recipe is silent.

The regularisers are fixed against the loss summed over all rows, as a prior would be. They rule a
small data set and fade on a large one, so the same constants serve both.
"""

import math
from typing import Any, NamedTuple

from serrate.data.dataset import Dataset
from serrate.workflow.recipe import Named, Recipe, overlay, parse_recipe


class Size(NamedTuple):
    """What suits a data set with fewer than `rows` training rows."""

    rows: float
    width: int
    layer_sizes: list[int]
    dropout: float
    penalty: float  # on half the dense weights' sum of squares; twice this on the tables'
    dense_lr: float


SIZES = (
    TINY := Size(1_000, 16, [128, 64], 0.3, 5, 0.005),
    Size(100_000, 16, [128, 64], 0.3, 2, 0.005),
    Size(5_000_000, 16, [128, 64], 0.1, 2, 0.005),
    Size(math.inf, 32, [256, 128], 0.0, 2, 0.002),
)


def fill_defaults(recipe: Recipe, train: Dataset, earlier_batch_size: int | None = None) -> Recipe:
    """`earlier_batch_size` is that of the run which this one continues, if any."""
    rows, encoder = len(train), train.encoder
    size = next(size for size in SIZES if rows < size.rows)
    name = recipe.model.name or ("mmoe" if len(encoder.labels) > 1 else "deepfm")
    # A few dozen held-out rows would pick an epoch at random, so a tiny run has a fixed length.
    fixed = size is TINY and earlier_batch_size is None
    usual = math.ceil(rows / 4) if fixed else _within(2 ** round(math.log2(rows / 40)), 64, 4096)
    batch_size = recipe.training.batch_size or max(usual, earlier_batch_size or 1)
    step_rows = min(batch_size * recipe.training.accumulate, rows)
    steps = math.ceil(rows / step_rows)

    bins = min(math.sqrt(rows) / 4, 2048 / max(len(encoder.dense_names), 1))
    model = {"name": name, "width": size.width, "init_std": 0.01}
    model["numeric_bins"] = _within(bins, 2, 48)
    if ":" not in name:
        model |= {"layer_sizes": size.layer_sizes, "dropout": size.dropout}
    training = {
        "seed": recipe.training.seed,
        "batch_size": batch_size,
        "epochs": 40 if fixed else _within(1500 / steps, 10, 60),
        "metric": "loss",
        # A network can stall for some hundred steps before it finds how two columns interact.
        "patience": 0 if fixed else _within(300 / steps, 1, 15),
        "average": round(1 - 1 / _within(0.7 * steps, 30, 1000), 4),
    }

    unit = _mean_weight(train) / len(encoder.labels)  # of one label of one row, in the summed loss
    decay = size.penalty * unit / rows
    # Until a row's gradients outgrow `eps`, it moves in proportion to them. Without that, an id
    # seen once would take as long a step as one seen a thousand times.
    eps = (1 if name.lower() == "deepfm" else 0.2) * unit / step_rows
    asked = recipe.optimizer
    optimizers = {
        "tables": _rule(asked.tables, "RowWiseAdagrad", lr=0.1, eps=eps, weight_decay=2 * decay),
        "dense": _rule(asked.dense, "Adam", lr=size.dense_lr, weight_decay=decay),
    }
    defaults = {"model": model, "training": training, "optimizer": optimizers}
    return parse_recipe(overlay(defaults, recipe.given()), "the recipe")


def _rule(asked: Named, name: str, **settings: float) -> dict[str, Any]:
    """A rate that suits one rule can be a hundred times too high for another, which gets none."""
    if (asked.name or name).lower() != name.lower():
        return {}
    return {"name": name} | {key: float(f"{value:.3g}") for key, value in settings.items()}


def _mean_weight(train: Dataset) -> float:
    _, targets = train.sample(10_000)
    return 1.0 if targets.weights is None else float(targets.weights.mean()) or 1.0


def _within(value: float, least: int, most: int) -> int:
    return min(max(round(value), least), most)
