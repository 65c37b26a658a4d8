import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from serrate import Batch, KeyedJaggedTensor
from serrate.shapes import find_batch_size_dim


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(8, 16), (1, 16)], [0, -1]),
        ([(8, 64), (8, 64), (100, 64)], [0, 0, -1]),
        ([(8,), (8,)], [0, 0]),
        ([(1, 16), (1, 4), (8, 32)], [-1, -1, 0]),
        ([(1, 16), (1, 4)], [0, 0]),
        ([(8, 3), (50, 8, 64)], [0, 1]),
        ([(4, 4), (), None, 2.5], [0, -1, -1, -1]),
        ([], []),
    ],
)
def test_the_batch_is_the_leading_size_that_most_inputs_hold(shapes, axes):
    assert find_batch_size_dim(shapes) == axes


def test_a_tie_names_the_candidates_and_both_hints():
    with pytest.raises(ValueError, match=r"(8 or 100|100 or 8).*batch_size=.*other="):
        find_batch_size_dim([(8, 64), (100, 64)])


def test_either_hint_finds_a_sequence_first_batch():
    inputs = [np.empty((50, 8, 64)), np.empty((50, 8, 32))]
    assert find_batch_size_dim(inputs, batch_size=8) == [1, 1]
    assert find_batch_size_dim(inputs, other=[(50, 3, 64), (50, 3, 32)]) == [1, 1]


@pytest.mark.parametrize(
    ("shapes", "other", "axes"),
    [
        ([(8, 8, 4)], [(8, 2, 4)], [1]),
        ([(1, 4), (1, 4)], [(5, 4), (1, 4)], [0, -1]),
        ([(50, 8, 4), (8, 2)], [(30, 3, 4), (3, 2)], [1, 0]),
        ([(8, 13), (40,), (17,)], [(4, 13), (11,), (9,)], [0, -1, -1]),
    ],
)
def test_a_second_example_tells_the_batch_from_what_else_changed(shapes, other, axes):
    assert find_batch_size_dim(shapes, other=other) == axes


def test_two_axes_that_changed_need_the_batch_size_too():
    with pytest.raises(ValueError, match="batch_size="):
        find_batch_size_dim([(50, 8)], other=[(30, 3)])
    assert find_batch_size_dim([(50, 8)], other=[(30, 3)], batch_size=8) == [1]


@pytest.mark.parametrize("other", [[(8, 4)], [(2,)], [(2, 4), (2, 4)]])
def test_a_second_example_that_tells_nothing_is_refused(other):
    with pytest.raises(ValueError, match="another batch size"):
        find_batch_size_dim([(8, 4)], other=other)


@pytest.mark.parametrize("inputs", [np.empty((8, 4)), [[object()]]])
def test_one_array_and_what_has_no_shape_are_refused(inputs):
    with pytest.raises(TypeError):
        find_batch_size_dim(inputs)


def test_nested_inputs_give_axes_that_are_nested_alike():
    @dataclass
    class Request:
        words: np.ndarray
        extras: dict

    def inputs(rows, order=list):
        extras = dict(order([("dense", np.empty((rows, 5))), ("scale", (1, 5)), ("none", None)]))
        return [Request(np.empty((5, rows, 2)), extras), (np.empty(rows), [np.empty((7, rows))])]

    axes = [{"words": 1, "extras": {"dense": 0, "scale": -1, "none": -1}}, (0, [1])]
    assert find_batch_size_dim(inputs(8)) == axes
    assert find_batch_size_dim(inputs(5), other=inputs(3, reversed)) == axes
    assert find_batch_size_dim(inputs(8)[0], batch_size=8) == axes[0]
    with pytest.raises(ValueError, match="nested otherwise"):
        find_batch_size_dim({"a": (8, 4)}, other={"b": (3, 4)})


def test_a_batch_and_a_tensordict_give_an_axis_for_each_part():
    ids = KeyedJaggedTensor.from_rows([{"a": [1, 2], "b": []}] * 3)
    found = find_batch_size_dim(Batch(np.empty((3, 4)), ids, fields={"seen": ids["a"]}))
    assert (found["sparse_features"], found["labels"], found["fields"]) == (0, -1, {"seen": 0})
    pytest.importorskip("tensordict")
    assert find_batch_size_dim(ids.to_tensordict()) == {"a": 0, "b": 0}


def test_the_module_loads_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import serrate.shapes;"
        "print({name.split('.')[0] for name in set(sys.modules) - before}"
        " - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'serrate'}\n"
