"""Scores for raw records, from a run or an export."""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.data.values.frames import as_arrow, is_frame
from serrate.errors import SerrateError
from serrate.models.ranking.spec import RankerSpec
from serrate.objectives.ranking.predict import PREDICT, scores_of
from serrate.serving.served import ServedModel
from serrate.serving.stored import StoredModel
from serrate.sparse import Batch


class Predictor(ServedModel):
    """Encodes and scores records as training did. Any number of threads may share one.

    >>> predictor = Predictor.load("run")
    >>> predictor.predict([{"user": "ann", "item": 7, "tags": ["new", "red"]}])
    array([0.8312], dtype=float32)
    """

    def __init__(self, stored: StoredModel, trust_code: bool = False, device: str = "cpu") -> None:
        if not isinstance(stored.spec, RankerSpec):
            raise SerrateError(
                f"this model was trained for {stored.spec.objective}, and only a ranker scores"
                " rows. Train one with --label."
            )
        super().__init__(stored, trust_code, device)
        self.absent = Counter[str]()
        """For each column that may be absent, the rows that `predict` has scored without it."""
        self._counting = threading.Lock()

    def predict(self, rows: Any, *, shared: Mapping[str, Any] | None = None) -> NDArray[np.float32]:
        """Score a list of dicts, an Arrow table or a data frame: `[N]`, or `[N, K]` for K labels.

        `shared` holds fields that all rows have in common, such as one user's beside many items.
        They are encoded and looked up once.
        """
        rows = as_arrow(rows) if not isinstance(rows, list) and is_frame(rows) else rows
        scores = PREDICT.answer(self.runner, rows, shared)
        if absent := self.encoder.parser.count_absent(rows, shared):
            with self._counting:
                self.absent.update(absent)
        return scores

    def scores(self, batch: Batch) -> NDArray[np.float32]:
        """As `predict`, for rows that this predictor's encoder has encoded."""
        return scores_of(self.runner, batch)

    def logits(self, batch: Batch) -> Tensor:
        """The model's `[B, K]` outputs, before any sigmoid."""
        return torch.from_numpy(self.runner.answers(batch)[1])
