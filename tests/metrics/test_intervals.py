"""Intervals against scipy and a bootstrap, and the paired test's errors by simulation."""

import numpy as np
import pytest
import torch

from serrate.metrics import Metrics, RetrievalMetrics, Retrieved, Scored
from serrate.metrics.intervals import FOLDS, Estimate, folds_of


def estimates(logits, labels, users, names=("auc", "log_loss")):
    metrics, (logits, labels, groups) = Metrics(names), map(torch.tensor, (logits, labels, users))
    metrics.update(Scored(logits, labels, groups=groups), folds_of(users))
    return metrics.estimates()


def clustered(random, users=300):
    """Rows whose users differ in taste and in activity, and their true logits."""
    ids = np.repeat(np.arange(users), random.lognormal(1.5, 1, users).astype(int) + 1)
    truth = random.normal(-1, 1, users)[ids] + random.normal(0, 0.7, len(ids))
    return truth, (random.random(len(ids)) < 1 / (1 + np.exp(-truth))).astype(float), ids


@pytest.mark.parametrize("count", [2, 5, 100])
def test_one_value_a_fold_gives_students_test(count):
    stats = pytest.importorskip("scipy.stats")
    values, sizes = np.random.default_rng(0).normal(0.2, 1, FOLDS), np.arange(FOLDS) < count
    estimate = Estimate.of_mean(values[:count].mean(), values * sizes, sizes * 1.0)
    expected = stats.ttest_1samp(values[:count], 0)
    assert estimate.interval() == pytest.approx(tuple(expected.confidence_interval()), rel=1e-3)
    above = stats.ttest_1samp(values[:count], 0, alternative="greater").pvalue
    assert estimate.p_value(1) == pytest.approx(above, rel=1e-3)


def test_errors_are_those_of_a_bootstrap_of_users():
    random, names = np.random.default_rng(0), ["auc", "pr_auc", "calibration", "grouped_auc"]
    truth, labels, users = clustered(random)
    logits, values = truth + random.normal(0, 1, 300)[users], []
    for _ in range(200):
        drawn = [np.flatnonzero(users == user) for user in random.integers(0, 300, 300)]
        rows, groups = np.concatenate(drawn), np.repeat(np.arange(300), list(map(len, drawn)))
        metrics = Metrics(names)
        metrics.update(Scored(logits[rows], labels[rows], None, groups))
        values.append(list(metrics.compute().values()))
    errors = [each.error for each in estimates(logits, labels, users, names).values()]
    assert errors == pytest.approx(np.std(values, axis=0), rel=0.25)


def test_a_lists_error_is_that_of_a_mean_over_users():
    hit, metrics = np.random.default_rng(0).random(5000) < 0.2, RetrievalMetrics(["hit_rate@1"])
    lists = Retrieved(torch.ones(5000, 1).long(), torch.tensor(hit).long())
    metrics.update(lists, folds_of(np.arange(5000)))
    assert metrics.estimates()["hit_rate@1"].error == pytest.approx(0.4 / 5000**0.5, rel=0.2)


def test_one_user_gives_no_interval():
    found = estimates(np.array([1.0, -1]), np.array([1.0, 0]), np.array([7, 7]))["auc"]
    assert found.value == 1
    assert np.isnan(found.interval()).all()


def test_bins_give_a_large_slices_auc_even_if_its_rows_come_sorted():
    random, exact, binned = (
        np.random.default_rng(0),
        Metrics(["auc"]),
        Metrics(["auc"], {"": "binary"}),
    )
    logits, binned.tallies[""].sorted_rows = np.sort(random.normal(-2, 1, 200_000)), 1000
    for part in np.split(logits, 20):
        scored = Scored(part, random.logistic(size=len(part)) < part)
        exact.update(scored)
        binned.update(scored, folds_of(np.arange(len(part))))
    assert 0 < abs(binned.compute()["auc"] - exact.compute()["auc"]) < 2e-4
