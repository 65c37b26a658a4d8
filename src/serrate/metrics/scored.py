"""What a model hands to the metrics for one batch."""

from typing import NamedTuple

from torch import Tensor


class Scored(NamedTuple):
    """The predictions for B rows and K tasks, beside the truth.

    `logits` is [B, K] or [B], before any sigmoid; in a regression it is the prediction.
    `labels` has as many elements. `weights` [B] weighs the rows, and `groups` (int64 [B]) says
    which rows the grouped metrics compare with each other.
    """

    logits: Tensor
    labels: Tensor
    weights: Tensor | None = None
    groups: Tensor | None = None
