import io
import signal
from collections import deque
from contextlib import redirect_stderr

import pytest
import torch
import torch.distributed as dist
from torch import nn

import serrate
from serrate import Hook, Trainer
from serrate.distributed.comm.shared_memory import Link
from serrate.metrics import Metrics, Scored
from serrate.training import hooks


class Given(nn.Module):
    """A batch is its own logits and labels."""

    def forward(self, batch):
        return nn.functional.binary_cross_entropy_with_logits(*batch), Scored(*batch)


class Clicks(nn.Module):
    def __init__(self):
        super().__init__()
        config = serrate.EmbeddingBagConfig(name="item", num_embeddings=30, embedding_dim=4)
        self.tables = serrate.EmbeddingBagCollection([config])
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, dense_features, sparse_features):
        return self.head(self.tables(sparse_features).values())


class At(Hook):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step(self, task):
        if task.step == self.step:
            self.act(task)


def fit(made, counts=(5, 5), kind=list, **options):
    torch.manual_seed(0)
    model = serrate.shard(serrate.models.WithLoss(Clicks()), sharding={"item": "row_wise"})
    torch.manual_seed(dist.get_rank())
    batches = []
    for ids in torch.randint(30, (counts[dist.get_rank()], 3 + dist.get_rank())):
        features = serrate.KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))
        batches.append(serrate.Batch(torch.empty(len(ids), 0), features, (ids % 2).float()))
    trainer = Trainer(model, serrate.optim.Adam(model.parameters(), lr=0.1), made, **options)
    return trainer.fit(kind(batches), kind(batches[:2]), epochs=3)


@pytest.mark.parametrize("world", [3])
def test_metrics_cover_the_rows_of_all_ranks_even_if_one_has_none(world):
    scores, labels = [([0.1, 0.2], [0, 1]), ([0.8, 0.9, 0.5], [0, 1, 0]), ([], [])][dist.get_rank()]
    batch = torch.tensor(scores).logit(), torch.tensor(labels).float()
    loss = -torch.tensor([0.9, 0.2, 0.2, 0.9, 0.5]).log().mean().item()
    expected = {"loss": loss, "auc": 2 / 3, "log_loss": loss}
    assert Trainer(Given(), None).evaluate([batch]) == pytest.approx(expected)
    metrics = Metrics(["auc"])
    metrics.update(Scored(*batch))
    metrics.merge_ranks()
    assert metrics.compute() == {"auc": pytest.approx(2 / 3)}


@pytest.mark.parametrize("world", [2])
def test_a_stop_on_one_rank_stops_both_at_that_step(world):
    task = fit([At(3 if dist.get_rank() else None, lambda task: task.stop("rank 1 says so"))])
    assert (task.step, task.stop_reason) == (3, "rank 1 says so")
    assert [record["rows"] for record in task.history] == [3 * 7, 2 * 7]


@pytest.mark.parametrize("kind", [list, deque])
@pytest.mark.parametrize("short", [0, 1])
@pytest.mark.parametrize("world", [2])
def test_an_epoch_lasts_as_long_as_the_rank_with_the_most_batches(world, short, kind):
    task = fit([], (short, 4), kind, evaluate_every=3)
    trained = [r for r in task.history if r["phase"] == "train"]
    rows = [sum(r["rows"] for r in trained if r["epoch"] == epoch) for epoch in range(3)]
    assert rows == [short * 3 + 4 * 4] * 3 and task.step == task.total_steps == 12
    assert {r["rows"] for r in task.history if r["phase"] == "valid"} == {short * 3 + 2 * 4}


@pytest.mark.parametrize("world", [2])
def test_a_model_that_was_not_sharded_gets_a_warning(world):
    for wrap in (nn.Sequential, serrate.shard, nn.parallel.DistributedDataParallel):
        model = wrap(nn.Linear(1, 1))
        with redirect_stderr(io.StringIO()) as said:
            Trainer(model, serrate.optim.SGD(model.parameters()), []).fit([])
        expected = wrap is nn.Sequential and dist.get_rank() == 0
        assert ("each rank trains its own" in said.getvalue()) == expected


@pytest.mark.parametrize(("counts", "kind"), [((5, 5), list), ((1, 5), deque)])
@pytest.mark.parametrize("world", [2])
def test_a_sharded_run_resumes_to_the_bit(world, counts, kind, tmp_path):
    def run(folder, fail_at=None):
        saving = hooks.Checkpoint(tmp_path / folder, resume=True, every_steps=1)
        failing = At(fail_at, lambda _: 1 / 0)
        task = fit([failing, hooks.MovingAverage(0.5), hooks.BestWeights(), saving], counts, kind)
        return [weight.detach() for weight in task.model.parameters()], task.metrics

    with pytest.raises(ZeroDivisionError):
        run("broken", fail_at=8)
    torch.testing.assert_close(run("broken"), run("unbroken"), rtol=0, atol=0)


@pytest.mark.parametrize("world", [2])
def test_the_trainer_adds_no_collective_to_a_step(world, tmp_path):
    started, by_step = [], []

    def counting(patch, owner, name):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, **k: started.append(name) or original(*a, **k))

    class Count(Hook):
        def on_step(self, task):
            by_step.append(len(started))

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_reduce", "all_gather", "all_to_all_single", "broadcast"):
            counting(patch, dist, name)
        counting(patch, Link, "start")
        usual = [hooks.MovingAverage(), hooks.TimeLimit(1e6), hooks.Checkpoint(tmp_path)]
        task = fit([Count(), *usual], (8, 8))
        with_trainer, by_step = by_step[4] - by_step[2], []
        pipeline = serrate.TrainPipeline(task.model.train(), task.optimizers)
        for _ in pipeline.run(task.train.batches):
            by_step.append(len(started))
    assert with_trainer == by_step[4] - by_step[2] > 0


@pytest.mark.parametrize("world", [2])
def test_a_signal_to_one_rank_saves_and_ends_both_a_step_later(world, tmp_path):
    sending = At(2 if dist.get_rank() else None, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as ended:
        fit([sending, hooks.Checkpoint(tmp_path)], (8, 8))
    assert ended.value.code == 128 + signal.SIGTERM
    assert [path.name for path in tmp_path.glob("*-step-*")] == ["0001-step-3"]
