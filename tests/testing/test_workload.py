import numpy as np
import pytest
import torch

from serrate import SerrateError
from serrate.testing import Workload


def ids_of(load, count=1, seed=0):
    return [request["f0"].values().numpy() for request in load.requests(count, seed=seed)]


def test_requests_follow_the_seed_and_fit_their_tables():
    load = Workload(3, (3, 50, 1000), 4, 200, (1, 0, 7), alpha=1.2, weighted=True)
    first, again, other = (load.requests(1, seed=seed)[0].validate() for seed in (1, 1, 2))
    assert torch.equal(first.values(), again.values())
    assert not torch.equal(first.values(), other.values())
    assert first.length_per_key() == [200, 0, 1400]
    assert first["f0"].values().unique().tolist() == [0, 1, 2]
    assert first.weights().shape == (1600,)


def test_zipf_ids_have_the_laws_frequencies_and_their_hot_rows_are_scattered():
    counts = np.bincount(*ids_of(Workload(1, 100_000, 4, 50_000, alpha=2.0)))
    hottest = counts.argsort()[::-1][:3]
    expected = 6 / np.pi**2 / np.array([1, 4, 9])
    np.testing.assert_allclose(counts[hottest] / 50_000, expected, rtol=0.05)
    assert np.diff(np.sort(hottest)).min() > 1000


def test_ids_are_uniform_at_an_alpha_of_one_or_less():
    counts = np.bincount(*ids_of(Workload(1, 10, 4, 50_000, alpha=1.0)))
    np.testing.assert_allclose(counts, 5000, rtol=0.05)


def test_a_share_of_ids_comes_from_the_previous_request():
    first, second = ids_of(Workload(1, 10**9, 4, 10_000, reuse=0.3), 2)
    assert np.isin(second, first).mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(("options", "deviation"), [({"poisson": True}, 5), ({"sigma": 3}, 3)])
def test_bag_lengths_vary_as_asked(options, deviation):
    lengths = Workload(1, 10, 4, 5000, 25, **options).requests(1)[0].lengths().float()
    assert (lengths.mean(), lengths.std()) == pytest.approx((25, deviation), abs=0.2)


def test_mlperfs_tables_hold_204_million_rows():
    assert sum(Workload.mlperf(row_cap=10**9).rows) == 204_184_588


def test_sizes_must_be_one_or_one_a_table():
    with pytest.raises(SerrateError, match="width has 2 sizes for 3 tables"):
        Workload(3, 10, (4, 8), 5)
