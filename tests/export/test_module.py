import shutil
from typing import NamedTuple

import pytest
import torch
from torch import nn, tensor

from serrate import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    SerrateError,
    quantize,
)
from serrate.embedding.dynamic.id_map import SortedIds
from serrate.export import export_module
from serrate.models import DLRM
from serrate.testing import ramp_

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: value.numpy() for name, value in inputs.items()})
    return [torch.from_numpy(output) for output in outputs]


def assert_standard_and_loop_free(path):
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    assert not {node.op_type for node in model.graph.node} & {"Loop", "Scan", "ScatterND"}


def test_an_image_model_is_exported_in_eval_mode_and_left_as_it_was(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)
    )
    path = export_module(model, torch.randn(1, 3, 8, 8), tmp_path / "images.onnx")
    assert model.training and model[1].num_batches_tracked == 0
    assert list(tmp_path.iterdir()) == [path]
    for size in (1, 2, 7):
        images = torch.randn(size, 3, 8, 8)
        torch.testing.assert_close(run_onnx(path, input=images)[0], model.eval()(images))


def test_a_sequence_first_model_takes_any_batch_and_any_length(tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 16).eval()
    hints = {"other": torch.randn(6, 2, 8), "batch_size": 3}
    path = export_module(model, torch.randn(10, 3, 8), tmp_path / "text.onnx", **hints)
    words = torch.randn(13, 7, 8)
    torch.testing.assert_close(run_onnx(path, src=words)[0], model(words))


@pytest.mark.parametrize("batch", [4, 1])
def test_a_batch_as_large_as_the_width_or_of_one_row_is_not_fixed(batch, tmp_path):
    model = nn.Linear(4, 4)
    path = export_module(model, (torch.randn(batch, 4),), tmp_path / "linear.pt2", "pt2")
    graph = torch.export.load(path).module()
    for size in (1, 2, 7):
        rows = torch.randn(size, 4)
        torch.testing.assert_close(graph(rows), model(rows))


def test_torchs_own_bags_and_repeats_become_a_graph_with_no_loop(tmp_path):
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.EmbeddingBag(9, 4, padding_idx=2, include_last_offset=True)
            self.max = nn.EmbeddingBag(9, 4, mode="max", include_last_offset=True)

        def forward(self, ids, offsets):
            pooled = self.mean(ids, offsets) + self.max(ids, offsets)
            return pooled, pooled.repeat_interleave(offsets.diff(), 0, output_size=ids.shape[0])

    model, example = Bags(), (torch.arange(5), tensor([0, 2, 2, 5]))
    path = export_module(model, example, tmp_path / "bags.onnx", batch_size=3)
    assert_standard_and_loop_free(path)
    inputs = {"ids": tensor([2, 8, 8, 1, 2, 3]), "offsets": tensor([0, 0, 1, 5, 6, 6])}
    torch.testing.assert_close(run_onnx(path, **inputs), list(model(**inputs)))


def test_weighted_bags_give_the_worked_answer_in_every_precision(tmp_path):
    class Precisions(nn.Module):
        def __init__(self):
            super().__init__()
            plain = ramp_(EmbeddingBagCollection([EmbeddingBagConfig(10, 3, "a")], True))
            self.each = nn.ModuleList([plain, *(quantize(plain, bits) for bits in (16, 8, 4, 2))])

        def forward(self, features):
            return torch.cat([tables(features).values() for tables in self.each], 1)

    def run(ids, weights, lengths):
        parts = {
            "values": tensor(ids).long(),
            "weights": tensor(weights),
            "lengths": tensor(lengths),
        }
        return run_onnx(path, **{f"features.{name}": part for name, part in parts.items()})[0]

    example = KeyedJaggedTensor(["a"], tensor([3]), tensor([0.5]), tensor([1]))
    path = export_module(Precisions(), example, tmp_path / "ramp.onnx")
    assert_standard_and_loop_free(path)
    assert run([1, 2], [10.0, 100.0], [0, 2, 0]).tolist() == [[0] * 15, [210] * 15, [0] * 15]
    assert run([], [], [0]).tolist() == [[0] * 15]
    for outside in (10, -1):
        with pytest.raises(Exception, match="out of data bounds"):
            run([outside], [1.0], [1])


@pytest.mark.parametrize("bits", [32, 8])
def test_dynamic_ids_keep_their_rows_and_unknown_ones_read_as_zeros(bits, tmp_path):
    known = [5, 5 + 2**32, 2**63 - 1, -(2**63), 2**24 + 1]
    tables = EmbeddingBagCollection([EmbeddingBagConfig(8, 4, "a", dynamic=DynamicIds())])
    example = KeyedJaggedTensor.from_rows([{"a": id} for id in known])
    rows = tables(example).values().detach()
    tables = tables if bits == 32 else quantize(tables, bits)
    path = export_module(tables, example, tmp_path / "dynamic.onnx")
    assert_standard_and_loop_free(path)
    ids = tensor([*known, 2**24, 0])
    inputs = {"features.values": ids, "features.lengths": torch.ones(7, dtype=torch.int32)}
    (found,) = run_onnx(path, **inputs)
    assert len(rows.unique(dim=0)) == 5 and not found[5:].any()
    torch.testing.assert_close(found[:5], rows, rtol=0, atol=2.0**-bits)


