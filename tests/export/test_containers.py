from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from serrate import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from serrate.export import export_module, graph_inputs
from serrate.export.formats import FORMATS
from serrate.torch_private import pytree


@dataclass(frozen=True)
class Context:
    dense: torch.Tensor
    absent: torch.Tensor | None = None
    scale: float = field(default=2.0, init=False)

    def __post_init__(self):
        assert self.dense.dim() == 2


@dataclass
class Request:
    context: Context
    features: object


@dataclass
class Answer:
    scores: torch.Tensor


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        configs = [EmbeddingBagConfig(9, 2, name) for name in ("a", "b")]
        self.tables = EmbeddingBagCollection(configs, is_weighted=True)

    def forward(self, request):
        pooled = self.tables(request.features).values()
        return Answer(pooled * request.context.dense * request.context.scale)


def request(rows, convert):
    lengths = torch.arange(1, 2 * rows + 1) % 3
    ids = torch.randint(9, [int(lengths.sum())])
    features = KeyedJaggedTensor(["a", "b"], ids, torch.rand(len(ids)), lengths)
    return Request(Context(torch.randn(rows, 4)), convert(features))


def test_dataclasses_go_in_as_they_are_and_come_out_as_dictionaries(tmp_path):
    model, later = Scorer(), request(7, lambda features: features)
    path = export_module(model, request(4, lambda features: features), tmp_path / "a.pt2", "pt2")
    found = torch.export.load(path).module()(later)
    torch.testing.assert_close(found, {"scores": model(later).scores})


@pytest.mark.parametrize("format", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_a_tensordict_of_nested_tensors_is_exported_for_any_batch(format, tmp_path):
    pytest.importorskip("tensordict")
    model, convert = Scorer(), KeyedJaggedTensor.to_tensordict
    path = export_module(model, request(4, convert), tmp_path / f"a.{format}", format)
    graph = FORMATS[format].files().load(path)
    for later in (request(1, convert), request(9, convert)):
        (found,) = graph(pytree.tree_leaves(graph_inputs(later)))
        torch.testing.assert_close(found, model(later).scores)


def test_the_module_is_given_a_tensordict_and_may_return_one(tmp_path):
    tensordict = pytest.importorskip("tensordict")

    class Mean(nn.Module):
        def forward(self, batch):
            mean = batch["user", "age"].sum() / batch.batch_size[0]
            return batch.select("x").set("y", batch.get("x") + mean)

    def batch(rows):
        parts = {"x": torch.randn(rows, 3), "user": {"age": torch.rand(rows)}}
        return tensordict.TensorDict(parts, batch_size=[rows])

    graph = torch.export.load(export_module(Mean(), batch(3), tmp_path / "a.pt2", "pt2")).module()
    later = batch(5)
    torch.testing.assert_close(graph(later.to_dict()), Mean()(later).to_dict())
