"""What a lookup makes of features that were edited, contradict themselves, or hold no data."""

import pytest
import torch
from torch import tensor

from serrate import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    SerrateError,
    maybe_td_to_kjt,
)

in_either_mode = pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])


def collections(device=None):
    """Row i of each table holds i."""
    options = {"init_fn": lambda weight: weight.copy_(torch.arange(9.0)[:, None])}
    return (
        EmbeddingBagCollection([EmbeddingBagConfig(9, 2, "a", **options)], device=device),
        EmbeddingCollection([EmbeddingConfig(9, 2, "a", **options)], device=device),
    )


def looked_up(features):
    bags, sequences = collections()
    rows = sequences(features)["a"].to_dense()
    return bags(features)["a"][:, 0].tolist(), [bag[:, 0].tolist() for bag in rows]


@in_either_mode
@pytest.mark.parametrize("layout", ["lengths", "offsets"])
def test_a_layout_edited_in_place_gives_the_new_bags(mode, layout):
    before, after = {
        "lengths": ([1, 1, 1, 1], [3, 0, 0, 1]),
        "offsets": ([0, 1, 2, 3, 4], [0, 3, 3, 3, 4]),
    }[layout]
    with mode():
        features = KeyedJaggedTensor(["a", "b"], tensor([1, 2, 4, 8]), **{layout: tensor(before)})
        assert looked_up(features) == ([1, 2], [[1], [2]])
        getattr(features, layout)().copy_(tensor(after))
        assert looked_up(features) == ([7, 0], [[1, 2, 4], []])
        getattr(features, layout)()[-1] += 1
        for tables in collections():
            with pytest.raises(SerrateError, match="number of values"):
                tables(features)


@in_either_mode
@pytest.mark.parametrize("how", ["given", "edited", "derived"])
def test_lengths_that_disagree_with_offsets_are_refused(mode, how):
    with mode():
        lengths = {"given": tensor([1, 1]), "edited": tensor([2, 0]), "derived": None}[how]
        features = KeyedJaggedTensor(["a"], tensor([1, 2]), None, lengths, tensor([0, 2, 2]))
        if how != "given":
            assert looked_up(features) == ([3, 0], [[1, 2], []])
            features.lengths().fill_(1)
        for tables in collections():
            with pytest.raises(SerrateError, match="differences of offsets"):
                tables(features)


def test_no_way_to_new_bags_hides_that_they_disagree():
    layout = tensor([1, 2]), None, tensor([1, 1]), tensor([0, 2, 2])
    features, feature = KeyedJaggedTensor(["a"], *layout), JaggedTensor(*layout)
    for use in (
        lambda: features["a"],
        lambda: features.permute([0]),
        lambda: features.split([1]),
        lambda: KeyedJaggedTensor.concat([features]),
        lambda: KeyedJaggedTensor.collate([features]),
        lambda: collections()[0]({"a": feature}),
    ):
        with pytest.raises(SerrateError, match="differences of offsets"):
            use()


def test_a_compiled_lookup_refuses_them_too():
    bags = torch.compile(collections()[0], backend="aot_eager", fullgraph=True)
    features = KeyedJaggedTensor(["a"], tensor([1, 2]), None, tensor([2, 0]), tensor([0, 2, 2]))
    assert bags(features)["a"][:, 0].tolist() == [3, 0]
    features.lengths().fill_(1)
    with pytest.raises(SerrateError, match="offsets"):
        bags(features)


def test_a_repeated_key_is_refused_wherever_its_name_would_have_to_choose():
    features = KeyedJaggedTensor(["a", "b", "a"], tensor([1, 2, 3]), lengths=tensor([1, 1, 1]))
    pooled = KeyedTensor(["a", "b", "a"], [1, 1, 1], tensor([[1, 2, 3]]))
    for use in (
        *collections(),
        lambda _: features["a"],
        lambda _: features.to_dict(),
        lambda _: features.index_per_key(),
        lambda _: features.select_keys(["a"]),
        lambda _: pooled["a"],
        lambda _: pooled.to_dict(),
        lambda _: KeyedTensor.regroup([pooled], [["a"]]),
    ):
        with pytest.raises(SerrateError, match="'a' is there 2 times"):
            use(features)
    assert features["b"].values() == KeyedTensor.regroup([pooled], [["b"]])[0] == 2
    assert repr(features) == "KeyedJaggedTensor({'a': [[1]], 'b': [[2]], 'a': [[3]]})"
    assert looked_up(features.permute([2, 1])) == ([3], [[3]])


def test_a_part_keeps_the_stride_of_the_whole_and_pools_its_own_bags():
    features = KeyedJaggedTensor(
        ["a", "b"], torch.arange(1, 5), None, tensor([1] * 4), stride_per_key_per_rank=[[1], [3]]
    )
    part, _ = features.split([1, 1])
    assert (part.stride(), part.row_count(), looked_up(part)) == (3, 1, ([1], [[1]]))
    assert part.select_rows(slice(None)).values().tolist() == [1]


@in_either_mode
@pytest.mark.parametrize("moved", [False, True])
def test_the_meta_device_gives_the_shapes_that_the_cpu_does(mode, moved):
    def results(features, device):
        bags, sequences = collections(device)
        pooled, rows = bags(features), sequences(features)["a"]
        parts = features.validate().permute([1, 0, 1]), *features.split([1, 1]), features["b"]
        joined = KeyedJaggedTensor.collate([features, maybe_td_to_kjt(features.to_dict())])
        tensors = [pooled["a"], rows.values(), rows.to_padded_dense(5), joined.offsets()]
        if torch.is_grad_enabled():
            (pooled.values().sum() + rows.values().sum()).backward()
            tensors += [weight.grad for weight in (*bags.parameters(), *sequences.parameters())]
        assert repr(features) and all(each.device.type == device for each in tensors)
        return [(each.shape, each.dtype) for each in (*tensors, *(p.values() for p in parts))]

    with mode():
        lengths = tensor([1, 0, 1, 1, 1, 2] if moved else [2, 0, 1, 1, 1, 1])
        real = KeyedJaggedTensor(["a", "b"], torch.arange(6), lengths=lengths)
        bare = KeyedJaggedTensor(["a", "b"], real.values().to("meta"), lengths=lengths.to("meta"))
        assert results(real.to("meta") if moved else bare, "meta") == results(real, "cpu")
        with pytest.raises(SerrateError, match="meta device does not hold"):
            bare["a"].to_dense()
