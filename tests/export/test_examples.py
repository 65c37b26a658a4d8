import pytest
import torch
from torch import tensor

from serrate import Batch, JaggedTensor, KeyedJaggedTensor, SerrateError
from serrate.export import dynamic_shapes
from serrate.export.examples import Example


def features():
    """a: [1, 2], [], [3];  b: [4], [5], [6]"""
    return KeyedJaggedTensor(
        ["a", "b"], torch.arange(1, 7), torch.arange(1.0, 7), offsets=tensor([0, 2, 2, 3, 4, 5, 6])
    )


def test_resizing_repeats_the_rows_of_nested_and_jagged_inputs():
    batch = Batch(tensor([[0.0], [1], [2]]), features())
    resized, constant = Example.of((batch, {"scale": torch.ones(1, 5)})).resized(4)
    assert resized.dense_features.flatten().tolist() == [0, 1, 2, 0]
    assert resized.sparse_features.values().tolist() == [1, 2, 3, 1, 2, 4, 5, 6, 4]
    assert resized.sparse_features.weights().tolist() == [1, 2, 3, 1, 2, 4, 5, 6, 4]
    assert resized.sparse_features.offsets().tolist() == [0, 2, 2, 3, 5, 6, 7, 8, 9]
    assert constant["scale"].shape == (1, 5)


@pytest.mark.parametrize(
    ("layout", "resized"),
    [([0, 2, 2, 7], [0, 2, 2]), ([2, 0, 5], [2, 0]), ([0, 2, 2], [0, 2])],
    ids=["offsets", "lengths", "starts"],
)
def test_plain_tensors_that_form_bags_are_resized_as_bags(layout, resized):
    values, cut = Example.of((torch.arange(10, 17), tensor(layout)), batch_size=3).resized(2)
    assert (values.tolist(), cut.tolist()) == ([10, 11], resized)


def test_dynamic_shapes_free_the_values_and_tie_the_offsets_to_the_batch():
    class Sums(torch.nn.Module):
        def forward(self, inputs):
            bags = inputs["sparse"]
            return inputs["dense"].sum(1) + bags.lengths().view(2, -1).sum(0) + bags.values().sum()

    inputs = ({"dense": torch.zeros(3, 3), "sparse": features()},)
    graph = torch.export.export(Sums(), inputs, dynamic_shapes=dynamic_shapes(inputs)).module()
    other = KeyedJaggedTensor(
        ["a", "b"], tensor([10, 20, 30]), torch.ones(3), offsets=tensor([0, 1, 1, 1, 3])
    )
    assert graph({"dense": torch.ones(2, 3), "sparse": other}).tolist() == [64, 65]
    with pytest.raises((RuntimeError, AssertionError)):
        graph({"dense": torch.ones(4, 3), "sparse": other})


@pytest.mark.parametrize(
    ("inputs", "hints", "message"),
    [
        ((torch.ones(8, 2), torch.ones(9, 2)), {}, "batch_size="),
        (torch.ones(8, 2), {"batch_size": 5}, "no batch of 5"),
        (torch.ones(0, 2), {}, "at least one row"),
        (features(), {"batch_size": 2}, r"jagged inputs of \[3\] rows"),
        (torch.ones(8, 2), {"other": {"x": torch.ones(4, 2)}}, "nested as the example"),
        (JaggedTensor(tensor([]).long(), lengths=tensor([0, 0])), {}, "every bag"),
        (JaggedTensor(tensor([1]), lengths=tensor([2, 2])), {}, "must add up"),
    ],
)
def test_an_example_that_cannot_be_resized_is_refused(inputs, hints, message):
    with pytest.raises(SerrateError, match=message):
        dynamic_shapes(inputs, **hints)


def test_a_tensordict_is_refused_with_what_to_pass_instead():
    pytest.importorskip("tensordict")
    with pytest.raises(SerrateError, match="maybe_td_to_kjt"):
        dynamic_shapes(features().to_tensordict())
