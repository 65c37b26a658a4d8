"""A recommender as one graph, for other runtimes. Serrate itself goes on using the weights.

history.items    int64   [V]   places in the "items" of `ids.json`: each row's last, oldest first
history.times    float64 [V]   seconds, or NaN
history.lengths  int64   [B]
time             float64 [B]   of the request, or NaN
user             int64   [B]   only if users have features: places in "users", or one past them

The output is `scores`, float32 [B, items]: the model's own, with no blend and no filter.
"""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from serrate.export.examples import Example, Ragged
from serrate.export.formats import Names, writable_format
from serrate.export.module import write_graph
from serrate.objectives.retrieval.sequences import context_of, describe_ids, describe_users
from serrate.objectives.routes import Runner
from serrate.sparse import JaggedTensor

_INPUTS = {
    "history.items": {"type": "int64", "shape": ["V"]},
    "history.times": {"type": "float64", "shape": ["V"]},
    "history.lengths": {"type": "int64", "shape": ["B"]},
    "time": {"type": "float64", "shape": ["B"]},
    "user": {"type": "int64", "shape": ["B"]},
}


class _Scores(nn.Module):
    """The towers' results are constants."""

    def __init__(self, model: Any, vectors: Tensor, users: Tensor | None) -> None:
        super().__init__()
        self.encoder, self.queries = model.encoder, model.queries
        self.vectors, self.keys = nn.Buffer(vectors), nn.Buffer(model.keys(vectors).clone())
        self.users = None if users is None else nn.Buffer(users)

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        items, times, lengths, time, *user = inputs
        events = JaggedTensor(self.vectors.index_select(0, items), lengths=lengths)
        states = self.encoder(events, times, time)
        states = states if self.users is None else states + self.users.index_select(0, user[0])
        return (self.queries(states) @ self.keys.T,)


@torch.no_grad()
def write_list_graph(runner: Runner, format: str, folder: Path) -> dict[str, Any]:
    """Write and check the graph, and return its entry in the manifest."""
    model: Any = runner.module
    chosen, events = writable_format(format), context_of(runner.encoder)[1]
    (vectors,) = runner.outputs(describe_ids(runner.encoder, "items", events.items.texts))
    ids, users, known = {"items": events.items.texts.to_pylist()}, None, events.timeline.ids.texts
    if rows := describe_users(runner.encoder, pa.concat_arrays([known, pa.nulls(1, known.type)])):
        ids["users"] = known.to_pylist()
        users = model.user_vectors(rows.dense_features, rows.sparse_features)

    lengths, seconds = torch.tensor([3, 0, 5, 1]), 2e9 + 1e3 * torch.arange(9.0).double() ** 2
    time = torch.tensor([3e9, torch.nan, torch.nan, 2.1e9], dtype=torch.float64)
    inputs = torch.arange(9) % len(vectors), seconds, lengths, time, lengths % (len(known) + 1)
    described = dict([*_INPUTS.items()][: 4 + (users is not None)])
    axes = dict.fromkeys(range(3, len(described)), 0)
    example = Example(inputs[: len(described)], 4, axes, [Ragged([0, 1], lengths, lengths=2)])
    names = Names([*described], ["scores"])
    write_graph(_Scores(model, vectors, users), example, folder / chosen.file, chosen, names)
    (folder / "ids.json").write_text(json.dumps(ids), encoding="utf-8")
    return {"format": format, "file": chosen.file, "inputs": described, "outputs": ["scores"]}
