"""The two ways in which encoded rows are scored: by the model itself, or by its graph."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.data.arrays import Arrays
from serrate.export.formats import FORMATS
from serrate.serving.graph import Signature
from serrate.serving.stored import StoredModel
from serrate.sparse import Batch
from serrate.storage import damaged

CHUNK_ROWS = 8192  # scored at a time, so that activations stay small whatever the input's size

Encoded = Arrays | Batch
Outputs = tuple[Tensor, Tensor]  # scores and logits, each [B, K]


class Scorer(ABC):
    """One version of a model, ready to run. It never changes, so threads may share it."""

    format: str

    def __init__(self, stored: StoredModel) -> None:
        self.stored = stored

    def scores(self, rows: Encoded) -> NDArray[np.float32]:
        scores = self.outputs(rows)[0].numpy()
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def outputs(self, rows: Encoded) -> Outputs:
        count = len(rows.dense) if isinstance(rows, Arrays) else len(rows)
        if not count:
            none = torch.zeros(0, len(self.stored.spec.labels))
            return none, none
        if count <= CHUNK_ROWS:
            return self._run(rows)
        batch, starts = self._as_batch(rows), range(0, count, CHUNK_ROWS)
        chunks = (batch.select_rows(slice(start, start + CHUNK_ROWS)) for start in starts)
        scores, logits = zip(*map(self._run, chunks), strict=True)
        return torch.cat(scores), torch.cat(logits)

    @abstractmethod
    def _run(self, rows: Encoded) -> Outputs: ...

    def _as_batch(self, rows: Encoded) -> Batch:
        return rows.to_batch(self.stored.encoder.keys) if isinstance(rows, Arrays) else rows


class ModelScorer(Scorer):
    format = "safetensors"

    def __init__(self, stored: StoredModel, trust_code: bool) -> None:
        super().__init__(stored)
        self._model = stored.build(trust_code)

    @torch.no_grad()
    def _run(self, rows: Encoded) -> Outputs:
        batch, spec = self._as_batch(rows), self.stored.spec
        features = batch.sparse_features
        # A user's class may read the features itself, and was trained on one bag a row.
        features = features.expanded() if spec.runs_user_code else features
        logits = self._model(batch.dense_features, features).float()
        return spec.scores(logits), logits


class GraphScorer(Scorer):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        assert stored.graph is not None
        self.format, folder = stored.graph
        self._signature = Signature.of(stored.encoder)
        path = folder / FORMATS[self.format].file
        try:
            self._graph = FORMATS[self.format].files().load(path)
        except Exception as error:  # Each runtime has errors of its own.
            raise damaged(
                path, f"or is for another machine or release: {error}", "export again"
            ) from error

    @cached_property
    def _weights(self) -> ModelScorer:
        return ModelScorer(self.stored, trust_code=False)

    def _run(self, rows: Encoded) -> Outputs:
        if isinstance(rows, Batch):
            # A graph takes one bag a row, and would look a shared one up for each.
            if (
                rows.sparse_features.inverse_indices_or_none()
                and not self.stored.spec.runs_user_code
            ):
                return self._weights.outputs(rows)
            features = rows.sparse_features.expanded().select_keys(self._signature.keys)
            weights = features.weights_or_none()
            parts = rows.dense_features, features.values().long(), features.lengths().long()
            dense, values, lengths = (part.numpy() for part in parts)
            rows = Arrays(dense, values, lengths, None if weights is None else weights.numpy())
        scores, logits = self._graph(self._signature.inputs(rows))
        return scores, logits


def scorer_for(stored: StoredModel, trust_code: bool) -> Scorer:
    """The graph, if there is one that can and may be run here. The weights give the same scores."""
    format = stored.graph and FORMATS.get(stored.graph[0])
    if format and format.can_load and (trust_code or not format.runs_code):
        return GraphScorer(stored)
    return ModelScorer(stored, trust_code)
