from importlib.util import find_spec

from serrate.bench.train.dlrm import Shape
from serrate.bench.train.latency import NETWORK
from serrate.bench.train.sharded import race_on_ranks
from serrate.testing import Workload

from .cases import on_two


@on_two
def test_the_sharded_race_agrees_with_torchrec_and_reports_each_mode(world):
    report = race_on_ranks([Shape(Workload(3, 5000, 8, 32), (8,), (8, 1))], True, rounds=1)
    peers = ["torchrec"] if find_spec("torchrec") else []
    contenders = ["serrate", *peers, "no exchange", "plain loop", "copy", "ids"]
    assert [row.contender for row in report.rows] == contenders
    # The exchanges of rows and of gradients cannot be hidden, so no mode escapes their delay.
    assert all(row.figures["median ms"] >= 2e3 * NETWORK for row in report.rows[-3:])
