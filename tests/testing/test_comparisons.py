import pytest
import torch

from serrate import KeyedTensor
from serrate.testing import assert_same_output, assert_same_weights


@pytest.mark.parametrize("wrong", [0.5, torch.nan])
def test_a_difference_is_found_and_placed_in_a_large_table(wrong):
    expected = torch.zeros(100_000, 4)
    actual = expected.clone()
    actual[99_998, 3] = wrong
    with pytest.raises(AssertionError, match=rf"w\[99998, 3\] is {wrong}, not 0"):
        assert_same_weights({"w": actual}, {"w": expected})


def test_keys_their_order_and_shapes_are_compared():
    values = torch.zeros(2, 2)
    with pytest.raises(AssertionError, match="only one side has"):
        assert_same_weights({"a": values}, {"b": values})
    with pytest.raises(AssertionError, match="has shape"):
        assert_same_weights({"a": values}, {"a": values[:1]})
    with pytest.raises(AssertionError, match="the keys are"):
        assert_same_output(*(KeyedTensor(list(keys), [1, 1], values) for keys in ("ab", "ba")))
