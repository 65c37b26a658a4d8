import copy
import sys

import pytest
import torch
from torch import nn, tensor

import serrate.optim
from serrate import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, SerrateError
from serrate.optim import SGD, Adagrad, Adam, RowWiseAdagrad, split_parameters
from serrate.testing import PlainBags, PlainOptimizer, Workload, assert_same_weights

NAMES = [name for name in serrate.optim.__all__ if name != "split_parameters"]
LOAD = Workload(2, 40, 4, 12, 2, alpha=1.2, poisson=True)
ONE_ID = KeyedJaggedTensor(["a"], tensor([1]), lengths=tensor([1]))


def train(model, optimizer, seeds, before_step=lambda features: None):
    for seed in seeds:
        (features,) = LOAD.requests(1, seed=seed)
        (model(features).values() - 1).square().sum().backward()
        before_step(features)
        optimizer.step()
        optimizer.zero_grad()


def zero_table():
    return EmbeddingBagCollection([EmbeddingBagConfig(3, 4, "a", init_fn=nn.init.zeros_)])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "extra",
    [
        {"weight_decay": 0.0},
        {"weight_decay": 0.1},
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        {"weight_decay": 0.0, "max_norm": 0.3},
    ],
)
def test_tables_follow_the_rule_on_paper(name, extra):
    options = {"lr": 0.05, **extra} | ({} if "SGD" in name else {"eps": 1e-3})
    options |= {"eta": 0.5, "momentum": 0.7} if name == "LarsSGD" else {}
    if name == "AdamW":
        options.pop("decoupled_weight_decay", None)
    configs = [EmbeddingBagConfig(40, 4, "both", feature_names=["f0", "f1"])]
    tables, plain = EmbeddingBagCollection(configs), PlainBags(configs)
    tables.embedding_bags["both"].weight.data[::3] = 0  # rows whose norm needs the guard
    plain.load_state_dict(tables.state_dict())
    train(tables, getattr(serrate.optim, name)(tables.parameters(), **options), range(4))
    train(plain, PlainOptimizer(plain.parameters(), name, **options), range(4))
    assert_same_weights(tables, plain, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "usual"),
    [
        ("SGD", "SGD"),
        ("Adagrad", "Adagrad"),
        ("RowWiseAdagrad", "Adagrad"),
        ("Adam", "Adam"),
        ("AdamW", "AdamW"),
        ("PartialRowWiseAdam", "Adam"),
    ],
)
def test_other_parameters_follow_torchs_optimizer(name, usual):
    torch.manual_seed(0)
    values = [
        torch.randn(301, 131),
        torch.randn(()),
        torch.randn(5, 3).t(),
        torch.randn(7).double(),
    ]
    results = []
    for kind in (getattr(serrate.optim, name), getattr(torch.optim, usual)):
        parameters = [nn.Parameter(value.clone()) for value in values]
        optimizer = kind(parameters, lr=0.01, weight_decay=0.1)
        for _ in range(3):
            sum((parameter + 9).square().sum() for parameter in parameters).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        results.append(parameters)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["LAMB", "PartialRowWiseLAMB", "LarsSGD"])
def test_other_parameters_take_norms_of_the_whole_tensor(name):
    start = torch.randn(3, 5)
    ours, as_one_row = nn.Parameter(start.clone()), nn.Parameter(start.reshape(1, -1))
    optimizers = [
        getattr(serrate.optim, name)([ours], lr=0.1, weight_decay=0.1),
        PlainOptimizer([as_one_row], name.removeprefix("PartialRowWise"), lr=0.1, weight_decay=0.1),
    ]
    for parameter, optimizer in zip((ours, as_one_row), optimizers, strict=True):
        for _ in range(3):
            parameter.sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.flatten(), as_one_row.flatten())


def test_two_backwards_make_one_update():
    tables = zero_table()
    optimizer = Adagrad(tables.parameters(), lr=1)
    for _ in range(2):
        tables(ONE_ID).values().sum().backward()
    optimizer.step()
    assert tables.embedding_bags["a"].weight[:, 0].tolist() == [0, -1, 0]


