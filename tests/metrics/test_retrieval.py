import math

import numpy as np
import pytest
import torch

from serrate import JaggedTensor, SerrateError
from serrate.metrics import RetrievalMetrics, Retrieved
from serrate.metrics.metrics import direction_of


def bags(rows):
    return JaggedTensor.from_dense([torch.tensor(row, dtype=torch.int64) for row in rows])


def test_values_worked_out_on_paper():
    names = ["hit_rate@1", "hit_rate@3", "recall@3", "mrr@3", "coverage@1", "coverage@3"]
    metrics = RetrievalMetrics(names, items=10)
    lists = torch.tensor([[5, 1, 2], [5, -1, -1], [7, 8, 5]])
    metrics.update(Retrieved(lists, bags([[2, 1, 1, 9, 4], [5, -1], []])))
    assert list(metrics.compute().values()) == [0.5, 1, 0.5, 0.75, 0.2, 0.5]
    assert metrics.notes == ["1 users with no relevant item are left out."]
    assert {direction_of(name) for name in names} == {"max"}


def test_ndcg_is_scikit_learns_however_the_users_are_batched():
    ndcg_score = pytest.importorskip("sklearn.metrics").ndcg_score
    rng = np.random.default_rng(0)
    scores, truth = rng.random((50, 30)), rng.random((50, 30)) < rng.random((50, 1)) / 2
    truth[:, 0] = True
    metrics, taken = RetrievalMetrics(["ndcg@3", "ndcg@10"]), bags([*map(np.flatnonzero, truth)])
    for rows in (slice(7), slice(7, 7), slice(7, 50)):
        metrics.update(
            Retrieved(torch.tensor(scores[rows]).topk(12).indices, taken.select_rows(rows))
        )
    wanted = {f"ndcg@{k}": ndcg_score(truth, scores, k=k) for k in (3, 10)}
    assert metrics.compute() == pytest.approx(wanted)


def test_no_users_give_nan_and_mistakes_are_refused():
    assert math.isnan(RetrievalMetrics("mrr@5").compute(quiet=True)["mrr@5"])
    with pytest.raises(SerrateError, match="at least 10 places"):
        RetrievalMetrics().update(Retrieved(torch.zeros(1, 5).long(), torch.zeros(1).long()))
    with pytest.raises(SerrateError, match="Pass items="):
        RetrievalMetrics("coverage@5")
    with pytest.raises(SerrateError, match="no metric 'recall'"):
        RetrievalMetrics("recall")
