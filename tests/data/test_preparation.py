"""Which rows train and which validate, the cache, and the loader."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from serrate.data.loader import permute
from serrate.data.sources import delimited, fingerprint
from serrate.errors import SerrateError


@pytest.fixture
def numbered(fit):
    """Prepare rows whose label is their number."""

    def run(rows, **settings):
        columns = {"x": np.arange(rows) % 7 + 0.5, "tags": [["a"] * (at % 3) for at in range(rows)]}
        table = pa.table(columns | {"day": np.arange(rows)[::-1] // 10, "n": np.arange(rows)})
        return fit(table, label="n", **settings)

    return run


def numbers(batches):
    return [int(n) for batch in batches for n in batch.labels]


def test_the_seed_chooses_a_tenth_to_hold_out(numbered):
    first, other = (numbered(1000, holdout=0.1, seed=seed) for seed in (0, 1))
    train, valid = numbers(first.train.loader(64)), numbers(first.valid.loader(64))
    assert len(valid) == 100
    assert sorted(train + valid) == list(range(1000))
    assert len(set(valid) & set(numbers(other.valid.loader(64)))) < 30


def test_a_split_by_time_holds_out_the_latest_whole_days(numbered):
    assert numbers(numbered(200, holdout=0.12, split_by="day").valid.loader(64)) == list(range(30))


def test_a_split_by_a_timestamp_in_text(log, fit):
    rows = [row | {"n": at} for at, row in enumerate(log)]
    held = numbers(fit(rows, label="n", holdout=0.1, split_by="seen_at").valid.loader(64))
    assert held == sorted(sorted(range(200), key=lambda at: log[at]["seen_at"])[-20:])


def test_validation_rows_shape_nothing(fit, contents):
    train = pa.table({"x": list("aabb"), "n": [1.5, 2.5, 3.5, 4.5]})
    prepared = fit(train, pa.table({"x": list("zzzb"), "n": [100.0] * 4}))
    np.testing.assert_equal(prepared.encoder.state(), fit(train).encoder.state())
    assert contents(prepared.valid)[1][:3] == [0, 0, 0]
    assert prepared.summary.columns[0].unknown == 0.75


def test_weights_and_groups_reach_the_batch(fit):
    table = pa.table({"user": list("abab"), "w": [1, 2, 0.5, 0], "y": [0, 1, 1, 0]})
    [batch] = fit(table, label="y", weight="w", group="user").train.loader(4)
    assert batch.weights.tolist() == [1, 2, 0.5, 0]
    assert batch.groups[0] == batch.groups[2] != batch.groups[1] == batch.groups[3]
    assert batch.sparse_features.keys() == ["user"]
    with pytest.raises(SerrateError, match="sample weight must be"):
        fit(table.set_column(1, "w", [[1, -1, 1, 1]]), label="y", weight="w")


def test_the_size_of_the_blocks_changes_nothing(log, as_csv, save, fit, contents, monkeypatch):
    whole = fit(save(as_csv(log), "whole.csv"), label="clicked", holdout=0.2)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100)
    cut = fit(save(as_csv(log), "cut.csv"), label="clicked", holdout=0.2)
    np.testing.assert_equal(cut.encoder.state(), whole.encoder.state())
    assert [contents(cut.train), contents(cut.valid)] == [
        contents(whole.train),
        contents(whole.valid),
    ]


def test_memory_does_not_grow_with_the_rows(save, fit, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 16)
    lines = "".join(f"{at % 2},u{at % 1000},{at}.5\n" for at in range(100_000))

    def peak(copies):
        path = save(lines * copies, f"{copies}.csv")
        tracemalloc.start()
        try:
            assert len(fit(path, label="c0").train) == 100_000 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    fit(save(lines[: lines.index("\n", 999)]), label="c0")  # Loading kernels takes memory too.
    assert peak(10) < 1.5 * peak(1)


def test_the_cache_is_reused_until_the_file_or_a_setting_changes(save, fit, contents):
    path = save("x,y\na,0\na,1\nb,1\nb,1\n")
    assert [fit(path, label="y").reused for _ in range(2)] == [False, True]
    assert not fit(path, label="y", min_count=1).reused
    before, digest = path.stat(), fingerprint(path)
    path.write_text("x,y\na,1\na,0\nb,1\nb,1\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(fit(path, label="y").train)[4] == [[1], [0], [1], [1]]
    assert digest != fingerprint(path) == fingerprint(save(path.read_bytes(), "copy.csv"))


@pytest.mark.parametrize("name", ["train.rows", "0.map", "dataset.json", "encoder.safetensors"])
def test_a_cache_that_was_cut_short_is_made_again(name, log, fit, contents):
    prepared = fit(log, label="clicked")
    expected = contents(prepared.train)
    os.truncate(prepared.folder / name, 8)
    again = fit(log, label="clicked")
    assert not again.reused
    assert contents(again.train) == expected


def test_runs_that_start_together_encode_once(log, fit):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: fit(log, label="clicked").reused, range(3)))
    assert sorted(runs) == [False, True, True]


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 65_537])
def test_a_shuffle_is_a_permutation(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, 0, 0)), np.arange(size))


def test_one_batch_draws_evenly_on_the_whole_of_a_huge_set():
    size = 4 * 10**9
    tenths = np.bincount(permute(np.arange(10_000), size, 0, 0) * 10 // size)
    assert np.abs(tenths - 1000).max() < 130


def test_each_epoch_has_its_own_order_and_can_be_resumed(numbered):
    train = numbered(100).train
    loader = train.loader(16, shuffle=True, seed=3)
    first, second = numbers(loader), numbers(loader)
    assert sorted(first) == sorted(second) == list(range(100))
    assert second != first != numbers(train.loader(16, shuffle=True, seed=4))
    resumed = train.loader(16, shuffle=True, seed=3)
    resumed.seek(1, 2)
    assert numbers(resumed) == second[32:]


def test_a_shuffled_row_keeps_its_features(numbered):
    for batch in numbered(100, features={"x": {"scaling": "none"}}, ignore="day").train.loader(
        16, shuffle=True
    ):
        assert batch.dense_features[:, 0].equal(batch.labels % 7 + 0.5)
        assert batch.sparse_features["tags"].lengths().tolist() == (batch.labels % 3).tolist()


def test_ranks_share_each_batch_and_take_as_many_steps(numbered):
    train = numbered(33).train
    ranks = [list(train.loader(16, shuffle=True, rank=r, world_size=3)) for r in range(3)]
    assert [numbers(step) for step in zip(*ranks, strict=True)] == [
        numbers([batch]) for batch in train.loader(16, shuffle=True)
    ]
    assert [len(batches[-1]) for batches in ranks] == [1, 0, 0]
