import pytest
import torch
import torch.nn.functional as F

import serrate
from serrate import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor, SerrateError, optim
from serrate.embedding import table_softmax_loss, table_top_k


def tables(**options):
    torch.manual_seed(0)
    return EmbeddingCollection([EmbeddingConfig(50, 8, "item", **options)])


@pytest.mark.parametrize("drawn", [None, [3, 9, 9, 20]])
def test_a_step_moves_only_the_rows_that_competed_and_as_torch_would(drawn):
    (table,), queries, targets = tables().tables(), torch.randn(3, 8), torch.tensor([1, 1, 7])
    plain = table.weight.detach().clone().requires_grad_()
    scores, optimizer = queries @ plain.T, optim.SGD(table.parameters(), lr=1.0)
    rivals = (
        scores
        if drawn is None
        else torch.cat([scores[range(3), targets, None], scores[:, drawn]], 1)
    )
    F.cross_entropy(rivals, targets * (drawn is None)).backward()
    table_softmax_loss(table, queries, targets, negatives=drawn and torch.tensor(drawn)).backward()
    assert type(table.weight.grad) is not torch.Tensor  # It is rows, and no matrix.
    optimizer.step()
    torch.testing.assert_close(table.weight.detach(), (plain - plain.grad).detach())


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_top_k_ranks_the_rows_that_a_lookup_gives(bits, monkeypatch):
    monkeypatch.setattr("serrate.embedding.scoring._BLOCK", 100)
    collection = tables() if bits == 32 else serrate.quantize(tables(), bits)
    every = KeyedJaggedTensor.from_rows([{"item": list(range(50))}])
    queries, allowed = torch.randn(2, 8), torch.arange(50) % 3 > 0
    scores = (queries @ collection(every)["item"].values().T).where(allowed, -torch.inf)
    seen = serrate.JaggedTensor(scores.argmax(1), lengths=torch.tensor([1, 1]))
    found = table_top_k(collection.tables()[0], queries, 5, exclude=seen, allowed=allowed)
    torch.testing.assert_close(tuple(found), tuple(each[:, 1:] for each in scores.topk(6)))


def test_dynamic_ids_are_refused():
    with pytest.raises(SerrateError, match="dynamic ids"):
        table_top_k(tables(dynamic=serrate.DynamicIds()).tables()[0], torch.ones(1, 8), 1)
