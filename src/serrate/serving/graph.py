"""A stored model as a graph whose inputs and outputs are plain tensors. The inputs, in order:

dense            float32 [B, N]   the scaled numbers, if there are any
ids              int64   [S, B]   a row for each feature that has one id a record, if any
<list>.ids       int64   [V]      for each list feature: its bags, end to end,
<list>.weights   float32 [V]      only if it has weights
<list>.lengths   int64   [B]

The outputs are those of the model's spec: for a ranker, `scores` and `logits`, float32 [B, K].
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.errors import SerrateError
from serrate.export.examples import Example, Ragged
from serrate.export.formats import Names, writable_format
from serrate.export.module import write_graph
from serrate.export.tables import Singles, SplitFeatures, dynamic_ids
from serrate.models.base import Spec
from serrate.serving.stored import StoredModel
from serrate.sparse import JaggedTensor, KeyedJaggedTensor

_EXAMPLE_ROWS = 300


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

    def inputs(self, arrays: Arrays) -> list[Tensor]:
        dense, values, lengths, weights = arrays
        rows = len(dense)
        inputs: list[Any] = [dense] if self.dense_names else []
        if not self.lists:
            inputs += [values.reshape(-1, rows)] if self.singles else []
            return list(map(torch.from_numpy, inputs))
        lengths = lengths.reshape(-1, rows)
        bounds = [0, *lengths.sum(1).cumsum().tolist()]
        if self.singles:
            inputs.append(values[np.add.outer([bounds[key] for key in self.singles], range(rows))])
        for key, weighted in self.lists.items():
            parts: list[Any] = [values, weights] if weighted else [values]
            inputs += [*(part[bounds[key] : bounds[key + 1]] for part in parts), lengths[key]]
        return list(map(torch.from_numpy, inputs))

    def features(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, dict[str, JaggedTensor]]:
        """The way back from `inputs`, in operators that can be traced."""
        named = dict(zip(self.describe(), inputs, strict=True))
        rows = named["ids"].shape[1] if self.singles else inputs[-1].shape[0]
        features: dict[int, JaggedTensor] = {}
        if self.singles:
            ids, ones = named["ids"], named["ids"].new_ones(rows)
            features |= {key: Singles(ids, row, ones) for row, key in enumerate(self.singles)}
        for key in self.lists:
            name = self.keys[key]
            weights = named.get(f"{name}.weights")
            features[key] = JaggedTensor(named[f"{name}.ids"], weights, named[f"{name}.lengths"])
        dense = named["dense"] if self.dense_names else torch.zeros(rows, 0)
        return dense, {name: features[key] for key, name in enumerate(self.keys)}


class GraphModel(nn.Module):
    def __init__(self, model: nn.Module, spec: Spec, signature: Signature) -> None:
        super().__init__()
        self.model, self.spec, self.signature = model, spec, signature

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        dense, features = self.signature.features(inputs)
        # Outside a trace the model gets what it was trained on, as the check of a graph needs.
        join = SplitFeatures if torch.compiler.is_exporting() else KeyedJaggedTensor.from_jt_dict
        return self.spec.infer(self.model, dense, join(features))


def write_model_graph(
    stored: StoredModel, format: str, folder: Path, trust_code: bool
) -> dict[str, Any]:
    """Write and check the graph, and return its entry in the manifest."""
    if fields := stored.encoder.encode_arrays([]).fields:
        raise SerrateError(f"a graph has no input for {list(fields)}. Export without --format.")
    chosen, signature = writable_format(format), Signature.of(stored.encoder)
    module = GraphModel(stored.build(trust_code), stored.spec, signature)
    inputs, outputs = signature.describe(), tuple(stored.spec.outputs)
    names = Names(list(inputs), outputs)
    example = _example(stored, signature, dynamic_ids(module))
    write_graph(module, example, folder / chosen.file, chosen, names)
    return {"format": format, "file": chosen.file, "inputs": inputs, "outputs": outputs}


def _example(stored: StoredModel, signature: Signature, dynamic: dict[str, Tensor]) -> Example:
    """Random rows, with every kind of id. The first has only empty lists."""
    random, rows = np.random.default_rng(0), _EXAMPLE_ROWS
    lengths = np.ones((len(signature.keys), rows), np.int64)
    for key in signature.lists:
        lengths[key] = random.integers(0, 5, rows) * (np.arange(rows) > 0)
    sizes = {name: table.rows for table in stored.encoder.tables for name in table.features}
    limits = np.array([sizes[key] for key in signature.keys], np.int64).repeat(lengths.sum(1))
    dense = random.standard_normal((rows, len(signature.dense_names)), np.float32)
    weights = 2 * random.random(len(limits), np.float32)
    ids = random.integers(limits)
    for name, part in zip(signature.keys, np.split(ids, lengths.sum(1).cumsum()), strict=False):
        if name in dynamic:  # Among 2^62 raw ids, a random one is never known.
            part[:] = np.resize(dynamic[name].numpy(), len(part))
    inputs = signature.inputs(Arrays(dense, ids, lengths.ravel(), weights))
    places = {name: place for place, name in enumerate(signature.describe())}
    axes = {places[name]: axis for axis, name in enumerate(["dense", "ids"]) if name in places}
    ragged = []
    for key in signature.lists:
        first, last = (places[f"{signature.keys[key]}.{part}"] for part in ("ids", "lengths"))
        ragged.append(Ragged(list(range(first, last)), inputs[last], lengths=last))
    return Example(tuple(inputs), rows, axes, ragged)
