import copy
from types import SimpleNamespace

import pytest
import torch

import serrate
from serrate import EmbeddingBagCollection, Trainer
from serrate.embedding import RowCache
from serrate.testing import Workload
from serrate.training.hooks import BestWeights, MovingAverage


class PlainAverage(serrate.Hook):
    """Every element, every step, in float64."""

    def __init__(self, decay):
        self.decay, self.averages = decay, None

    def on_start(self, task):
        self.averages = {key: w.detach().double() for key, w in task.model.named_parameters()}

    def on_step(self, task):
        if task.training:
            for key, weight in task.model.named_parameters():
                self.averages[key].lerp_(weight.detach().double(), 1 - self.decay(task.step))


def weights_of(model):
    return {key: weight.detach().double() for key, weight in model.named_parameters()}


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("evaluate_every", [None, 3])
@pytest.mark.parametrize(
    ("optimizer", "table"),
    [
        (serrate.optim.RowWiseAdagrad, {}),
        (serrate.optim.RowWiseAdagrad, {"cache": RowCache(12)}),
        (torch.optim.Adam, {}),
    ],
)
def test_the_lazy_average_equals_a_dense_one(
    clicks, click_batches, optimizer, table, evaluate_every, warmup
):
    model, valid = clicks(**table), evaluate_every and click_batches(1)
    plain = PlainAverage(lambda step: min(0.6, (1 + step) / (10 + step)) if warmup else 0.6)
    made = [MovingAverage(0.6, warmup), plain]
    trainer = Trainer(
        model, optimizer(model.parameters(), lr=0.1), made, evaluate_every=evaluate_every
    )
    trainer.fit(click_batches(8), valid, epochs=2)
    torch.testing.assert_close(weights_of(model), plain.averages, rtol=1e-5, atol=1e-6)
    assert not model.tables.embedding_bags["item"].listeners


def test_evaluating_the_average_leaves_training_unchanged(clicks, click_batches, hook):
    def last_trained(*made):
        model, seen = clicks(), []
        watch = hook(on_step=lambda task: task.training and seen.append(weights_of(task.model)))
        optimizer = serrate.optim.RowWiseAdagrad(model.parameters(), lr=0.1)
        Trainer(model, optimizer, [*made, watch]).fit(click_batches(3), click_batches(1), epochs=3)
        return seen[-1]

    torch.testing.assert_close(last_trained(MovingAverage(0.9)), last_trained(), rtol=0, atol=0)


def test_a_step_touches_only_its_own_rows_of_the_average(clicks, click_batches, hook):
    model, average, seen = clicks(), MovingAverage(), []
    weight = model.tables.embedding_bags["item"].weight
    watch = hook(on_step=lambda task: seen.append(copy.deepcopy(average.parameter_state()[weight])))
    batches = click_batches(4)
    Trainer(model, serrate.optim.RowWiseAdagrad(model.parameters()), [average, watch]).fit(batches)
    changed = (seen[3]["clock"] != seen[2]["clock"]) | (
        seen[3]["average"] != seen[2]["average"]
    ).any(1)
    assert set(changed.nonzero().flatten().tolist()) == set(batches[3][0].tolist())


def test_a_new_id_does_not_inherit_the_average_of_its_row(clicks, hook):
    model, average = clicks(dynamic=serrate.DynamicIds()), MovingAverage(0.999, warmup=False)
    table, last = model.tables.embedding_bags["item"], []
    batches = [(torch.arange(30) + first, torch.arange(30.0) % 2) for first in (0, 100)]
    watch = hook(on_step=lambda task: last.append(table.weight.detach().clone()))
    Trainer(model, serrate.optim.RowWiseAdagrad(model.parameters(), lr=0), [average, watch]).fit(
        batches
    )
    assert not torch.equal(last[0], last[1])
    torch.testing.assert_close(table.weight.detach(), last[1])


@pytest.mark.parametrize("order", [1, -1])
def test_the_best_weights_are_the_averaged_ones_in_either_order(line, scripted, order):
    made = [MovingAverage(0.5, warmup=False), BestWeights("auc")][::order]
    Trainer(*line, [scripted(0.5, 0.9, 0.1), *made]).fit([torch.ones(1)], [torch.ones(1)], epochs=3)
    assert line[0].w.item() == -1.25


def test_a_row_cache_changes_no_bit_of_the_average(tmp_path):
    load, weights = Workload(1, 100, 8, 4, 2), []
    for cache in (None, RowCache(16, tmp_path)):
        torch.manual_seed(0)
        tables, average = EmbeddingBagCollection(load.configs(cache=cache)), MovingAverage(0.9)
        optimizer = serrate.optim.Adam(tables.parameters(), lr=0.1)
        task = SimpleNamespace(model=tables, training=True, step=99)
        average.on_phase_start(task)
        for features in load.requests(40):
            optimizer.zero_grad()
            tables(features).values().sin().sum().backward()
            optimizer.step()
            average.on_step(task)
        average.on_end(task)
        weights.append(tables.tables()[0].weight)
    assert torch.equal(*weights)
