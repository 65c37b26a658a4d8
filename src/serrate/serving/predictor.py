"""Scores for raw records, from a run or an export."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serrate.data.encoder import Encoder
from serrate.models.ranking.spec import RankerSpec
from serrate.serving.deltas import apply_delta
from serrate.serving.scorers import scorer_for
from serrate.serving.sharing import encode_shared
from serrate.serving.stored import StoredModel
from serrate.sparse import Batch


class Predictor:
    """Encodes and scores records as training did. Any number of threads may share one.

    >>> predictor = Predictor.load("run")
    >>> predictor.predict([{"user": "ann", "item": 7, "tags": ["new", "red"]}])
    array([0.8312], dtype=float32)
    """

    def __init__(self, stored: StoredModel, trust_code: bool = False) -> None:
        self._trust_code = trust_code
        self._scorer = scorer_for(stored, trust_code)  # Read once a call, and replaced whole.
        self._applying = threading.Lock()

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, trust_code: bool = False) -> Self:
        """Open a run or an export. Its tables are mapped, not read.

        Without `trust_code`, nothing that the folder chooses is run: a pt2 or AOTInductor graph is
        passed over for the weights beside it, and a user's own class needs an ONNX graph.
        """
        return cls(StoredModel.open(folder), trust_code)

    @property
    def encoder(self) -> Encoder:
        return self._scorer.stored.encoder

    @property
    def spec(self) -> RankerSpec:
        return self._scorer.stored.spec

    @property
    def fingerprint(self) -> str:
        """Names the model in use. It changes with each delta."""
        return self._scorer.stored.fingerprint

    @property
    def format(self) -> str:
        """What does the scoring: "safetensors", which is Serrate's own kernels, or a graph."""
        return self._scorer.format

    def predict(self, rows: Any, *, shared: Mapping[str, Any] | None = None) -> NDArray[np.float32]:
        """Score a list of dicts, an Arrow table or a data frame: `[N]`, or `[N, K]` for K labels.

        `shared` holds fields that all rows have in common, such as one user's beside many items.
        They are encoded and looked up once.
        """
        scorer = self._scorer
        encoder = scorer.stored.encoder
        if shared:
            batches = encode_shared(encoder, rows, shared)
            return np.concatenate([scorer.scores(batch) for batch in batches])
        return scorer.scores(encoder.encode_arrays(rows))

    def scores(self, batch: Batch) -> NDArray[np.float32]:
        """As `predict`, for rows that this predictor's encoder has encoded."""
        return self._scorer.scores(batch)

    def logits(self, batch: Batch) -> Tensor:
        """The model's `[B, K]` outputs, before any sigmoid."""
        return self._scorer.outputs(batch)[1]

    def apply(self, delta: str | os.PathLike[str]) -> None:
        """Move to the model that `serrate export --since` described, or raise and stay as before.

        Each call in progress finishes on the model that it began with.
        """
        with self._applying:
            stored = apply_delta(self._scorer.stored, Path(delta))
            scorer = scorer_for(stored, self._trust_code)
            # A first score indexes the vocabularies, which no caller should have to wait for.
            scorer.scores(stored.encoder.encode_arrays([dict.fromkeys(stored.encoder.inputs)]))
            self._scorer = scorer
