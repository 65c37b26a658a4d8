import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, tensor

from serrate import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
    SerrateError,
)
from serrate.optim import SGD
from serrate.testing import PlainBags, PlainSequences, Workload, assert_same_output, ramp_


def ramp(pooling=PoolingType.SUM, **options):
    config = EmbeddingBagConfig(10, 4, "item", feature_names=["a"], pooling=pooling)
    return ramp_(EmbeddingBagCollection([config], **options))


def bags(ids, lengths, **options):
    parts = tensor(ids, dtype=torch.int64), tensor(lengths, dtype=torch.int64)
    return KeyedJaggedTensor(["a"], parts[0], lengths=parts[1], **options)


def assert_same_forward_and_backward(tables, plain, features, plain_features=None):
    plain.load_state_dict(tables.state_dict())
    ours, theirs = tables(features), plain(plain_features or features)
    assert_same_output(ours, theirs)
    for output in (ours, theirs):
        parts = output.values() if isinstance(output, dict) else [output]
        sum(part.values().sin().sum() for part in parts).backward()
    for mine, other in zip(tables.parameters(), plain.parameters(), strict=True):
        assert type(mine.grad) is torch.Tensor
        torch.testing.assert_close(mine.grad, other.grad.to_dense(), rtol=1e-4, atol=1e-4)


@given(
    seed=st.integers(0, 999),
    batch=st.sampled_from([1, 5, 64]),
    pooling=st.sampled_from(PoolingType),
    weighted=st.booleans(),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_bags_equal_torchs_own(seed, batch, pooling, weighted, dtype):
    load = Workload(3, 30, 4, batch, (1, 3, 9), poisson=True, weighted=weighted)
    configs = [
        EmbeddingBagConfig(30, 4, "shared", feature_names=["f2", "f0"], pooling=pooling),
        EmbeddingBagConfig(40, 16, "again", feature_names=["f0"]),
    ]
    tables, (features,) = (
        EmbeddingBagCollection(configs, weighted),
        load.requests(1, seed=seed, dtype=dtype),
    )
    assert tables(features).keys() == ["f2", "f0@shared", "f0@again"]
    assert_same_forward_and_backward(tables, PlainBags(configs, weighted), features)


@pytest.mark.parametrize("widths", [(1, 3, 10, 1028), (4, 2100)])
def test_any_widths_share_a_collection(widths):
    load = Workload(len(widths), 20, widths, 9, 3, poisson=True)
    models = EmbeddingBagCollection(load.configs()), PlainBags(load.configs())
    assert_same_forward_and_backward(*models, *load.requests(1))


def test_sequences_equal_torchs_own():
    configs = [
        EmbeddingConfig(30, 4, "shared", feature_names=["f2", "f0"]),
        EmbeddingConfig(30, 16, "again", feature_names=["f0"]),
    ]
    (features,) = Workload(3, 30, 4, 7, 2, poisson=True).requests(1)
    tables = EmbeddingCollection(configs, need_indices=True)
    assert_same_forward_and_backward(tables, PlainSequences(configs), features)
    assert torch.equal(tables(features)["f2"].weights(), features["f2"].values())


@pytest.mark.parametrize("kind", [EmbeddingBagCollection, EmbeddingCollection])
def test_features_are_matched_by_name_on_every_batch(kind):
    pytest.importorskip("tensordict")
    load = Workload(3, 30, 4, 5, 2, poisson=True)
    tables, (features,) = kind(load.configs()), load.requests(1)
    shuffled = features.permute([2, 0, 1])
    for other in (shuffled, shuffled.to_tensordict()):
        assert_same_output(tables(other), tables(features), rtol=0, atol=0)


@pytest.mark.parametrize("pooling", PoolingType)
def test_empty_bags_and_batches_give_zeros(pooling):
    tables = ramp(pooling)
    assert tables(bags([2], [0, 1, 0]))["a"][:, 0].tolist() == [0, 2, 0]
    optimizer, output = SGD(tables.parameters()), tables(bags([], []))["a"]
    assert output.shape == (0, 4)
    output.sum().backward()
    optimizer.step()
    assert tables(bags([2], [1]))["a"][0, 0] == 2


def test_weights_scale_their_rows_and_get_gradients():
    weights = tensor([10.0, 100.0], requires_grad=True)
    output = ramp(is_weighted=True)(bags([1, 2], [2], weights=weights))["a"]
    assert output.tolist() == [[210] * 4]
    output.sum().backward()
    assert weights.grad.tolist() == [4, 8]


def test_one_users_row_expands_to_many_items():
    configs = [EmbeddingBagConfig(10, 4, "user"), EmbeddingBagConfig(10, 16, "item")]
    short = KeyedJaggedTensor(
        ["user", "item"],
        tensor([1, 2, 3, 4, 5]),
        lengths=tensor([2, 1, 1, 1]),
        stride_per_key_per_rank=[[1], [3]],
        inverse_indices=(["item", "user"], tensor([[0, 1, 2], [0, 0, 0]])),
    )
    full = KeyedJaggedTensor.from_rows([{"user": [1, 2], "item": item} for item in (3, 4, 5)])
    assert_same_forward_and_backward(
        EmbeddingBagCollection(configs), PlainBags(configs), short, full
    )


@pytest.mark.parametrize("kind", [EmbeddingBagCollection, EmbeddingCollection])
@pytest.mark.parametrize("bad", [10, -1, 2**62, -(2**63)])
def test_an_id_out_of_range_is_named(kind, bad):
    tables = kind([EmbeddingBagConfig(10, 4, "item", feature_names=["a"])])
    with pytest.raises(SerrateError, match=f"'a' holds id {bad}, but table 'item' has rows 0 to 9"):
        tables(bags([3, bad], [1, 1]))


def test_on_request_such_ids_are_skipped_and_counted():
    tables = ramp(out_of_range="skip")
    optimizer, output = SGD(tables.parameters(), lr=1), tables(bags([3, 10, -1], [2, 1]))["a"]
    output.sum().backward()
    optimizer.step()
    assert (output[:, 0].tolist(), tables.skipped_ids) == ([3, 0], 2)
    assert tables.embedding_bags["item"].weight[:, 0].tolist() == [0, 1, 2, 2, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("kind", [EmbeddingBagCollection, EmbeddingCollection])
@pytest.mark.parametrize(
    ("count", "layout", "rule"),
    [
        (3, {"lengths": [2, 2]}, "add up"),
        (5, {"lengths": [2, 2]}, "add up"),
        (3, {"lengths": [4, -1]}, "negative"),
        (5, {"offsets": [0, 3, 2, 5]}, "decrease"),
        (5, {"offsets": [0, 2**62, -(2**62), 5]}, "decrease"),
        (5, {"offsets": [1, 3, 5]}, "start at 0"),
    ],
)
def test_a_broken_layout_names_its_rule(kind, count, layout, rule):
    parts = {name: tensor(values) for name, values in layout.items()}
    with pytest.raises(SerrateError, match=rule):
        kind([EmbeddingBagConfig(10, 4, "a")])(
            KeyedJaggedTensor(["a"], torch.arange(count), **parts)
        )


def test_other_mistakes_name_their_fix():
    with pytest.raises(SerrateError, match="2 tables are named 'a'"):
        EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "a")] * 2)
    with pytest.raises(SerrateError, match="'b'"):
        EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "b")])(bags([1], [1]))
    with pytest.raises(SerrateError, match="must be integers"):
        ramp()(KeyedJaggedTensor(["a"], tensor([1.5]), lengths=tensor([1])))
    with pytest.raises(SerrateError, match="is on meta"):
        ramp(device="meta")(bags([1], [1]))
    for weight in (torch.zeros(10, 3), torch.zeros(4, 10).t(), torch.zeros(10, 4).double()):
        tables = ramp()
        tables.embedding_bags["item"].weight = nn.Parameter(weight)
        with pytest.raises(SerrateError, match="needs a contiguous"):
            tables(bags([1], [1]))


