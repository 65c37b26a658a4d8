"""The inputs of a stored model's graph, which are plain tensors. In order:

dense            float32 [B, N]   the scaled numbers, if there are any
ids              int64   [S, B]   a row for each feature that has one id a record, if any
<list>.ids       int64   [V]      for each list feature: its bags, end to end,
<list>.weights   float32 [V]      only if it has weights
<list>.lengths   int64   [B]

The outputs are those of the model's spec: for a ranker, `scores` and `logits`, float32 [B, K].
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder


@dataclass(frozen=True)
class Signature:
    keys: list[str]
    dense_names: list[str]
    singles: list[int]  # positions among the keys
    lists: dict[int, bool]  # likewise, with whether each has weights

    @staticmethod
    def of(encoder: Encoder) -> "Signature":
        features = list(enumerate(encoder.sparse))
        return Signature(
            list(encoder.keys),
            list(encoder.dense_names),
            [key for key, feature in features if feature.kind != "list"],
            {key: feature.weighted for key, feature in features if feature.kind == "list"},
        )

    def describe(self) -> dict[str, dict[str, Any]]:
        """Each input, in order, as the manifest has it."""
        inputs: dict[str, dict[str, Any]] = {}
        if names := self.dense_names:
            inputs["dense"] = {"type": "float32", "shape": ["B", len(names)], "features": names}
        if names := [self.keys[key] for key in self.singles]:
            inputs["ids"] = {"type": "int64", "shape": [len(names), "B"], "features": names}
        for key, weighted in self.lists.items():
            inputs[f"{self.keys[key]}.ids"] = {"type": "int64", "shape": [f"V{key}"]}
            if weighted:
                inputs[f"{self.keys[key]}.weights"] = {"type": "float32", "shape": [f"V{key}"]}
            inputs[f"{self.keys[key]}.lengths"] = {"type": "int64", "shape": ["B"]}
        return inputs

    def inputs(self, arrays: Arrays) -> list[NDArray[Any]]:
        dense, values, lengths, weights = arrays
        rows = len(dense)
        inputs: list[Any] = [dense] if self.dense_names else []
        if not self.lists:
            inputs += [values.reshape(-1, rows)] if self.singles else []
            return inputs
        lengths = lengths.reshape(-1, rows)
        bounds = [0, *lengths.sum(1).cumsum().tolist()]
        if self.singles:
            inputs.append(values[np.add.outer([bounds[key] for key in self.singles], range(rows))])
        for key, weighted in self.lists.items():
            parts: list[Any] = [values, weights] if weighted else [values]
            inputs += [*(part[bounds[key] : bounds[key + 1]] for part in parts), lengths[key]]
        return inputs


def random_rows(encoder: Encoder, rows: int, dynamic: Mapping[str, Any]) -> Arrays:
    """With every kind of id, and those given for `dynamic` tables. The first has empty lists."""
    random, signature = np.random.default_rng(0), Signature.of(encoder)
    lengths = np.ones((len(signature.keys), rows), np.int64)
    for key in signature.lists:
        lengths[key] = random.integers(0, 5, rows) * (np.arange(rows) > 0)
    sizes = {name: table.rows for table in encoder.tables for name in table.features}
    limits = np.array([sizes[key] for key in signature.keys], np.int64).repeat(lengths.sum(1))
    dense = random.standard_normal((rows, len(signature.dense_names)), np.float32)
    weights = 2 * random.random(len(limits), np.float32)
    ids = random.integers(limits)
    for name, part in zip(signature.keys, np.split(ids, lengths.sum(1).cumsum()), strict=False):
        if name in dynamic:  # Among 2^62 raw ids, a random one is never known.
            part[:] = np.resize(dynamic[name].numpy(), len(part))
    return Arrays(dense, ids, lengths.ravel(), weights)
