"""Each model against its formula, and under everything that a model must survive."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from serrate import (
    Batch,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    SerrateError,
    quantize,
)
from serrate.models import DLRM, DLRM_DCN, MLP, DCNv2, DeepFM, FinalMLP, MMoE, WithLoss
from serrate.models.base import TableSpec
from serrate.models.ranking.adapted import Curves
from serrate.models.ranking.spec import MODELS, LabelSpec, RankerSpec, build_model
from serrate.optim import Adam
from serrate.testing import Workload

TABLES = [TableSpec("user", 9, 8, ["user"]), TableSpec("item", 9, 8, ["item", "seen"])]
LABELS = [LabelSpec("click"), LabelSpec("price", "regression", 1000.0, 50.0)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spec_of(name, tables=TABLES, dense_width=2, **options):
    if name == "din":
        options |= {"target": "item", "history": "seen"}
    options = {"layer_sizes": [32, 16], **options}
    return RankerSpec(name, tables, dense_width, LABELS, options, numeric_bins=4, init_std=0.3)


def batch_of(rows):
    """The click needs both the user and the item; the price follows a number."""
    user, item = torch.randint(9, (2, rows))
    lengths = torch.cat([torch.ones(2 * rows, dtype=torch.int64), torch.randint(4, (rows,))])
    ids = torch.cat([user, item, torch.randint(9, (int(lengths[2 * rows :].sum()),))])
    dense = torch.randn(rows, 2)
    labels = torch.stack([(user + item) % 2, 1000 + 50 * dense[:, 0]], 1)
    return Batch(dense, KeyedJaggedTensor(["user", "item", "seen"], ids, lengths=lengths), labels)


def logits_of(model, batch):
    return model(batch.dense_features, batch.sparse_features)


def small(model_class, *arguments, **options):
    """A model, its inputs, and its pooled embeddings followed by the numbers."""
    workload = Workload(3, 10, 4, 5, bag=2, poisson=True)
    tables = EmbeddingBagCollection(workload.configs())
    inputs = torch.randn(5, 2), workload.requests(1)[0]
    model = model_class(tables, 2, *arguments, **options)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model, inputs, torch.cat([tables(inputs[1]).values(), inputs[0]], 1)


@pytest.mark.parametrize("cross", [(), (2, 4)])
def test_dlrm_loads_torchrecs_weights_and_gives_its_logits_and_gradients(cross):
    torchrec = pytest.importorskip("torchrec")
    from torchrec.models import dlrm

    workload, shape = Workload(12, 20, 16, 200, bag=2, poisson=True), (13, [128, 16], [64, 32, 1])
    configs = [
        torchrec.EmbeddingBagConfig(20, 16, f"t{i}", feature_names=[f"f{i}"]) for i in range(12)
    ]
    tables = torchrec.EmbeddingBagCollection(configs), EmbeddingBagCollection(workload.configs())
    theirs = (dlrm.DLRM_DCN if cross else dlrm.DLRM)(tables[0], *shape, *cross)
    ours = (DLRM_DCN if cross else DLRM)(tables[1], *shape, *cross)
    ours.load_state_dict(theirs.state_dict())
    dense, ids = torch.randn(200, 13), workload.requests(1)[0]
    their_ids = torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), lengths=ids.lengths())
    results = []
    for model, features in (ours, ids), (theirs, their_ids):
        logits = model(dense, features)
        logits.sum().backward()
        results.append({k: w.grad.to_dense() for k, w in model.named_parameters()} | {"": logits})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_deepfm_adds_every_pairs_dot_product_to_its_linear_and_deep_parts():
    model, inputs, x = small(DeepFM, layer_sizes=[6])
    torch.nn.init.ones_(model.pair_weight)
    a, b, c = x[:, :12].split(4, 1)
    pairs = (a * b + a * c + b * c).sum(1, keepdim=True)
    linear = 2 * (a + b + c)[:, :1] + x[:, 12:] @ model.linear.weight.T
    x[:, :12:4] = 0  # The MLP is not shown the linear terms.
    expected = linear + pairs + model.head(model.deep(x))
    torch.testing.assert_close(model(*inputs), expected)


def test_dcnv2_crosses_each_layer_with_the_input():
    model, inputs, x = small(DCNv2, layer_sizes=[], cross_layers=2, stacked=True)
    (w1, w2), (b1, b2) = model.cross.W_kernels, model.cross.bias
    once = x * (x @ w1.T + b1) + x
    torch.testing.assert_close(model(*inputs), model.head(x * (once @ w2.T + b2) + once))


def test_finalmlp_fuses_its_streams_by_a_block_diagonal_form():
    model, inputs, x = small(
        FinalMLP, layer_sizes=[6], second_layer_sizes=[4], heads=2, gate_size=3
    )
    (left, first), (right, second) = model.first(x), model.second(x)
    form = torch.block_diag(*model.bilinear[..., 0])
    expected = first + second + (left @ form * right).sum(1, keepdim=True)
    torch.testing.assert_close(model(*inputs), expected)


def test_mmoe_gives_each_label_its_own_mixture():
    model, inputs, x = small(MMoE, 2, layer_sizes=[6], experts=3)
    shares = model.gates(x)[:, 3:].softmax(1)
    mixed = sum(shares[:, [e]] * expert(x) for e, expert in enumerate(model.experts))
    torch.testing.assert_close(model(*inputs)[:, 1:], model.towers[1](mixed))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_learns_a_crossed_label_and_a_regression_label(name):
    spec = spec_of(name)
    model = spec.with_loss(build_model(spec))
    optimizer = Adam(model.parameters(), lr=0.02)
    for _ in range(100):
        optimizer.zero_grad()
        model(batch_of(128))[0].backward()
        optimizer.step()
    batch = batch_of(500)
    errors = (spec.scores(model(batch)[1].logits) - batch.labels).abs().mean(0)
    assert errors[0] < 0.15 and errors[1] < 10


@pytest.mark.parametrize("name", MODELS)
def test_a_rows_score_does_not_depend_on_its_batch(name):
    model, batch = build_model(spec_of(name, dropout=0.5)).eval(), batch_of(300)
    alone = [logits_of(model, batch.select_rows(torch.tensor([row]))) for row in range(8)]
    torch.testing.assert_close(torch.cat(alone), logits_of(model, batch)[:8], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [0, 1])
def test_a_tiny_batch_reaches_every_weight_and_an_empty_one_costs_nothing(name, rows):
    spec = spec_of(name, **({} if name == "dlrm" else {"batch_norm": True}))
    model = spec.with_loss(build_model(spec))
    loss, scored = model(batch_of(rows))
    loss.backward()
    assert scored.logits.shape == (rows, 2) and (loss > 0 if rows else loss == 0)
    assert all(weight.grad.to_dense().isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_scores_compiled_quantized_and_under_autocast(name):
    model, batch = build_model(spec_of(name)).eval(), batch_of(300)
    expected = logits_of(model, batch)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(logits_of(compiled, batch), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(logits_of(quantize(model, 8), batch), expected, rtol=0.01, atol=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = logits_of(model, batch)
    narrow.sum().backward()
    torch.testing.assert_close(narrow, expected, rtol=0.01, atol=0.05)


def test_dlrms_dense_layers_can_be_in_bfloat16():
    model = DLRM(EmbeddingBagCollection(Workload(12, 20, 16, 200).configs()), 3, [16], [32, 1])
    dense, pooled = torch.randn(200, 16) / 4, torch.randn(200, 12 * 16) / 4
    expected = model.over_arch(model.inter_arch(dense, pooled))
    found = model.over_arch.bfloat16()(model.inter_arch(dense.bfloat16(), pooled.bfloat16()))
    torch.testing.assert_close(found, expected.bfloat16(), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"din"}))
def test_a_model_needs_only_numbers_or_only_ids(name):
    batch = batch_of(70)
    numbers = build_model(spec_of(name, tables=[]))(batch.dense_features, KeyedJaggedTensor.empty())
    ids = build_model(spec_of(name, dense_width=0))(torch.empty(70, 0), batch.sparse_features)
    assert numbers.shape == ids.shape == (70, 2) and numbers.std(0).all() and ids.std(0).all()


def test_din_without_attention_reads_the_historys_mean_and_with_it_follows_the_target():
    def score(model, item, seen):
        ids = KeyedJaggedTensor.from_rows([{"user": [0], "item": [item], "seen": seen}])
        return model(torch.zeros(1, 2), ids)[0, 0].item()

    plain, attentive = build_model(spec_of("din", attention=False)), build_model(spec_of("din"))
    for model in plain, attentive:
        table = model.model.sequences.embeddings["item"].weight.data
        table[3], table[4] = (table[1] + table[2]) / 2, 0
        assert score(model, 5, []) == pytest.approx(score(model, 5, [4]), abs=1e-6)
    assert score(plain, 5, [1, 2]) == pytest.approx(score(plain, 5, [3]), abs=1e-6)
    assert score(attentive, 5, [1, 2]) != pytest.approx(score(attentive, 5, [3]), abs=1e-5)


def test_curves_are_broken_lines_that_rise_by_half_their_weight_over_each_bin():
    curves, x = Curves(2, 5), 3 * torch.randn(50, 2)
    torch.nn.init.normal_(curves.rises)
    edges = [*curves.low.tolist(), curves.high[-1].item()]
    heights = [0, *(curves.rises[1, :, 3] / 2).cumsum(0).tolist()]
    expected = x[:, 1] * curves.slopes[1, 0, 3] + torch.tensor(np.interp(x[:, 1], edges, heights))
    got = curves(x)[:, 8 + 3]
    torch.testing.assert_close(got - got[0], (expected - expected[0]).float())


class Echo(torch.nn.Module):
    def forward(self, dense_features, sparse_features):
        return dense_features


def test_the_loss_weighs_rows_and_mixes_kinds():
    logits, labels = torch.tensor([[0.0, 14], [0, 10]]), torch.tensor([[1.0, 10], [0, 10]])
    batch = Batch(
        logits.requires_grad_(), KeyedJaggedTensor.empty(), labels, torch.tensor([3.0, 1])
    )
    loss, scored = WithLoss(Echo(), ["binary", "regression"], [1, 2])(batch)
    assert loss.item() == pytest.approx((3 * (math.log(2) + 2) + math.log(2)) / 4)
    assert not scored.logits.requires_grad and scored.weights is batch.weights


def test_one_label_may_be_a_vector_but_may_not_be_broadcast():
    logits, labels = torch.randn(6, 1), torch.rand(6).round()
    loss, _ = WithLoss(Echo())(Batch(logits, KeyedJaggedTensor.empty(), labels))
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(logits[:, 0], labels))
    with pytest.raises(SerrateError, match=r"\(6, 2\) for labels of shape \(6, 1\)"):
        WithLoss(Echo())(Batch(torch.randn(6, 2), KeyedJaggedTensor.empty(), labels))


def test_a_spec_survives_json_and_builds_on_the_meta_device():
    spec, batch = spec_of("din"), batch_of(5)
    model = build_model(spec)
    twin = build_model(RankerSpec.from_json(json.loads(json.dumps(spec.to_json()))), "meta")
    assert twin.model.sequences.embeddings["item"].weight.is_meta
    twin.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert torch.equal(logits_of(twin, batch), logits_of(model, batch))


def test_a_users_own_module_is_built_from_its_file_and_starts_at_the_labels_means(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Constant(torch.nn.Module):\n"
        "    def __init__(self, tables, inputs, outputs, value):\n"
        "        super().__init__()\n"
        "        self.row = torch.full((outputs,), value)\n"
        "    def forward(self, dense, sparse):\n"
        "        return self.row.expand(len(dense), -1)\n"
    )
    labels = [LabelSpec("click", mean=0.02), LABELS[1]]
    spec = RankerSpec("mine.py:Constant", TABLES, 2, labels, {"value": 0.0})
    scores = spec.scores(logits_of(build_model(spec, folder=tmp_path), batch_of(1)))
    assert spec.runs_user_code and scores.tolist() == [pytest.approx([0.02, 1000])]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (spec_of("deepfn"), "no model 'deepfn'. Choose from dcnv2"),
        (spec_of("absent.py:Net"), "cannot load 'absent.py:Net'"),
        (spec_of("json:loads"), "no subclass of Module named 'loads'"),
        (spec_of("deepfm", layers=3), "'layers'.*layer_sizes"),
        (spec_of("deepfm", layer_sizes=[8, 0]), r"layer_sizes holds \[8, 0\]"),
        (spec_of("deepfm", dropout=1), "dropout is 1"),
        (spec_of("deepfm", [*TABLES, TableSpec("x", 2, 4, ["x"])]), r"one width.*\[4, 8\]"),
        (spec_of("finalmlp", heads=5), "5 heads"),
        (RankerSpec("din", TABLES, 0, LABELS), "needs the options `target`"),
    ],
)
def test_a_wrong_setting_is_named(spec, message):
    with pytest.raises(SerrateError, match=message):
        build_model(spec)


def test_dlrm_names_a_dense_mlp_that_ends_at_the_wrong_width():
    with pytest.raises(SerrateError, match="ends at width 5, but its tables have width 4"):
        DLRM(EmbeddingBagCollection([EmbeddingBagConfig(3, 4, "a")]), 2, [5], [1])


def test_an_mlp_drops_out_only_while_training():
    mlp, x = MLP(64, [64], dropout=0.5), torch.randn(256, 64)
    assert (mlp(x) > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    torch.testing.assert_close(mlp.eval()(x), F.linear(x, *mlp.parameters()).relu())
