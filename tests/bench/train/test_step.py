"""The training races check what they compare. Nothing here asserts a speed."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate import SerrateError
from serrate.bench.peers.torch import learner
from serrate.bench.train import busy, layers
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


def test_layers_are_timed_only_if_their_gradients_agree(monkeypatch):
    shapes = [(8, (6, 5, 4))]
    found = [(row.case, row.contender) for row in layers.race_layers(shapes, 1).rows]
    assert found == [("B=8, 6-5-4", "serrate"), ("B=8, 6-5-4", "torch")]
    monkeypatch.setattr(layers.MLP, "__call__", lambda self, x: 1.1 * self.forward(x))
    with pytest.raises(SerrateError, match="away from ours"):
        layers.race_layers(shapes, 1)


def test_the_busy_race_starts_its_two_trainings_together(monkeypatch):
    epochs, both = [], threading.Barrier(2, timeout=60)

    def run(*line, **_):
        epochs.extend(word for word in line if word.startswith("--epochs"))
        if len(epochs) > 2:
            both.wait()

    monkeypatch.setattr(busy, "run_module", run)
    busy.race_together(1, rows=1000, epochs=3)
    assert epochs == ["--epochs=1"] + ["--epochs=3"] * 3


@pytest.mark.slow
def test_the_busy_race_reports_two_trainings_as_a_multiple_of_one():
    one, two = busy.race_together(1, rows=1000, epochs=1).rows
    assert (one.contender, two.contender) == ("one", "two at once")
    assert two.figures["times one's"] > 0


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
