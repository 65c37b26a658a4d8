import copy
import random

import pytest
import torch
from torch import tensor
from torch.utils import _pytree as pytree

from serrate import JaggedTensor, KeyedJaggedTensor, KeyedTensor, SerrateError


def listed(features):
    return {
        key: [bag.tolist() for bag in feature.to_dense()]
        for key, feature in features.to_dict().items()
    }


def example():
    return KeyedJaggedTensor(["a", "b"], torch.arange(6), lengths=tensor([2, 0, 1, 1, 1, 1]))


@pytest.mark.parametrize("seed", range(20))
def test_joining_permuting_and_selecting_equal_the_same_on_lists(seed):
    draw = random.Random(seed)
    rows = [
        {key: [draw.getrandbits(63) for _ in range(draw.randrange(4))] for key in "abc"}
        for _ in range(draw.randrange(2, 8))
    ]
    cut, picked = draw.randrange(1, len(rows)), draw.choices(range(len(rows)), k=draw.randrange(6))
    first, second = KeyedJaggedTensor.from_rows(rows[:cut]), KeyedJaggedTensor.from_rows(rows[cut:])
    joined = KeyedJaggedTensor.collate([first, second.permute([2, 0, 1])])
    assert listed(joined.select_rows(picked).select_keys(["c", "a"])) == {
        key: [rows[row][key] for row in picked] for key in "ca"
    }


@pytest.mark.parametrize("rows", [slice(1, 3), tensor([False, True, True]), [-2, -1], (1, 2)])
def test_rows_are_selected_by_slice_mask_or_index(rows):
    assert listed(example().select_rows(rows)) == {"a": [[], [2]], "b": [[4], [5]]}


def test_a_row_past_the_batch_is_refused_rather_than_read_from_the_next_key():
    with pytest.raises(SerrateError, match="batch of 3"):
        example().select_rows([3])


@pytest.mark.parametrize(
    ("layout", "rule"),
    [
        ({"lengths": tensor([1, 1, 1, 1, 1])}, "do not divide among 2 keys"),
        ({"lengths": tensor([2.0, 3.0])}, "must be integers"),
        ({"lengths": tensor([2, 3]), "stride": 2}, "need 4 lengths"),
        ({"lengths": tensor([2, 3]), "weights": torch.ones(4)}, "one weight a value"),
        ({"lengths": tensor([2, 3]), "offsets": tensor([0, 5])}, "one offset more"),
        ({"offsets": tensor([])}, "one offset more"),
        ({"lengths": tensor([2, 3]), "stride_per_key_per_rank": [[1], [2]]}, "number of bags"),
        ({"lengths": tensor([2, 3]), "inverse_indices": (["a"], tensor([0]))}, "of shape"),
        ({}, "needs lengths or offsets"),
    ],
)
def test_wrong_sizes_are_refused_when_building(layout, rule):
    with pytest.raises(SerrateError, match=rule):
        KeyedJaggedTensor(["a", "b"], torch.arange(5), **layout)


@pytest.mark.parametrize(
    ("layout", "rule"),
    [
        ({"lengths": tensor([2, 2])}, "add up to the number of values, 5, but reach 4"),
        ({"lengths": tensor([6, -1])}, "not be negative, but row 0 of key 'b'"),
        ({"offsets": tensor([0, 3, 2, 5, 5])}, "never decrease, but row 1 of key 'a'"),
        ({"offsets": tensor([1, 3, 5])}, "start at 0"),
        ({"offsets": tensor([0, 3, 5]), "lengths": tensor([2, 3])}, "differences of offsets"),
        (
            {"lengths": tensor([2, 3]), "inverse_indices": (["a", "b"], tensor([[1], [0]]))},
            "names bag 1 of key 'a'",
        ),
    ],
)
def test_wrong_contents_are_named_by_validate_and_by_row_selection(layout, rule):
    features = KeyedJaggedTensor(["a", "b"], torch.arange(5), **layout)
    assert repr(features).startswith("KeyedJaggedTensor(")
    for use in (features.validate, lambda: features.select_rows([0])):
        with pytest.raises(SerrateError, match=rule):
            use()


def test_building_and_moving_never_read_the_data():
    features = example().sync().to("meta")
    assert (features.stride(), features.length_per_key()) == (3, [3, 3])
    assert features.offsets().shape == (7,)
    assert features.permute([1, 1, 0]).values().shape == (9,)


def test_editing_lengths_in_place_is_noticed():
    features = example().sync()
    features.lengths()[2:4] = tensor([0, 2])
    for seen in (copy.deepcopy(features), features):
        assert seen.offsets().tolist() == [0, 2, 2, 2, 4, 5, 6]
        assert seen.length_per_key() == [2, 4]