@pytest.mark.parametrize("name", ["items", "training"])
def test_a_table_may_have_the_name_of_a_module_attribute(name):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(10, 4, name, feature_names=["a"])])
    tables.load_state_dict({f"embedding_bags.{name}.weight": torch.ones(10, 4)})
    assert tables.eval()(bags([1, 2], [2]))["a"].tolist() == [[2] * 4]
    assert not any(module.training for module in tables.modules())


def test_rows_start_within_the_root_of_their_number():
    weight = EmbeddingBagCollection([EmbeddingBagConfig(400, 4, "a")]).embedding_bags["a"].weight
    assert -0.05 <= weight.min() < -0.049 < 0.049 < weight.max() <= 0.05


def test_a_table_may_pass_two_to_the_31_elements():
    rows = 2**29 + 8
    memory = mmap.mmap(-1, rows * 4 * 2)  # only the pages that are touched ever exist
    weight = torch.frombuffer(memory, dtype=torch.float16).view(rows, 4)
    tables = EmbeddingBagCollection(
        [EmbeddingBagConfig(rows, 4, "a", DataType.FP16)], device="meta"
    )
    tables.load_state_dict({"embedding_bags.a.weight": weight}, assign=True)
    weight[-1] = 3
    optimizer, output = SGD(tables.parameters(), lr=1), tables(bags([rows - 1, 7], [2]))["a"]
    output.sum().backward()
    optimizer.step()
    assert output.tolist() == [[3] * 4]
    assert weight[[7, -2, -1], 0].tolist() == [-1, 0, 2]


def test_configs_may_be_generated_and_no_ids_may_be_float():
    tables = EmbeddingBagCollection(EmbeddingBagConfig(3, 4, name) for name in "ab")
    features = KeyedJaggedTensor(["a", "b"], torch.tensor([]), lengths=torch.tensor([0, 0]))
    assert tables(features).values().tolist() == [[0] * 8]


def test_lengths_that_overflow_are_not_counted_as_skipped_ids():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(3, 4, "a")], out_of_range="skip")
    lengths = torch.tensor([2**63 - 1, 2**63 - 1, 3])
    with pytest.raises(SerrateError, match="offsets must never decrease"):
        tables(KeyedJaggedTensor(["a"], torch.tensor([1]), lengths=lengths))
