import copy

import pytest
import torch
import torch.distributed as dist

import serrate
from serrate import JaggedTensor, SerrateError, ops, optim
from serrate.checkpoint import load_state, save_state
from serrate.embedding import table_softmax_loss, table_top_k
from serrate.metrics import RetrievalMetrics, Retrieved
from serrate.models import HSTU, WithSoftmaxLoss
from tests.models.retrieval.test_retrievers import build, walks


@pytest.mark.parametrize("world", [2])
@pytest.mark.parametrize("kind", ["row_wise", "table_wise", "data_parallel"])
def test_a_sharded_table_scores_and_learns_as_a_whole_one(world, kind):
    rank, tables = (
        dist.get_rank(),
        serrate.EmbeddingCollection([serrate.EmbeddingConfig(21, 8, "i")]),
    )
    plain = tables.tables()[0].weight.detach().clone().requires_grad_()
    (table,) = serrate.shard(tables, kind).tables()
    optimizer, log_q = optim.SGD(tables.parameters(), lr=1.0), torch.rand(21).log()
    for counts, sampled in [((3, 5), False), ((4, 0), True), ((2, 6), True)]:
        queries = [torch.randn(count, 8, requires_grad=True) for count in counts]
        targets = [torch.randint(21, (count,)) for count in counts]
        drawn = [torch.randint(21, (4 + n,)) if sampled else None for n in range(world)]
        losses = [
            ops.softmax_loss(q, plain, t, negatives=n, log_q=log_q)
            for q, t, n in zip(queries, targets, drawn, strict=True)
        ]
        for_rows, for_own = torch.autograd.grad(sum(losses), [plain, own := queries[rank]])
        optimizer.zero_grad()
        loss = table_softmax_loss(table, own, targets[rank], negatives=drawn[rank], log_q=log_q)
        loss.backward()
        optimizer.step()
        plain.data -= for_rows / world
        torch.testing.assert_close([loss, own.grad], [losses[rank], for_own])
        seen = JaggedTensor(targets[rank], lengths=torch.ones_like(targets[rank]))
        filters = {"exclude": seen, "allowed": log_q > -2}
        wanted = ops.top_k(own, plain, 21, **filters)
        torch.testing.assert_close(table_top_k(table, own, 21, **filters), wanted)
    if kind == "row_wise":
        with pytest.raises(SerrateError, match="targets holds 21"):
            table_softmax_loss(table, torch.ones(1, 8), torch.tensor([20 + rank]))


@pytest.mark.parametrize("world", [2])
def test_a_retriever_shards_pipelines_and_checkpoints(world, tmp_path):
    plain = WithSoftmaxLoss(build(HSTU, unknown_time=0.0))
    sharded = serrate.shard(copy.deepcopy(plain), "row_wise")
    batches = [walks([3, 5 + n, 0], negatives=torch.arange(n, n + 4)) for n in range(4)]
    optimizer = optim.SGD(plain.parameters(), lr=0.01)
    for pair in (batches[:2], batches[2:]):
        optimizer.zero_grad()
        (sum(plain(batch)[0] for batch in pair) / world).backward()
        optimizer.step()
    pipeline = serrate.TrainPipeline(sharded, optim.SGD(sharded.parameters(), lr=0.01))
    assert len(list(pipeline.run(batches[dist.get_rank() :: world]))) == 2
    save_state(tmp_path / "state", sharded)
    load_state(tmp_path / "state", loaded := WithSoftmaxLoss(build(HSTU)))
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("world", [2])
def test_metrics_of_lists_merge_over_ranks(world):
    metrics, rank = RetrievalMetrics(["mrr@2", "coverage@2"], items=10), dist.get_rank()
    ids, taken = [([[1, 2]], [2]), ([[2, 3], [3, 4]], [2, 9])][rank]
    metrics.update(Retrieved(torch.tensor(ids), torch.tensor(taken)))
    metrics.merge_ranks()
    assert metrics.compute() == {"mrr@2": 0.5, "coverage@2": 0.4}
