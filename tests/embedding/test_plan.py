"""What is kept from step to step notices every change: the result stays that of torch's tables."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils import parametrize, prune

from serrate import EmbeddingBagCollection, SerrateError
from serrate.embedding.gradient import RowGradient
from serrate.optim import Adagrad, Adam, row_optimizer
from serrate.testing import PlainBags, Workload, assert_same_weights

LOAD = Workload(3, 50, 4, 8, 2, poisson=True)
REQUESTS = LOAD.requests(3)


class Loop:
    def __init__(self, ours):
        configs = LOAD.configs(init_fn=lambda w: w.copy_(torch.arange(200.0).sin().view(50, 4)))
        self.model = EmbeddingBagCollection(configs)
        if not ours:
            start, self.model = self.model.state_dict(), PlainBags(configs, sparse=False)
            self.model.load_state_dict(start)
        kind = Adagrad if ours else torch.optim.Adagrad
        self.optimizer, self.seen = kind(self.model.parameters(), lr=0.1, eps=0.1), []

    @property
    def weight(self):
        return self.table.weight

    @property
    def table(self):
        return self.model.embedding_bags["t1"]

    def loss(self, request=0):
        return (self.model(REQUESTS[request]).values() - 1).square().sum()

    def step(self, request, change=lambda moment: None):
        change("forward")
        loss = self.loss(request)
        change("backward")
        loss.backward()
        change("step")
        self.optimizer.step()
        self.optimizer.zero_grad()


def there_and_back(loop):
    """This gives the weight a new node in the graph, and leaves all else as it was."""
    data = loop.weight.data
    loop.weight.data = data.double()
    loop.weight.data = data
    loop.seen += torch.autograd.grad(loop.loss(), loop.weight)


def hook_the_node(loop):
    loop.node = get_gradient_edge(loop.weight).node
    loop.node.register_prehook(lambda found: tuple(g if g is None else g * 2 for g in found))


def watch_the_node(loop):
    loop.node = get_gradient_edge(loop.weight).node
    loop.node.register_hook(lambda _, found: loop.seen.append(found[0].to_dense().clone()))


def load_optimizer(loop):
    state = copy.deepcopy(loop.optimizer.state_dict())
    state["state"][1]["sum"] += 1
    loop.optimizer.load_state_dict(state)


def replace_state(loop):
    state = loop.optimizer.state[loop.weight]
    state["sum"] = state["sum"] + 1


def keep_the_gradient(loop):
    loop.loss(2).backward()
    loop.seen += loop.weight.grad, next(loop.model.parameters()).grad.detach()
    loop.optimizer.zero_grad()


def keep_the_gradient_unread(loop):
    loop.loss(2).backward()
    loop.seen.append(loop.weight.grad)
    loop.optimizer.zero_grad()


def lend_the_gradient(loop):
    loop.loss(2).backward()
    other = nn.Parameter(torch.zeros(50, 4))
    other.grad = loop.weight.grad
    loop.optimizer.zero_grad()
    loop.loss(1).backward()
    loop.seen.append(other.grad)


def swap_gradients(loop):
    loop.loss(2).backward()
    one, other, _ = loop.model.parameters()
    one.grad, other.grad = other.grad, one.grad


def swap_in_place(loop):
    torch.utils.swap_tensors(loop.weight, nn.Parameter(loop.weight.detach()))
    loop.loss(2).backward(inputs=[loop.weight])


def assign_state(loop):
    state = {key: -value for key, value in loop.model.state_dict().items()}
    loop.model.load_state_dict(state, assign=True)
    loop.optimizer = type(loop.optimizer)(loop.model.parameters(), lr=0.1, eps=0.1)


def copy_both(loop):
    loop.optimizer, loop.model = copy.deepcopy((loop.optimizer, loop.model))


def regroup(loop):
    weight = loop.optimizer.param_groups[0]["params"].pop(1)
    loop.optimizer.add_param_group({"params": [weight], "lr": 0.5})
    loop.optimizer.param_groups.reverse()


def swap_data(loop):
    one, other, _ = loop.model.parameters()
    one.data, other.data = other.data, one.data


def prune_and_load(loop):
    prune.l1_unstructured(loop.table, "weight", 0.3)
    loop.model.load_state_dict({key: 2 * value for key, value in loop.model.state_dict().items()})
    loop.seen.append(loop.loss().detach())


CHANGES = {
    "data": lambda s: setattr(s.weight, "data", s.weight.data * 2),
    "set_": lambda s: s.weight.detach().set_(torch.ones(50, 4)),
    "storage": lambda s: s.weight.untyped_storage().resize_(4000),
    "share": lambda s: s.weight.share_memory_(),
    "load": lambda s: s.model.load_state_dict({k: -v for k, v in s.model.state_dict().items()}),
    "hook": lambda s: s.weight.register_hook(lambda gradient: gradient * 2),
    "late hook": lambda s: s.weight.register_post_accumulate_grad_hook(
        lambda weight: weight.grad.mul_(2).is_cpu and None
    ),
    "rate": lambda s: s.optimizer.param_groups[0].update(lr=0.3, eps=0.2),
    "dropped": lambda s: s.optimizer.param_groups[0]["params"].pop(1),
    "state data": lambda s: setattr(s.optimizer.state[s.weight]["sum"], "data", torch.ones(50, 4)),
    "no gradient": lambda s: setattr(s.weight, "grad", None),
    "accumulated": lambda s: s.loss(2).backward(),
    "penalty": lambda s: s.weight.square().sum().backward(),
    "state": replace_state, "optimizer": load_optimizer, "node": hook_the_node,
    "watched": watch_the_node, "kept": keep_the_gradient, "unread": keep_the_gradient_unread,
    "lent": lend_the_gradient, "swapped": swap_gradients, "assign": assign_state,
    "copied": copy_both, "regrouped": regroup, "swapped data": swap_data, "pruned": prune_and_load,
}  # fmt: skip
EARLY = {
    "frozen": lambda s: s.weight.requires_grad_(False),
    "to": lambda s: s.model.double().float(),
    "assigned": lambda s: setattr(s.table, "weight", nn.Parameter(torch.ones(50, 4))),
    "derived": lambda s: parametrize.register_parametrization(s.table, "weight", nn.Tanh()),
    "new node": there_and_back, "swap_tensors": swap_in_place,
}  # fmt: skip
CASES = [(name, when) for name in CHANGES for when in ("forward", "backward", "step")]


@pytest.mark.parametrize(
    ("name", "when"), [*CASES, *[(name, "forward") for name in EARLY], ("frozen", "backward")]
)
def test_a_change_after_some_steps_is_noticed(name, when):
    loops = Loop(True), Loop(False)
    for loop in loops:
        loop.step(0), loop.step(1)
        loop.step(2, lambda now, loop=loop: now == when and (CHANGES | EARLY)[name](loop))
        loop.step(0), loop.step(1)
    assert_same_weights(*(loop.model for loop in loops))
    torch.testing.assert_close(*([found.to_dense() for found in loop.seen] for loop in loops))


def test_a_plain_step_neither_plans_a_table_nor_hands_the_engine_its_gradient(monkeypatch):
    loop = Loop(True)
    loop.step(0)
    for owner, name in (row_optimizer.RowOptimizer, "_plan"), (RowGradient, "around"):
        monkeypatch.delattr(owner, name)
    monkeypatch.delattr(RowGradient, "sharing")
    before = loop.weight.detach().clone()
    loop.step(1)
    assert not torch.equal(loop.weight, before) and loop.optimizer.state[loop.weight]["step"] == 2


def test_a_hook_on_the_lookups_node_is_handed_the_gradients():
    loop = Loop(True)
    loop.step(0)
    output = loop.model(REQUESTS[0]).values()
    output.grad_fn.register_hook(lambda found, _: tuple(g if g is None else g * 0 for g in found))
    output.sum().backward()
    assert not loop.weight.grad.any()


def test_a_pruned_table_is_derived_anew_in_a_compiled_graph_too():
    loops = Loop(True), Loop(False)
    loops[0].model.compile(backend="aot_eager", fullgraph=True)
    for loop in loops:
        prune.l1_unstructured(loop.table, "weight", 0.3)
        loop.step(0), loop.step(0)
    assert_same_weights(*(loop.model for loop in loops))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_on_a_table_warns_that_it_sees_no_lookup(register):
    with pytest.warns(UserWarning, match="table 't1' .* Hook the collection"):
        getattr(Loop(True).table, register)(print)


def test_a_table_that_grows_trains_under_a_new_optimizer_and_refuses_the_old():
    loop = Loop(True)
    loop.step(0)
    loop.weight.data = torch.zeros(80, 4)
    with pytest.raises(SerrateError, match="make a new optimizer"):
        loop.step(1)
    loop.model.zero_grad()
    loop.optimizer = Adagrad(loop.model.parameters())
    loop.step(1)
    assert loop.weight.any()


@pytest.mark.parametrize("when", ["forward", "step"])
@pytest.mark.parametrize("state", [False, True])
def test_storage_that_is_freed_after_some_steps_is_refused(when, state):
    loop = Loop(True)
    loop.step(0), loop.step(1)
    storage = (loop.optimizer.state[loop.weight]["sum"] if state else loop.weight).untyped_storage()
    with pytest.raises(SerrateError, match="only 64 bytes"):
        loop.step(2, lambda now: now == when and storage.resize_(0).resize_(64))


def test_tables_that_have_taken_different_numbers_of_steps_keep_their_own():
    results = []
    for kept in (True, False):
        loop = Loop(True)
        loop.optimizer = Adam(loop.model.parameters(), lr=0.1)
        for number in range(4):
            loop.step(number % 3)
            loop.optimizer.state[loop.weight]["step"] += number == 1
            if not kept:
                loop.optimizer.load_state_dict(loop.optimizer.state_dict())
                loop.optimizer._kept.clear()
        results.append(loop.model)
    assert_same_weights(*results, rtol=0, atol=0)


def test_backward_passes_on_several_threads_add_up():
    loops = Loop(True), Loop(False)
    for loop in loops:
        loop.step(0)
        threads = [threading.Thread(target=loop.loss(n % 3).backward) for n in range(6)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    torch.testing.assert_close(*(loop.weight.grad.to_dense() for loop in loops))


def test_nothing_that_is_kept_holds_memory_past_its_use():
    loop = Loop(True)
    loop.step(0)
    gradient = torch.ones(8, 12)
    loop.model(REQUESTS[0]).values().backward(gradient)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (gradient, loop.weight)]
    loop.optimizer.step()
    loop.optimizer.zero_grad()
    loop.weight.data = torch.zeros(50, 4)
    del gradient
    loop.loss()
    assert [storage() for storage in storages] == [None, None]
    weight = weakref.ref(loop.weight.untyped_storage())
    loop.weight.register_hook(lambda _, model=loop.model: None)
    del loop
    gc.collect()
    assert weight() is None
