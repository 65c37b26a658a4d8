"""What the planner says that a rank will hold, beside the most that it is measured to hold."""

import sys

import pytest
import torch

from serrate import EmbeddingBagCollection, Trainer, optim, shard
from serrate.bench.tables.memory import watch_memory
from serrate.distributed import plan_of, ranks
from serrate.distributed.launch import run_workers
from serrate.models import DLRM, WithLoss
from serrate.testing import Workload
from serrate.training import hooks
from tests.gpu import card
from tests.kernels.cuda.test_through_modules import clicks

WORLD = 2 if card.NAME == "cpu" else torch.cuda.device_count()
CASES = {
    "RowWiseAdagrad": {"t0": "row_wise", "t1": "table_wise", "t2": "data_parallel"},
    "Adam": {"t0": "column_wise", "t1": "row_wise", "t2": "table_wise"},
}


def train(workload, name, folder):
    batches = clicks(workload, 4)
    peak = watch_memory(torch.empty(0, device=card.NAME).device)
    tables = EmbeddingBagCollection(workload.configs(), device="meta")
    model = shard(
        WithLoss(DLRM(tables, 1, [32], [512, 512, 1])),
        CASES[name],
        device=card.NAME,
        batch_size=workload.batch * WORLD,
        bag_lengths=dict.fromkeys(["f0", "f1", "f2"], 4),
        optimizer=name,
        average=True,
    )
    made = [hooks.MovingAverage(), hooks.BestWeights(), hooks.Checkpoint(folder)]
    Trainer(model, getattr(optim, name)(model.parameters()), made).fit(batches, batches[:1])
    return peak(), plan_of(model).loads[ranks.rank()].memory


def measure(name, folder):
    train(Workload(3, 100, 32, 1024, 4), name, folder / "first")  # Kernels load meanwhile.
    rows = 1_000_000 * WORLD, 500_000, 50_000
    return ranks.gather(train(Workload(3, rows, 32, 1024, 4), name, folder / "second"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("name", CASES)
def test_a_ranks_peak_memory_is_near_its_plan(device, name, tmp_path):
    found = run_workers(measure, WORLD, name, tmp_path, device=card.NAME)
    print([f"{peak / 1e6:.0f} MB of {planned / 1e6:.0f} MB planned" for peak, planned in found])
    for peak, planned in found:
        # A plan leaves 15% of the memory to activations and the runtime.
        assert 0.85 * planned < peak < planned / 0.85
