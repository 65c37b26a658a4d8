import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from serrate.errors import SerrateError
from serrate.metrics import Means, Metrics, Scored, curve, runs


def scored(scores, labels, groups=None):
    return Scored(torch.tensor(scores).logit(), torch.tensor(labels), groups=groups)


def measure(names, *batches, **options):
    metrics = Metrics(names, **options)
    for batch in batches:
        metrics.update(batch)
    return metrics.compute(quiet=True), metrics.notes


def random_rows(seed, rows, distinct):
    rng = np.random.default_rng(seed)
    logits = rng.choice(rng.normal(size=distinct) * 2, rows)
    labels = (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(float)
    weights = rng.random(rows) * (rng.random(rows) < 0.9)
    labels[:2], weights[:2] = (0, 1), 1
    return logits, labels, weights


def in_batches(size, *columns):
    for start in range(0, len(columns[0]), size):
        yield Scored(*(torch.from_numpy(column[start : start + size]) for column in columns))


@given(st.integers(0, 999), st.integers(2, 300), st.sampled_from([1, 4, 999]), st.integers(1, 99))
def test_weighted_metrics_equal_scikit_learn_however_the_rows_are_batched(seed, rows, ties, size):
    logits, labels, weights = random_rows(seed, rows, ties)
    scores, rate = 1 / (1 + np.exp(-logits)), np.average(labels, weights=weights)
    log_loss = sk.log_loss(labels, scores, sample_weight=weights)
    expected = {
        "auc": sk.roc_auc_score(labels, logits, sample_weight=weights),
        "pr_auc": sk.average_precision_score(labels, logits, sample_weight=weights),
        "log_loss": log_loss,
        "normalized_entropy": log_loss / sk.log_loss(labels, [rate] * rows, sample_weight=weights),
        "calibration": np.average(scores, weights=weights) / rate,
        "rmse": sk.root_mean_squared_error(labels, logits, sample_weight=weights),
    }
    values, _ = measure(expected, *in_batches(size, logits, labels, weights))
    assert values == pytest.approx(expected, rel=1e-9)


@given(st.integers(0, 999), st.sampled_from([3, 999]))
def test_grouped_metrics_equal_scikit_learn_group_by_group(seed, ties):
    logits, labels, weights = random_rows(seed, 80, ties)
    weights += 0.1
    groups = np.random.default_rng(seed).choice([-5, 0, 2**62, 2**62 + 1, 7], 80)
    members = [groups == group for group in np.unique(groups)]
    mixed = [m for m in members if len(set(labels[m])) == 2]
    aucs = [sk.roc_auc_score(labels[m], logits[m], sample_weight=weights[m]) for m in mixed]
    expected = {"grouped_auc": np.average(aucs, weights=[weights[m].sum() for m in mixed])}
    liked = [m for m in members if labels[m].any()]
    for name, top in ("ndcg", None), ("ndcg@3", 3):
        gains = [sk.ndcg_score([labels[m]], [logits[m]], k=top) for m in liked]
        expected[name] = np.average(gains, weights=[weights[m].mean() for m in liked])
    values, _ = measure(expected, *in_batches(7, logits, labels, weights, groups))
    assert values == pytest.approx(expected, rel=1e-9)


def test_auc_is_of_the_whole_set_and_not_a_mean_of_batches():
    values, _ = measure(["auc"], scored([0.1, 0.9], [0, 0]), scored([0.8, 0.2], [1, 0]))
    assert values == {"auc": pytest.approx(2 / 3)}


def test_one_class_gives_nan_and_says_why():
    metrics = Metrics()
    metrics.update(scored([0.1, 0.9], [0, 0]))
    with pytest.warns(RuntimeWarning, match="auc is NaN: it needs both classes.*label is 0"):
        values = metrics.compute()
    assert math.isnan(values["auc"]) and values["log_loss"] > 0


def test_auc_ranks_huge_logits_and_tiny_scores():
    huge = Scored(torch.tensor([97.0, 98, 99]), torch.tensor([0, 1, 1]))
    assert measure(["auc", "log_loss"], huge)[0] == {"auc": 1, "log_loss": pytest.approx(97 / 3)}
    assert measure(["auc"], scored([0.001, 0.002, 0.003, 0.004], [0, 0, 1, 1]))[0] == {"auc": 1}


def test_grouped_auc_weighs_by_rows_and_reports_skipped_groups():
    users = torch.tensor([0, 0, 1, 1, 1, 2, 2])
    rows = scored([0.9, 0.1, 0.5, 0.5, 0.9, 0.3, 0.4], [1, 0, 1, 0, 0, 1, 1], users)
    values, notes = measure(["grouped_auc"], rows)
    assert values == {"grouped_auc": pytest.approx(0.55)}
    assert notes == ["grouped_auc skipped 1 of 3 groups, with one class only."]


@pytest.mark.parametrize("order", ["random", "rising", "narrowing"])
def test_a_large_set_stays_within_the_bound_in_bounded_memory(order, monkeypatch):
    monkeypatch.setattr(curve, "BINS", 2**10)
    logits, labels, weights = random_rows(0, 200_000, 10**6)
    logits[::10] = 0.25
    keys = {"random": np.arange(len(logits)), "rising": logits, "narrowing": -abs(logits)}
    rows = [column[np.argsort(keys[order])] for column in (logits, labels, weights)]
    metrics = Metrics(["auc", "pr_auc"], exact_rows=2**13)
    for batch in in_batches(1000, *rows):
        metrics.update(batch)
    values, held = metrics.compute(), metrics.state_dict()["tasks"][0]["curve"]
    assert values["auc"] == pytest.approx(
        sk.roc_auc_score(labels, logits, sample_weight=weights), abs=1e-4
    )
    assert values["pr_auc"] == pytest.approx(
        sk.average_precision_score(labels, logits, sample_weight=weights), abs=1e-3
    )
    assert sum(part.shape[1] for part in [held["recent"], *held["summaries"].values()]) < 25_000


@pytest.mark.parametrize("ties", [3, 9999])
def test_blocks_change_no_value(ties, monkeypatch):
    rows = *random_rows(0, 3000, ties), np.random.default_rng(0).zipf(1.3, 3000)
    names = ["auc", "pr_auc", "grouped_auc", "ndcg@3"]
    whole, notes = measure(names, *in_batches(700, *rows))
    for name, size in {"_RUN": 256, "_BLOCK": 128, "_STRIDE": 8}.items():
        monkeypatch.setattr(runs, name, size)
    assert measure(names, *in_batches(700, *rows)) == (pytest.approx(whole, rel=1e-12), notes)


def test_a_row_takes_the_bytes_that_the_manual_says():
    def peak(rows):
        logits, labels, _ = (part.astype(np.float32) for part in random_rows(0, rows, rows))
        tracemalloc.start()
        measure(["auc", "pr_auc"], *in_batches(8192, logits, labels))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    assert peak(1_500_000)[0] - peak(500_000)[0] < 9 * 1_000_000


def test_each_task_gets_the_metrics_of_its_kind():
    logits = torch.tensor([[1.0, 2, 5], [2, 1, 1]])
    labels = torch.tensor([[0.0, 0, 2], [1, 1, 5]])
    tasks = {"click": "binary", "buy": "binary", "watch": "regression"}
    values, _ = measure(["auc", "rmse"], Scored(logits, labels), tasks=tasks)
    rmse = pytest.approx(12.5**0.5)
    assert values == {"auc": 0.5, "auc/click": 1, "auc/buy": 0, "rmse": rmse, "rmse/watch": rmse}


def test_states_add_up_and_an_empty_one_adds_nothing():
    logits, labels, weights = random_rows(1, 90, 20)
    batches = list(in_batches(40, logits, labels, weights, np.arange(90) % 4))
    names = ["auc", "log_loss", "grouped_auc"]
    merged = Metrics(names)
    for held in [], batches[:1], batches[1:], [Scored(torch.empty(0), torch.empty(0))]:
        part = Metrics(names)
        for batch in held:
            part.update(batch)
        merged.add_state(part.state_dict())
    assert merged.compute() == pytest.approx(measure(names, *batches)[0])


def test_plots_follow_scikit_learn():
    logits, labels, _ = random_rows(2, 5000, 10**5)
    metrics = Metrics()
    metrics.update(Scored(logits, labels))
    false, true = metrics.tallies["0"].curve.roc()
    assert sk.auc(false, true) == pytest.approx(sk.roc_auc_score(labels, logits), abs=1e-3)
    scores, shares = metrics.tallies["0"].curve.reliability()
    tenths = np.argsort(logits).reshape(10, -1)
    np.testing.assert_allclose(shares, labels[tenths].mean(1), atol=0.01)
    np.testing.assert_allclose(scores, (1 / (1 + np.exp(-logits)))[tenths].mean(1), atol=0.01)


@pytest.mark.parametrize(
    ("name", "batches", "reason"),
    [
        ("auc", [], "no row"),
        ("auc", [scored([0.5, 0.6], [-1, 1])], "labels from 0 to 1"),
        ("auc", [scored([0.5, math.nan], [0, 1])], "1 scores are not finite"),
        ("ndcg", [scored([0.5, 0.6], [0, 1])], "no groups"),
        ("grouped_auc", [scored([0.5, 0.6], [0, 1], torch.tensor([1, 2]))], "every group has one"),
    ],
)
def test_an_undefined_metric_is_nan_with_its_reason(name, batches, reason):
    values, notes = measure([name], *batches)
    assert math.isnan(values[name]) and reason in notes[0]


@pytest.mark.parametrize(
    ("names", "batch", "message"),
    [
        (["accuracy"], None, "no metric 'accuracy'"),
        (["ndcg@0"], None, "no metric"),
        (["auc"], torch.ones(2), "reads Scored"),
        (["auc"], Scored(torch.ones(4, 3), torch.ones(4)), "one label for each logit"),
        (["auc"], Scored(torch.ones(2), torch.ones(2), torch.ones(3)), "one weight"),
        (["auc"], Scored(torch.ones(2), torch.ones(2), -torch.ones(2)), "negative"),
    ],
)
def test_bad_input_is_refused(names, batch, message):
    with pytest.raises(SerrateError, match=message):
        measure(names, batch)


def test_means_weigh_batches_by_their_rows():
    means = Means(right=lambda output: output > 0)
    means.update(torch.tensor([1, 1, 1]))
    means.update(torch.tensor([-1]))
    assert means.compute() == {"right": 0.75}