def test_a_schedule_reaches_tables_across_a_restart():
    saved = None
    for steps in (2, 1):
        model = nn.ModuleList([zero_table(), nn.ParameterList([torch.zeros(())])])
        optimizer = SGD(model.parameters(), lr=1)
        parts = model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        for _ in range(steps):
            optimizer.zero_grad()
            (model[0](ONE_ID).values().sum() + model[1][0]).backward()
            optimizer.step()
            parts[2].step()
        saved = [part.state_dict() for part in parts]
    moved = model[0].embedding_bags["a"].weight[1, 0].item(), model[1][0].item()
    assert moved == pytest.approx((-1.11, -1.11))


@pytest.mark.parametrize(
    "change", ["deepcopy", "to", "load", "assign", "overwrite", "copy both", "copy optimizer first"]
)
def test_training_survives(change):
    plain = EmbeddingBagCollection(LOAD.configs())
    model = copy.deepcopy(plain)
    if change == "to":
        model = model.double().to("cpu", torch.float32)
    elif change in ("load", "assign"):
        model = EmbeddingBagCollection(LOAD.configs())
        model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=change == "assign")
    optimizer = RowWiseAdagrad(model.parameters(), lr=0.1)
    if change == "copy both":
        model, optimizer = copy.deepcopy((model, optimizer))
    elif change == "copy optimizer first":
        optimizer, model = copy.deepcopy((optimizer, model))

    def overwrite(features):
        if change == "overwrite":
            features.values().numpy().fill(0)
            features.offsets().numpy().fill(10**9)

    train(model, optimizer, range(3), overwrite)
    train(plain, RowWiseAdagrad(plain.parameters(), lr=0.1), range(3))
    assert_same_weights(model, plain, rtol=0, atol=0)


@pytest.mark.parametrize("data_type", ["FP32", "FP16", "BF16"])
def test_saved_state_resumes_exactly_under_another_seed(data_type):
    torch.manual_seed(0)
    straight = EmbeddingBagCollection(LOAD.configs(data_type=data_type))
    optimizer = Adam(straight.parameters(), lr=0.01)
    train(straight, optimizer, range(2))
    torch.manual_seed(1)
    resumed = EmbeddingBagCollection(LOAD.configs(data_type=data_type))
    again = Adam(resumed.parameters())
    resumed.load_state_dict(straight.state_dict())
    again.load_state_dict(optimizer.state_dict())
    train(straight, optimizer, range(2, 4))
    train(resumed, again, range(2, 4))
    assert_same_weights(resumed, straight, rtol=0, atol=0)


def test_a_16_bit_table_keeps_steps_too_small_for_it():
    tables = EmbeddingBagCollection(
        [EmbeddingBagConfig(500, 4, "a", "BF16", init_fn=nn.init.ones_)]
    )
    optimizer = SGD(tables.parameters(), lr=1e-4)
    features = KeyedJaggedTensor(["a"], torch.arange(500), lengths=tensor([500]))
    for _ in range(100):
        optimizer.zero_grad()
        tables(features).values().sum().backward()
        optimizer.step()
    assert tables.embedding_bags["a"].weight.float().mean().item() == pytest.approx(0.99, abs=5e-4)


def test_a_frozen_table_is_unchanged_and_has_no_state():
    tables = EmbeddingBagCollection(LOAD.configs())
    frozen, trained = tables.parameters()
    before, optimizer = frozen.detach().clone(), Adam(tables.parameters(), weight_decay=0.1)
    frozen.requires_grad_(False)
    train(tables, optimizer, range(2))
    assert torch.equal(frozen, before)
    assert [parameter is trained for parameter in optimizer.state] == [True]


def test_a_gradient_that_is_set_by_hand_is_stepped_as_by_torch():
    masters = torch.ones(3), torch.ones(3)  # as mixed precision keeps, with no requires_grad
    for master, kind in zip(masters, (Adam, torch.optim.Adam), strict=True):
        master.grad = torch.arange(3.0)
        kind([master], lr=0.1).step()
    torch.testing.assert_close(*masters)


