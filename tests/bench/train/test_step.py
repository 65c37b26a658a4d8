"""The training races check what they compare. Nothing here asserts a speed."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate import SerrateError
from serrate.bench.peers.torch import learner
from serrate.bench.train.dlrm import Shape, serrate_learner
from serrate.bench.train.quality import race_to_quality
from serrate.bench.train.step import check_learners, race_steps
from serrate.testing import Workload

SHAPE = Shape(Workload(5, 100, 16, 256, bag=2), (64, 16), (64, 1))


@pytest.mark.parametrize("peer", ["torch", "torchrec"])
def test_a_step_agrees_with_the_peers_and_is_reported_beside_it(peer):
    pytest.importorskip(peer)
    report = race_steps([SHAPE], [peer], rounds=1)
    assert {"serrate", "serrate bf16", peer} <= {row.contender for row in report.rows}
    assert report.speed_ups()[peer]["least"] > 0


def test_a_peer_that_trains_differently_stops_the_race():
    ours = serrate_learner(SHAPE, SHAPE.batches(1))
    theirs = learner(SHAPE, ours.weights, ours.batches)
    with theirs as peer, pytest.raises(SerrateError, match="away from ours"):
        peer.optimizers[1].param_groups[0]["lr"] *= 1.2
        check_learners({"serrate": ours, "torch": peer})


def test_the_plain_deepfm_learns_from_categories_and_padded_lists(tmp_path):
    pytest.importorskip("pandas")
    from serrate.bench.peers.deepfm import train_plainly

    rng = np.random.default_rng(0)
    tags = [rng.choice(list("abcd"), rng.integers(3), replace=False).tolist() for _ in range(5000)]
    rows = {
        "y": [int("a" in row) for row in tags],
        "user": rng.integers(5, size=5000),
        "tags": tags,
    }
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")
    assert train_plainly([str(tmp_path / "rows.parquet")] * 3, "y", 0.95)["auc"] >= 0.95


def test_the_race_to_quality_names_a_missing_file(tmp_path):
    (tmp_path / "train.csv").touch()
    with pytest.raises(SerrateError, match=r"has no valid\.parquet"):
        race_to_quality(tmp_path, "label", 0.9, None, against_plain=True)