def test_inverse_indices_expand_one_user_to_three_items():
    features = KeyedJaggedTensor(
        ["user", "item"],
        tensor([5, 6, 1, 2, 3]),
        lengths=tensor([2, 1, 1, 1]),
        stride_per_key_per_rank=[[1], [3]],
        inverse_indices=(["item", "user"], tensor([[2, 1, 0], [0, 0, 0]])),
    )
    assert listed(features.expanded()) == {"user": [[5, 6]] * 3, "item": [[3], [2], [1]]}
    assert listed(features.permute([1]).select_rows([0])) == {"item": [[3]]}


def test_features_without_weights_weigh_one_beside_those_with():
    joined = KeyedJaggedTensor.from_jt_dict(
        {
            "a": JaggedTensor(tensor([1]), lengths=tensor([1])),
            "b": JaggedTensor(tensor([2]), tensor([0.5]), tensor([1])),
        }
    )
    assert joined.weights().tolist() == [1, 0.5]


def test_a_batch_with_no_keys_keeps_its_size():
    features = example().permute([])
    assert KeyedJaggedTensor.collate([features, features.select_rows([0]).to("cpu")]).stride() == 4


def test_its_structure_as_a_pytree_does_not_change_with_use():
    features = example()
    before = pytree.tree_structure(features)
    features.offsets()
    assert pytree.tree_structure(features.sync()) == before
    assert listed(pytree.tree_map(torch.clone, features)) == listed(features)


class Reader(torch.nn.Module):
    def forward(self, features):
        rebuilt = KeyedJaggedTensor(features.keys(), features.values(), offsets=features.offsets())
        last = rebuilt.select_keys(["b", "a"]).split([1, 1])[0]["b"]
        both = [last.to_padded_dense(2), rebuilt.to_dict()["a"].to_padded_dense(1)]
        return KeyedTensor.from_tensor_list(["b", "a"], both)


OTHER = KeyedJaggedTensor(["a", "b"], torch.arange(1, 5), lengths=tensor([0, 1, 3, 0]))
OTHER_READ = [[2, 3, 0], [0, 0, 1]]


def test_it_compiles_as_one_graph():
    compiled = torch.compile(Reader(), fullgraph=True, backend="aot_eager")
    assert compiled(OTHER).values().tolist() == OTHER_READ


def test_it_is_the_input_of_an_export_that_takes_other_sizes(tmp_path):
    sizes = [{0: torch.export.Dim.AUTO}, {0: 2 * torch.export.Dim("rows")}]
    program = torch.export.export(Reader(), (example(),), dynamic_shapes=[sizes])
    program.example_inputs = None
    torch.export.save(program, tmp_path / "reader.pt2")
    loaded = torch.export.load(tmp_path / "reader.pt2").module()
    assert loaded(OTHER).values().tolist() == OTHER_READ


def test_leaving_the_host_carries_what_would_need_a_wait_later():
    features = KeyedJaggedTensor(["a", "b"], tensor([1, 2, 3]), lengths=tensor([2, 1]))
    moved = features.to("meta")  # where nothing can be read
    moved.require_valid()
    assert moved.length_per_key() == [2, 1]


@pytest.mark.parametrize("sizes", [[-1, 4], [3], [2, 2], [2, 1]])
def test_a_wrong_length_per_key_is_refused(sizes):
    values, lengths = torch.tensor([1, 2, 3]), torch.tensor([1, 2])
    with pytest.raises(SerrateError, match="length_per_key"):
        KeyedJaggedTensor(["a", "b"], values, lengths=lengths, length_per_key=sizes).validate()


@pytest.mark.parametrize("value", ["text", 2**63])
def test_a_row_that_holds_no_id_is_refused(value):
    with pytest.raises(SerrateError, match="fits int64"):
        KeyedJaggedTensor.from_rows([{"a": value}])


@pytest.mark.parametrize("count", [13, 72, 400])
def test_many_pooled_outputs_are_views_with_their_own_gradients(count):
    keys, widths = [f"f{n}" for n in range(count)], [1 + n % 3 for n in range(count)]
    results = []
    for by_key in (True, False):
        leaf = torch.arange(2.0 * sum(widths)).view(2, -1).requires_grad_()
        keyed = KeyedTensor(keys, widths, leaf * 1)
        starts, values = keyed.offset_per_key(), keyed.values()
        parts = [
            keyed[key] if by_key else values[:, starts[n] : starts[n + 1]]
            for n, key in enumerate(keys)
        ]
        parts[7].mul_(3)
        sum(part.sum() * number for number, part in enumerate(parts)).backward()
        results.append([*parts, values, leaf.grad])
    torch.testing.assert_close(*results)
    with pytest.raises(KeyError, match="no feature 'g'"):
        keyed["g"]
