import math

import pytest
import torch
import torch.nn.functional as F

from serrate import SerrateError, ops


def make(queries, items, width):
    torch.manual_seed(0)
    vectors = [torch.randn(count, width).requires_grad_() for count in (queries, items)]
    return *vectors, torch.randint(items, (queries,))


def assert_same(found, wanted, inputs):
    found, wanted = ([loss, *torch.autograd.grad(loss, inputs)] for loss in (found, wanted))
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 3, 5), (130, 2100, 64), (1100, 70, 83)])
def test_the_full_loss_is_torchs_cross_entropy(backend, sizes):
    queries, items, targets = make(*sizes)
    wanted = F.cross_entropy(queries @ items.T, targets)
    assert_same(ops.softmax_loss(queries, items, targets), wanted, [queries, items])


def test_the_sampled_loss_corrects_by_log_q_masks_hits_and_weighs_queries(backend):
    queries, items, targets = make(90, 20, 16)
    drawn, log_q, weights = torch.randint(20, (33,)), torch.rand(20).log(), torch.rand(90) - 0.2
    scores = queries @ items.T - log_q
    rivals = scores[:, drawn].masked_fill(targets[:, None] == drawn, -math.inf)
    losses = -torch.cat([scores.gather(1, targets[:, None]), rivals], 1).log_softmax(1)[:, 0]
    found = ops.softmax_loss(queries, items, targets, negatives=drawn, log_q=log_q, weights=weights)
    assert_same(found, (losses * weights).mean(), [queries, items])


@pytest.mark.parametrize("sizes", [(200, 70, None), (1100, 30, 50), (65, 2100, None)])
def test_excluded_items_do_not_compete_for_their_spans_of_queries(backend, sizes):
    count, size, draws = sizes
    queries, items, targets = make(count, size, 8)
    drawn = torch.arange(size) if draws is None else torch.randint(size, (draws,))
    spans = torch.cat([torch.randint(size, (150, 1)), torch.randint(count + 1, (150, 2))], 1)
    barred, log_q = F.one_hot(targets, size).bool(), torch.rand(size).log()
    for item, start, end in spans.tolist():
        barred[start:end, item] = True
    scores = queries @ items.T - log_q
    rivals = scores.masked_fill(barred, -math.inf)[:, drawn]
    wanted = -torch.cat([scores.gather(1, targets[:, None]), rivals], 1).log_softmax(1)[:, 0].mean()
    given = {"negatives": draws and drawn, "log_q": log_q, "exclude": spans}
    assert_same(ops.softmax_loss(queries, items, targets, **given), wanted, [queries, items])


def test_parts_of_the_items_merge_even_where_scores_are_huge(backend):
    queries, items, _ = make(9, 300, 8)
    parts = [ops.log_sum_exp(queries * 50, part) for part in items.split([0, 1, 299])]
    assert parts[0].tolist() == [-math.inf] * 9
    wanted = (queries * 50 @ items.T).logsumexp(1)
    torch.testing.assert_close(torch.stack(parts).logsumexp(0), wanted)


@pytest.mark.parametrize(("count", "drawn"), [(0, [1]), (3, []), (1, None)])
def test_no_queries_or_no_rivals_give_zeros(backend, count, drawn):
    queries, items, targets = make(count, 4, 8)
    negatives = targets if drawn is None else torch.tensor(drawn)
    loss = ops.softmax_loss(queries, items, targets, negatives=negatives)
    assert loss == 0 and not any(g.any() for g in torch.autograd.grad(loss, [queries, items]))


def test_a_nan_item_makes_every_total_nan(backend):
    queries, items, _ = make(3, 200, 8)
    items.data[5, 0] = math.nan
    assert ops.log_sum_exp(queries, items).isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, -1])}, "targets holds -1"),
        ({"negatives": torch.tensor([4])}, "Give 0 to 3"),
        ({"exclude": torch.tensor([[1, 2]])}, "a span of the queries"),
        ({"log_q": torch.ones(2)}, "one for each item"),
        ({"weights": torch.ones(2, 1)}, "one for each query"),
        ({"items": torch.ones(4, 7)}, r"\[N, D\] and \[M, D\]"),
    ],
)
def test_mistakes_are_refused(change, message):
    given = dict(zip(["queries", "items", "targets"], make(2, 4, 8), strict=True))
    with pytest.raises(SerrateError, match=message):
        ops.softmax_loss(**given | change)
