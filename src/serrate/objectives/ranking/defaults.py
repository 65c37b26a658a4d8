"""A ranker's settings that follow from the data, wherever a recipe is silent.

The regularisers are fixed against the loss summed over all rows, as a prior would be. They rule a
small data set and fade on a large one, so the same constants serve both.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from serrate.data.features.history import History

if TYPE_CHECKING:
    from serrate.data.cache.dataset import Dataset
    from serrate.recipe import Named, Recipe


class Size(NamedTuple):
    """What suits a data set with fewer than `rows` training rows."""

    rows: float
    steps: int  # an epoch, as far as the batch size allows
    width: int
    layer_sizes: list[int]
    dropout: float
    penalty: float  # on half the dense weights' sum of squares; twice this on the tables'
    dense_lr: float


SIZES = (
    TINY := Size(1_000, 4, 16, [128, 64], 0.5, 7, 0.005),
    SMALL := Size(100_000, 40, 16, [128, 64], 0.3, 2, 0.005),
    Size(5_000_000, 100, 16, [128, 64], 0.1, 2, 0.01),
    Size(math.inf, 100, 32, [256, 128], 0.0, 2, 0.002),
)
_FAMILIAR = 20  # training rows for each table row, from which pairs of ids can be learned


def ranker_defaults(
    recipe: Recipe, train: Dataset, earlier_batch_size: int | None
) -> dict[str, Any]:
    rows, encoder = len(train), train.encoder
    size = next(size for size in SIZES if rows < size.rows)
    familiar = rows >= max(SMALL.rows, _FAMILIAR * sum(table.rows for table in encoder.tables))

    name = recipe.model.name or ("mmoe" if len(encoder.labels) > 1 else "deepfm")
    deepfm = name.lower() == "deepfm"
    numbers = len(encoder.dense_names) - encoder.vector_width
    bins = _within(min(math.sqrt(rows) / 4, 2048 / max(numbers, 1)), 2, 48)
    # Wider rows tell more pairs apart, and cost little where the features are few.
    width = 32 if familiar and len(encoder.keys) <= 16 else size.width
    model = {"name": name, "width": width, "init_std": 0.01, "numeric_bins": bins}
    if ":" not in name:
        model |= {"layer_sizes": size.layer_sizes, "dropout": size.dropout}
    if name.lower() == "din" and encoder.context and (lists := encoder.schema.of(History)):
        model |= {"target": encoder.context.keys["item"], "history": lists[-1].name}
    if deepfm and familiar:
        model["pair_weight"] = 2.5
    if deepfm and (histories := encoder.schema.of(History)):
        model["pairs_only"] = [history.name for history in histories]

    # A few dozen held-out rows pick an epoch almost at random. DeepFM's penalty is enough without.
    fixed_length = rows < (TINY.rows if deepfm else 200)
    training = _training(recipe, rows, size, fixed_length, earlier_batch_size)
    step_rows = min(training["batch_size"] * recipe.training.accumulate, rows)
    unit = _mean_weight(train) / len(encoder.labels)  # of one label of one row, in the summed loss
    # The full penalty would flatten even a strong signal in a hundred rows.
    dense_decay = min(size.penalty, math.cbrt(rows)) * unit / rows
    if not deepfm:  # With no linear terms, a deep model would be pressed to a constant.
        dense_decay /= 6
    table_decay = 2 * dense_decay
    if familiar:  # Pairs need a penalty that grows with an id's sightings, as their evidence does.
        evidence = min(y.std**2 if y.kind == "binary" else 0.25 for y in encoder.labels)
        table_decay += evidence * unit / step_rows
    # Until a row's gradients outgrow `eps`, it moves in proportion to them. Without that, an id
    # seen once would take as long a step as one seen a thousand times.
    eps = (1 if deepfm and not familiar else 0.3) * unit / step_rows
    asked = recipe.optimizer
    optimizers = {
        "tables": _rule(asked.tables, "RowWiseAdagrad", lr=0.1, eps=eps, weight_decay=table_decay),
        "dense": _rule(asked.dense, "Adam", lr=size.dense_lr, weight_decay=dense_decay),
    }
    return {"model": model, "training": training, "optimizer": optimizers}


def _training(
    recipe: Recipe, rows: int, size: Size, fixed_length: bool, earlier_batch_size: int | None
) -> dict[str, Any]:
    usual = math.ceil(rows / size.steps)
    if size is not TINY:
        usual = _within(2 ** round(math.log2(usual)), 64, 4096)
    batch_size = recipe.training.batch_size or max(usual, earlier_batch_size or 1)
    steps = math.ceil(rows / (batch_size * recipe.training.accumulate))
    # A network can stall for some hundred steps before it finds how two columns interact.
    epochs, patience = _within(1500 / steps, 10, 60), _within(300 / steps, 1, 15)
    if earlier_batch_size:  # Each pass over one day pulls the shared rows from the days before.
        epochs = _within(100 / steps, 3, 60)
    elif fixed_length:
        epochs, patience = 40, 0
    # An average is a second copy of each table, and in memory.
    cached = recipe.training.cache_folder or any(t.cache_rows for t in recipe.tables.values())
    return {
        "seed": recipe.training.seed,
        "batch_size": batch_size,
        "epochs": epochs,
        "metric": "loss",
        "patience": patience,
        "average": 0.0 if cached else round(1 - 1 / _within(0.7 * steps, 30, 1000), 4),
    }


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
