"""The settings that follow from the data's sizes, wherever a recipe is silent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Defaults:
    model: str
    options: dict[str, Any]
    width: int
    numeric_bins: int
    init_std: float
    batch_size: int
    epochs: int  # at most
    patience: int  # epochs with no better validation score before stopping
    table_optimizer: str
    table_lr: float
    table_weight_decay: float
    dense_optimizer: str
    dense_lr: float
    dense_weight_decay: float
    average: float  # decay a step of the weights' moving average, tables included; 0 for none


def choose_defaults(
    rows: int, table_rows: Sequence[int], dense_width: int, labels: int, model: str | None = None
) -> Defaults:
    """Settings for `rows` training rows; `table_rows` has one entry for each sparse feature."""
    model = model or ("mmoe" if labels > 1 else "deepfm")
    batch_size = min(max(2 ** round(math.log2(max(rows, 1) / 128)), 16), 4096)
    steps = math.ceil(rows / batch_size)
    return Defaults(
        model=model,
        options={} if ":" in model else {"layer_sizes": [128, 64], "dropout": 0.1},
        width=16,
        numeric_bins=0,
        init_std=0.01,
        batch_size=batch_size,
        epochs=30,
        patience=1 if steps > 100 else 3,
        table_optimizer="RowWiseAdagrad",
        table_lr=0.1,
        table_weight_decay=3e-5,
        dense_optimizer="AdamW",
        dense_lr=0.005,
        dense_weight_decay=0.0,
        average=1 - 1 / min(max(steps, 2), 1000),
    )