def test_a_step_between_forward_and_backward_is_noticed_by_autograd():
    tables = zero_table()
    optimizer, penalty = SGD(tables.parameters()), next(tables.parameters()).square().sum()
    tables(ONE_ID).values().sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_parameters_split_into_tables_and_the_rest():
    model = nn.ModuleList([nn.Embedding(3, 4), zero_table()])
    assert split_parameters(model) == ([model[1].embedding_bags["a"].weight], [model[0].weight])


def test_bad_settings_and_foreign_state_are_refused():
    tables = EmbeddingBagCollection(LOAD.configs())
    with pytest.raises(SerrateError, match="lr is -1"):
        SGD(tables.parameters(), lr=-1)
    with pytest.raises(SerrateError, match="betas"):
        Adam(tables.parameters(), betas=(0.9, 1))
    row_wise = RowWiseAdagrad(tables.parameters())
    train(tables, row_wise, [0])
    with pytest.raises(SerrateError, match="same kind of optimizer"):
        Adagrad(tables.parameters()).load_state_dict(row_wise.state_dict())


def test_a_dead_dense_weight_decays_to_zero_and_not_to_a_subnormal_number():
    weight = nn.Parameter(torch.full((19,), 1e-20))
    optimizer = SGD([weight], lr=1, weight_decay=0.5)
    for _ in range(70):
        weight.grad = torch.zeros(19)
        optimizer.step()
    assert not weight.any()


def test_a_table_that_outgrew_its_state_is_refused():
    tables = EmbeddingBagCollection(LOAD.configs())
    optimizer = RowWiseAdagrad(tables.parameters())
    train(tables, optimizer, [0])
    next(tables.parameters()).data = torch.zeros(80, 4)
    with pytest.raises(SerrateError, match=r"state of shape \(40,\).*make a new optimizer"):
        train(tables, optimizer, [1])


@pytest.mark.parametrize(
    "alter", [torch.Tensor.half, lambda s: s.T.contiguous().T, lambda s: s[:, 0].clone()]
)
def test_state_that_a_kernel_would_misread_is_refused(alter):
    tables = EmbeddingBagCollection(LOAD.configs())
    optimizer = Adagrad(tables.parameters())
    train(tables, optimizer, [0])
    state = optimizer.state[next(tables.parameters())]
    state["sum"] = alter(state["sum"])
    with pytest.raises(SerrateError, match="has optimizer state"):
        train(tables, optimizer, [1])


def test_a_step_refused_in_its_last_group_changes_nothing():
    weights = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer = Adam([{"params": [weight]} for weight in weights])
    sum(weights).sum().backward()
    weights[1].data = torch.zeros(900)
    with pytest.raises(SerrateError, match=r"has a gradient of shape \(2,\)"):
        optimizer.step()
    assert not weights[0].any() and optimizer.state[weights[0]]["step"] == 0


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_table_that_is_listed_twice_takes_two_steps_in_turn_as_in_torch():
    tables, plain = zero_table(), nn.Parameter(torch.zeros(3, 4))
    (weight,) = tables.parameters()
    optimizers = Adam([weight, weight]), torch.optim.Adam([plain, plain])
    (tables(ONE_ID).values().sum() + plain[1].sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(weight, plain)


class Subclass(SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", ["pre", "post"])
@pytest.mark.parametrize(("make", "for_all"), [(SGD, False), (SGD, True), (Subclass, False)])
def test_hooks_and_the_profiler_see_each_step_once(kind, make, for_all):
    weight, seen = torch.nn.Parameter(torch.zeros(())), []
    optimizer, weight.grad = make([weight], lr=1), -torch.ones(())
    register = getattr(optimizer, f"register_step_{kind}_hook")
    if for_all:
        register = getattr(
            sys.modules["torch.optim.optimizer"], f"register_optimizer_step_{kind}_hook"
        )
    with register(lambda *_: seen.append(weight.item())):
        optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert optimizer.step(closure=lambda: 7) == 7
    assert seen == [kind == "post"] and weight.item() == 3
    names = [event.name for event in profile.events()]
    assert names.count(f"Optimizer.step#{make.__name__}.step") == 1
