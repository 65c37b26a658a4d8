from dataclasses import dataclass

import pytest
import torch
from torch import tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from serrate import Batch, JaggedTensor, KeyedJaggedTensor, SerrateError
from serrate.sparse.pytrees import clone, count_rows, to_device, without_rows


def row(ids, label):
    features = KeyedJaggedTensor.from_rows([{"a": ids}])
    return Batch(torch.full((1, 2), label), features, tensor([label]))


ROWS = [row([1], 0.0), row([], 1.0), row([7, 8], 2.0)]


def test_a_data_loader_collates_rows_that_can_then_be_selected():
    (batch,) = DataLoader(ROWS, batch_size=3)
    assert batch.sparse_features.lengths().tolist() == [1, 0, 2]
    picked = batch.select_rows([2, 0])
    assert [bag.tolist() for bag in picked.sparse_features["a"].to_dense()] == [[7, 8], [1]]
    assert picked.labels.tolist() == picked.dense_features[:, 0].tolist() == [2, 0]
    assert picked.weights is None


def test_a_batch_is_cloned_within_one_compiled_graph():
    copy = torch.compile(lambda batch: batch.clone(), fullgraph=True, backend="eager")(ROWS[2])
    copy.sparse_features.values().add_(1)
    assert copy.sparse_features.values().tolist() == [8, 9]
    assert ROWS[2].sparse_features.values().tolist() == [7, 8]


def test_labels_in_only_some_batches_are_refused():
    with pytest.raises(SerrateError, match="only some batches have labels"):
        Batch.collate([ROWS[0], Batch(ROWS[1].dense_features, ROWS[1].sparse_features)])


@dataclass(frozen=True)
class Own:
    name: str
    inner: Batch


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda batch: batch, lambda batch: batch),
        (lambda batch: {"id": 7, "x": ("text", batch)}, lambda tree: tree["x"][1]),
        (lambda batch: [Own("text", batch)], lambda tree: tree[0].inner),
    ],
)
def test_any_nesting_of_a_batch_is_moved_counted_copied_and_emptied(wrap, unwrap):
    batch = wrap(Batch.collate(ROWS))
    leaves = pytree.tree_leaves(unwrap(to_device(batch, "meta")))
    assert [leaf.device.type for leaf in leaves] == ["meta"] * 4
    assert unwrap(batch).labels.is_cpu
    assert count_rows(batch) == 3
    assert unwrap(to_device(batch, "cpu")) is unwrap(batch)
    for copy, own in zip(*map(pytree.tree_leaves, map(unwrap, (clone(batch), batch))), strict=True):
        assert torch.equal(copy, own) and copy.data_ptr() != own.data_ptr()
    assert [len(leaf) for leaf in pytree.tree_leaves(unwrap(without_rows(batch)))] == [0] * 4


def test_named_fields_follow_their_rows():
    def batch(first):
        ids = KeyedJaggedTensor.from_rows([{"a": first}, {"a": first + 1}])
        bags = JaggedTensor.from_dense([torch.arange(first), torch.arange(first + 1)])
        vectors = torch.tensor([[first, 0.5], [first + 1, 0.5]])
        return Batch(torch.zeros(2, 0), ids, fields={"vector": vectors, "history": bags})

    picked = Batch.collate([batch(0), batch(2)]).select_rows([3, 0]).clone()
    assert picked.sparse_features.values().tolist() == [3, 0]
    assert picked.fields["vector"].tolist() == [[3, 0.5], [0, 0.5]]
    assert [bag.tolist() for bag in picked.fields["history"].to_dense()] == [[0, 1, 2], []]
    assert picked.to("meta").fields["history"].values().is_meta
    with pytest.raises(SerrateError, match="only some batches have vector"):
        Batch.collate([batch(0), Batch(torch.zeros(2, 0), batch(0).sparse_features)])