@pytest.mark.parametrize("fault", ["loses known ids", "finds unknown ids"])
def test_the_check_meets_both_kinds_of_id_whatever_the_example_holds(fault, monkeypatch, tmp_path):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(8, 4, "a", dynamic=DynamicIds())])
    tables(KeyedJaggedTensor.from_rows([{"a": 2**50}]))
    row, harmless = {"loses known ids": (-1, 7), "finds unknown ids": (0, 2**50)}[fault]
    monkeypatch.setattr(SortedIds, "forward", lambda _, ids: torch.full_like(ids, row))
    example = KeyedJaggedTensor.from_rows([{"a": harmless}] * 2)
    with pytest.raises(SerrateError, match="differs from the module at known and unknown ids"):
        export_module(tables, example, tmp_path / "dynamic.pt2", "pt2")


def test_keys_in_any_order_read_their_own_tables_and_never_a_neighbours(tmp_path):
    configs = [
        EmbeddingBagConfig(9, 4, "c"),
        EmbeddingBagConfig(7, 4, "b", pooling="mean"),
        EmbeddingBagConfig(9, 8, "wide", feature_names=["b"]),
    ]
    tables = ramp_(EmbeddingBagCollection(configs))
    example = KeyedJaggedTensor.from_rows([{"unread": 99, "b": [1, 2], "c": 3}])
    graph = torch.export.load(export_module(tables, example, tmp_path / "m.pt2", "pt2")).module()
    rows = [{"unread": [], "b": [6, 2], "c": [8, 8]}, {"unread": [-4, 50], "b": [], "c": 1}]
    pooled = graph(KeyedJaggedTensor.from_rows(rows)).values()
    assert pooled.tolist() == [[16] * 4 + [4] * 4 + [8] * 8, [1] * 4 + [0] * 12]
    with pytest.raises(IndexError):
        graph(KeyedJaggedTensor.from_rows([{"unread": 0, "b": 0, "c": 9}]))


def test_a_model_may_score_against_a_tables_whole_weight(tmp_path):
    class NextItem(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = ramp_(EmbeddingCollection([EmbeddingConfig(3, 4, "a")]))

        def forward(self, features):
            return self.items(features)["a"].values() @ self.items.embeddings["a"].weight.T

    features = KeyedJaggedTensor.from_rows([{"a": [1, 2]}])
    graph = torch.export.load(export_module(NextItem(), features, tmp_path / "m.pt2", "pt2"))
    assert graph.module()(features).tolist() == [[0, 4, 8], [0, 8, 16]]


def test_a_pt2_file_holds_neither_what_its_weights_view_nor_a_class_nor_a_path(tmp_path):
    class Result(NamedTuple):
        doubled: torch.Tensor

    memory = torch.full((1 << 20,), 2.0)
    model = Forward(lambda x: Result(x * model.two))
    model.register_buffer("two", memory[-1:])
    model.register_buffer("none", memory[5:5])
    path = export_module(model, torch.ones(3, 2), tmp_path / "m.pt2", "pt2")
    assert path.stat().st_size < 100_000 and b"test_module.py" not in path.read_bytes()
    assert torch.export.load(path).module()(torch.ones(1, 2))[0].tolist() == [[2, 2]]


@pytest.mark.slow
def test_a_compiled_dlrm_takes_keyed_jagged_tensors_of_any_size(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("AOTInductor needs a C++ compiler")

    def batch(*rows):
        return torch.randn(len(rows), 4), KeyedJaggedTensor.from_rows(rows)

    tables = [EmbeddingBagConfig(9, 4, "a"), EmbeddingBagConfig(9, 4, "b", pooling="mean")]
    model = DLRM(EmbeddingBagCollection(tables), 4, [4], [4, 1])
    path = export_module(model, batch(*[{"a": 1, "b": [2, 3]}] * 4), tmp_path / "m.pt2", "aoti")
    graph = torch._inductor.aoti_load_package(path)
    for size in (1, 2, 7):
        inputs = batch(*[{"a": list(range(row)), "b": [8] * (row % 3)} for row in range(size)])
        torch.testing.assert_close(graph(*inputs), model(*inputs))


class Forward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + torch.rand_like(x), "differs from the module at batch 1"),
        (lambda x: x if x.sum() > 0 else -x, "cannot be exported"),
        (lambda x: x.view(3, 2), "fails at batch 1"),
    ],
)
def test_a_graph_that_would_be_wrong_is_not_written(function, message, tmp_path):
    path = tmp_path / "model.pt2"
    path.write_text("the last good one")
    with pytest.raises(SerrateError, match=message):
        export_module(Forward(function), torch.ones(3, 2), path, "pt2")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "the last good one"


def test_an_unknown_format_lists_the_known_ones(tmp_path):
    with pytest.raises(SerrateError, match="pt2, onnx, aoti"):
        export_module(nn.ReLU(), torch.ones(2), tmp_path / "model", "tflite")
