import pytest
import torch
from torch import tensor

from serrate import JaggedTensor, KeyedTensor, SerrateError


def bags(jagged):
    return [bag.tolist() for bag in jagged.to_dense()]


def test_collated_rows_can_be_selected():
    jagged = JaggedTensor.from_dense([tensor([1]), tensor([]), tensor([7, 8])])
    assert jagged.lengths().tolist() == [1, 0, 2]
    assert bags(jagged.select_rows([2, 0])) == [[7, 8], [1]]


def test_an_empty_float_row_does_not_round_large_ids():
    assert bags(JaggedTensor.from_dense([tensor([]), tensor([2**62 + 1])])) == [[], [2**62 + 1]]


def test_padding_cuts_long_bags_and_passes_gradients_to_what_it_keeps():
    values = torch.arange(8.0).view(4, 2).requires_grad_()
    padded = JaggedTensor(values, offsets=tensor([0, 3, 3, 4])).to_padded_dense(2, -1)
    assert padded.tolist() == [[[0, 1], [2, 3]], [[-1, -1], [-1, -1]], [[6, 7], [-1, -1]]]
    padded.sum().backward()
    assert values.grad[:, 0].tolist() == [1, 1, 0, 1]


def test_a_batch_of_no_rows_pads_and_splits():
    assert JaggedTensor.empty().to_padded_dense(3).shape == (0, 3)
    assert JaggedTensor.empty().to_dense() == []


def test_lengths_that_overflow_when_summed_are_refused():
    lengths = tensor([2**31 - 1, 2**31 - 1, 3], dtype=torch.int32)
    with pytest.raises(SerrateError, match="add up to the number of values"):
        JaggedTensor(tensor([5]), lengths=lengths).validate()


def test_a_keyed_tensor_names_a_missing_key_and_a_wrong_width():
    keyed = KeyedTensor(["a", "b"], [1, 2], tensor([[1, 2, 3]]))
    with pytest.raises(KeyError, match=r"no feature 'c'.*\['a', 'b'\]"):
        keyed["c"]
    with pytest.raises(SerrateError, match="length_per_key"):
        KeyedTensor(["a", "b"], [1, 1], tensor([[1, 2, 3]]))
