"""Every model in every floating type, against itself in float32."""

import copy

import pytest
import torch

from serrate import EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor, ops, optim
from serrate.models import HSTU, SASRec, TwoTower
from serrate.models.base import TableSpec
from serrate.models.ranking.spec import MODELS, LabelSpec, RankerSpec
from serrate.testing import Workload

OPTIONS = {"din": {"target": "item", "history": "seen"}, "dcnv2": {"batch_norm": True}}
CASES = [(name, OPTIONS.get(name, {})) for name in MODELS] + [("dlrm", {"cross_layers": 1})]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_converted_model_scores_nearly_alike_and_trains(name, options, dtype):
    torch.manual_seed(0)
    tables = [TableSpec("user", 9, 8, ["user"]), TableSpec("item", 9, 8, ["item", "seen"])]
    options = options | {"layer_sizes": [16]}
    exact = RankerSpec(name, tables, 2, [LabelSpec("y")], options, 4, init_std=0.3).build()
    model, dense = copy.deepcopy(exact).to(dtype), torch.randn(200, 2)
    lengths = torch.cat([torch.ones(400, dtype=torch.int64), torch.randint(4, (200,))])
    ids = torch.randint(9, (int(lengths.sum()),))
    sparse = KeyedJaggedTensor(["user", "item", "seen"], ids, lengths=lengths)
    optimizer, expected = optim.SGD(model.parameters(), lr=0.1), exact(dense, sparse)
    for numbers in (dense, dense.to(dtype)):
        logits = model(numbers, sparse)
        assert logits.dtype == dtype
        limit = max(1e-5, 8 * torch.finfo(dtype).eps)
        torch.testing.assert_close(logits.float(), expected, rtol=limit, atol=limit)
    before = [table.detach().clone() for table in optim.split_parameters(model)[0]]
    logits.sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, optim.split_parameters(model)[0], before))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("kind", [TwoTower, SASRec, HSTU])
def test_a_converted_retriever_has_nearly_the_same_loss(kind, dtype):
    torch.manual_seed(0)
    workload = Workload(2, 9, 8, 6)
    exact = kind(EmbeddingBagCollection(workload.configs()), 1, temperature=1.0).eval()
    inputs, losses = (torch.randn(6, 1), *workload.requests(1)), []
    for model in (exact, copy.deepcopy(exact).to(dtype)):
        items = model.items(*inputs)
        queries = model(JaggedTensor(items, lengths=torch.tensor([4, 2])))
        losses.append(ops.softmax_loss(queries, model.keys(items), torch.tensor([5, 0])))
        losses[-1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), abs=0.03)
