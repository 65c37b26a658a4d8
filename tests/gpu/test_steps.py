"""The Trainer's steps on the device give the CPU's numbers, and never make the host wait."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

from serrate import EmbeddingBagCollection, JaggedTensor, SerrateError, Trainer, models, optim
from serrate.metrics import Metrics
from serrate.testing import Workload, assert_same_weights
from serrate.training import Hook, hooks
from tests.gpu import card
from tests.kernels.cuda.test_through_modules import clicks

WORKLOAD = Workload(2, (5, 30), 8, 6, 2, poisson=True)
STEPS = 2
RANKERS = {
    "dlrm": lambda tables: models.DLRM(tables, 1, [8], [8, 1]),
    "dcnv2": lambda tables: models.DCNv2(tables, 1),
    "deepfm": lambda tables: models.DeepFM(tables, 1),
    "finalmlp": lambda tables: models.FinalMLP(tables, 1),
    "mmoe": lambda tables: models.MMoE(tables, 1, 1),
}
SMALL = {"blocks": 1, "max_length": 4, "dropout": 0.0}
RETRIEVERS = {
    "hstu": lambda tables: models.HSTU(tables, 1, **SMALL, unknown_time=0.0),
    "sasrec": lambda tables: models.SASRec(tables, 1, **SMALL),
    "two_tower": lambda tables: models.TwoTower(tables, 1),
}
OPTIMIZERS = [name for name in optim.__all__ if name[0].isupper()]
slow = partial(pytest.param, marks=pytest.mark.slow)
needs_a_card = pytest.mark.skipif(card.NAME == "cpu", reason="the CPU has one device and no waits")


class NoWaiting(Hook):
    """From the end of the first step, which sets things up, to the end of the last."""

    def __init__(self):
        self.block = ExitStack()

    def on_step(self, task):
        if task.training and task.step == 1:
            self.block.enter_context(card.waiting_is("error"))
        if task.step == STEPS:
            self.block.close()

    def on_error(self, task):
        self.block.close()


def ranker(name="dlrm"):
    torch.manual_seed(0)
    return models.WithLoss(RANKERS[name](EmbeddingBagCollection(WORKLOAD.configs())))


def retriever(name):
    torch.manual_seed(0)
    return models.WithSoftmaxLoss(RETRIEVERS[name](EmbeddingBagCollection(WORKLOAD.configs())))


def histories(last_target=5):
    events = JaggedTensor(torch.tensor([0, 3, 1, 2, 2]), lengths=torch.tensor([2, 0, 3]))
    targets, times = torch.tensor([3, 4, 2, 2, last_target]), torch.arange(5) * 3600
    rest = {"negatives": torch.tensor([1, 4, 0]), "times": times, "target_times": times + 60}
    return [
        models.Histories(items.dense_features, items.sparse_features, events, targets, **rest)
        for items in clicks(WORKLOAD, STEPS)
    ]


def fit(model, batches, device, optimizer="RowWiseAdagrad", more=None, **options):
    # A larger eps keeps a gradient that is zero but for rounding from becoming a whole step.
    rates = {"lr": 0.05} | ({} if "SGD" in optimizer else {"eps": 1e-3})
    parts = optim.split_parameters(model.to(device))
    optimizers = [getattr(optim, optimizer)(part, **rates) for part in parts]
    usual = [hooks.MovingAverage(0.9), hooks.Schedule("linear"), hooks.TimeLimit(1e6)]
    made = [*usual, hooks.Progress(0), *([NoWaiting()] if more is None else more)]
    return Trainer(model, optimizers, made, **options).fit(batches, batches[:1])


def assert_as_on_the_cpu(make, batches, device, **options):
    ours, theirs = (fit(make(), batches, each, **options) for each in (device, "cpu"))
    assert {weight.device for weight in ours.model.parameters()} == {device}
    assert ours.step == STEPS
    assert ours.metrics == pytest.approx(theirs.metrics, abs=1e-3, nan_ok=True)
    assert_same_weights(ours.model, theirs.model, atol=2e-4, rtol=1e-3)


def test_a_ranker_with_clipping_and_metrics(device):
    options = {"clip_norm": 0.5, "metrics": Metrics(["auc", "log_loss", "calibration"])}
    assert_as_on_the_cpu(ranker, clicks(WORKLOAD, STEPS), device, **options)


@pytest.mark.parametrize("name", ["hstu", slow("sasrec"), slow("two_tower")])
def test_a_recommender(device, name):
    assert_as_on_the_cpu(lambda: retriever(name), histories(), device, optimizer="Adam")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RANKERS][1:])
def test_every_other_ranker(device, name):
    assert_as_on_the_cpu(lambda: ranker(name), clicks(WORKLOAD, STEPS), device)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer(device, optimizer):
    assert_as_on_the_cpu(ranker, clicks(WORKLOAD, STEPS), device, optimizer=optimizer)


@pytest.mark.slow
def test_dropout_autocast_and_the_hooks_that_write_files(device, tmp_path):
    model = models.WithSoftmaxLoss(models.HSTU(EmbeddingBagCollection(WORKLOAD.configs()), 1))
    more = [hooks.JsonLog(tmp_path / "log"), hooks.Checkpoint(tmp_path / "saved"), NoWaiting()]
    task = fit(model, histories(), device, more=more, autocast=torch.bfloat16)
    assert 0 < task.metrics["loss"] < 100 and any((tmp_path / "saved").glob("*-step-2"))


def test_a_target_that_is_no_item_is_named(device):
    with pytest.raises(SerrateError, match=r"targets holds 6\. Give 0 to 5"):
        fit(retriever("two_tower"), histories(last_target=6)[:1], device, more=[])


def test_offsets_past_the_events_are_named(device):
    (batch, *_) = histories()
    batch.history = JaggedTensor(torch.arange(5), offsets=torch.tensor([0, 9, 2, 5]))
    with pytest.raises(SerrateError, match="offsets must start at 0"):
        fit(retriever("two_tower"), [batch], device, more=[])


@needs_a_card
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: logits + torch.zeros(logits.shape), "same device"),
        (lambda logits: logits * float(logits.detach().max()), "synchronizing"),
        (lambda logits: logits + logits[logits > 0].sum(), "synchronizing"),
        (lambda logits: logits + torch.tensor([1.0], device=logits.device), "synchronizing"),
    ],
    ids=["a tensor on the host", "a number read", "a size read", "a copy that blocks"],
)
def test_these_checks_fail_when_a_fault_is_planted(device, fault, message):
    model = ranker()
    model.model.register_forward_hook(lambda _, __, logits: fault(logits))
    with pytest.raises(RuntimeError, match=message) as raised:
        fit(model, clicks(WORKLOAD, STEPS), device)
    assert any(entry.frame.code.raw is fault.__code__ for entry in raised.traceback)
