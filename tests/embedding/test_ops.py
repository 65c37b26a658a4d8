import copy
from functools import partial

import pytest
import torch
from torch import nn

from serrate import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    KeyedJaggedTensor,
    SerrateError,
    quantize,
)
from serrate.optim import SGD, RowWiseAdagrad
from serrate.testing import Workload, assert_same_weights


class Model(nn.Module):
    def __init__(self, load):
        super().__init__()
        self.bags = EmbeddingBagCollection(load.configs(), is_weighted=True)
        self.sequences = EmbeddingCollection(load.sequence_configs())
        self.top = nn.Linear(8, 1)

    def forward(self, features):
        pooled = self.top(self.bags(features).values())
        return pooled.square().sum() + self.sequences(features)["f1"].values().sin().sum()


def load_of(batch):
    return Workload(2, 50, 4, batch, 3, poisson=True, weighted=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "backend"), [(RowWiseAdagrad, "inductor"), (torch.optim.SGD, "aot_eager")]
)
def test_compiled_steps_equal_eager_ones(kind, backend):
    eager = Model(load_of(8))
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
    start, gradients = copy.deepcopy(model.state_dict()), []
    for forward in (eager, compiled):
        optimizer = kind(forward.parameters(), lr=0.1)
        for seed, batch in enumerate((8, 8, 5)):
            (features,) = load_of(batch).requests(1, seed=seed)
            features.weights().requires_grad_()
            forward(features).backward()
            features.values().zero_()
            optimizer.step()
            optimizer.zero_grad()
        gradients.append(features.weights().grad)
    assert_same_weights(model, eager)
    torch.testing.assert_close(*gradients)
    assert not torch.equal(
        *(state["bags.embedding_bags.t0.weight"] for state in (start, model.state_dict()))
    )


def test_a_compiled_gradient_goes_through_autograd():
    """Each use is made of the same graph. Table t1 is looked up twice, and t2 has a penalty too."""
    load = Workload(3, 50, 4, 8, 2, poisson=True)
    (one,) = load.requests(1)
    alone = KeyedJaggedTensor(["f1"], torch.tensor([4, 2]), lengths=torch.tensor([2]))

    def loss_of(tables, second, gain):
        pooled = tables(one).values().sin().sum() + second(alone).values().cos().sum()
        return pooled * gain + tables.embedding_bags["t2"].weight.square().sum()

    def uses(run, kind):
        torch.manual_seed(0)
        tables, second = (EmbeddingBagCollection(c) for c in (load.configs(), load.configs()[1:2]))
        second.embedding_bags["t1"].weight = tables.embedding_bags["t1"].weight
        weights, gain = list(tables.parameters()), torch.ones((), requires_grad=True)
        optimizer, seen = kind(weights, lr=0.1), []
        loss = partial(run, tables, second, gain)
        loss().backward(inputs=[gain])
        seen += torch.autograd.grad(loss(), weights)
        assert [weight.grad for weight in weights] == [None] * 3
        with torch.autograd.graph.save_on_cpu():
            loss().backward()
        if kind is SGD:
            assert [weight.grad.contents.dense for weight in weights[:2]] == [None, None]
        with weights[0].register_hook(lambda gradient: gradient * 3):
            loss().backward()
        optimizer.step()
        last = loss()
        del optimizer
        last.backward()
        return [tensor.to_dense() for tensor in (*seen, *weights, *(w.grad for w in weights))]

    compiled = torch.compile(loss_of, fullgraph=True)
    torch.testing.assert_close(uses(compiled, SGD), uses(loss_of, torch.optim.SGD))


def test_compiled_quantized_lookups_check_their_ids():
    tables = quantize(EmbeddingBagCollection(load_of(8).configs()))
    compiled = torch.compile(tables, fullgraph=True, backend="aot_eager")
    (features,) = load_of(8).requests(1)
    assert torch.equal(compiled(features).values(), tables(features).values())
    features.values()[0] = 50
    with pytest.raises(SerrateError, match="'f0' holds id 50"):
        compiled(features)


def test_tables_stay_in_full_precision_under_autocast():
    model, (features,) = Model(load_of(8)), load_of(8).requests(1)
    exact = copy.deepcopy(model)
    optimizer = RowWiseAdagrad(model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model.bags(features).values(), exact.bags(features).values())
        loss = model(features)
    loss.backward()
    exact(features).backward()
    for ours, theirs in zip(model.bags.parameters(), exact.bags.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, rtol=0.05, atol=0.02)
    optimizer.step()


def test_a_step_that_clips_can_be_compiled_whole():
    def step(model, optimizer, features):
        optimizer.zero_grad()
        model(features).values().sin().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    eager = EmbeddingBagCollection(load_of(8).configs())
    model = copy.deepcopy(eager)
    for tables, run in ((eager, step), (model, torch.compile(step, backend="eager"))):
        optimizer = RowWiseAdagrad(tables.parameters(), lr=0.1)
        for features in load_of(8).requests(2):
            run(tables, optimizer, features)
    assert_same_weights(model, eager)
