import pytest
import torch
from torch import tensor
from torch.nested import nested_tensor_from_jagged

from serrate import KeyedJaggedTensor, SerrateError, maybe_td_to_kjt

TensorDict = pytest.importorskip("tensordict").TensorDict
IDS = torch.arange(6)


@pytest.mark.parametrize(
    ("entry", "values", "lengths"),
    [
        (lambda: nested_tensor_from_jagged(IDS, tensor([0, 1, 6])), [0, 1, 2, 3, 4, 5], [1, 5]),
        (lambda: nested_tensor_from_jagged(IDS, tensor([1, 2, 4])), [1, 2, 3], [1, 2]),
        (lambda: nested_tensor_from_jagged(IDS, lengths=tensor([0, 2])), [0, 1], [0, 2]),
        (
            lambda: nested_tensor_from_jagged(IDS, tensor([0, 3, 6]), tensor([1, 2])),
            [0, 3, 4],
            [1, 2],
        ),
        (lambda: tensor([4, 5], dtype=torch.int32), [4, 5], [1, 1]),
        (lambda: IDS.view(3, 2).T, [0, 2, 4, 1, 3, 5], [3, 3]),
    ],
    ids=["nested", "margins", "lengths", "gaps", "one id a row", "dense bags"],
)
def test_each_kind_of_entry_gives_its_bags(entry, values, lengths):
    features = maybe_td_to_kjt(TensorDict({"a": entry()}, batch_size=[2]))
    assert (features.values().tolist(), features.lengths().tolist()) == (values, lengths)


def test_keys_order_select_and_repeat_entries():
    entries = TensorDict({"a": tensor([1]), "price": tensor([0.5]), "b": tensor([2**60 + 1])})
    features = maybe_td_to_kjt(entries, ["b", "a", "b"])
    assert features.keys() == ["b", "a", "b"]
    assert features.values().tolist() == [2**60 + 1, 1, 2**60 + 1]
    assert maybe_td_to_kjt(features, ["a"]) is features


@pytest.mark.parametrize("weights", [None, torch.linspace(1, 2, 6)])
def test_the_way_back_loses_nothing(weights):
    features = KeyedJaggedTensor(["b", "a"], IDS, weights, tensor([2, 0, 1, 3]))
    entries = features.to_tensordict()
    assert entries.batch_size == (2,)
    assert repr(maybe_td_to_kjt(entries)) == repr(features)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": tensor([1])}, "no feature 'b'"),
        ({"a": tensor([1]), "b": tensor([0.5])}, "'b' is float32.*ids are integers"),
        ({"a": tensor([1]), "b": tensor([1, 2])}, "'a' has 1 and 'b' has 2"),
        ({"a": tensor([1]), "b": torch.ones(1, 1, 1).long()}, "3-dimensional"),
        (tensor([1]), "not a torch.Tensor"),
    ],
)
def test_what_is_not_a_batch_of_ids_is_refused(features, message):
    with pytest.raises(SerrateError, match=message):
        maybe_td_to_kjt(features, ["a", "b"])
