"""A stored model, traced and written as a graph with the inputs of its `Signature`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from serrate.errors import SerrateError
from serrate.export.examples import Example, Ragged
from serrate.export.formats import Names, writable_format
from serrate.export.module import write_graph
from serrate.export.tables import Singles, SplitFeatures, dynamic_ids
from serrate.models.base import Spec
from serrate.serving.signature import Signature, random_rows
from serrate.serving.stored import StoredModel
from serrate.sparse import JaggedTensor, KeyedJaggedTensor

_EXAMPLE_ROWS = 300


class GraphModel(nn.Module):
    def __init__(self, model: nn.Module, spec: Spec, signature: Signature) -> None:
        super().__init__()
        self.model, self.spec, self.signature = model, spec, signature

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        dense, features = self._features(inputs)
        # Outside a trace the model gets what it was trained on, as the check of a graph needs.
        join = SplitFeatures if torch.compiler.is_exporting() else KeyedJaggedTensor.from_jt_dict
        return self.spec.infer(self.model, dense, join(features))

    def _features(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, dict[str, JaggedTensor]]:
        """The way back from `Signature.inputs`, in operators that can be traced."""
        signature = self.signature
        named = dict(zip(signature.describe(), inputs, strict=True))
        rows = named["ids"].shape[1] if signature.singles else inputs[-1].shape[0]
        features: dict[int, JaggedTensor] = {}
        if signature.singles:
            ids, ones = named["ids"], named["ids"].new_ones(rows)
            features |= {key: Singles(ids, row, ones) for row, key in enumerate(signature.singles)}
        for key in signature.lists:
            name = signature.keys[key]
            weights = named.get(f"{name}.weights")
            features[key] = JaggedTensor(named[f"{name}.ids"], weights, named[f"{name}.lengths"])
        dense = named["dense"] if signature.dense_names else torch.zeros(rows, 0)
        return dense, {name: features[key] for key, name in enumerate(signature.keys)}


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
    rows = _EXAMPLE_ROWS
    inputs = list(
        map(torch.from_numpy, signature.inputs(random_rows(stored.encoder, rows, dynamic)))
    )
    places = {name: place for place, name in enumerate(signature.describe())}
    axes = {places[name]: axis for axis, name in enumerate(["dense", "ids"]) if name in places}
    ragged = []
    for key in signature.lists:
        first, last = (places[f"{signature.keys[key]}.{part}"] for part in ("ids", "lengths"))
        ragged.append(Ragged(list(range(first, last)), inputs[last], lengths=last))
    return Example(tuple(inputs), rows, axes, ragged)
