"""No tensor that public torch can make crashes a kernel: it gives torch's result, or an error."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import serrate
from serrate import EmbeddingBagCollection, SerrateError
from serrate.kernels.memory import FLOAT32, addresses
from serrate.models import MLP
from serrate.optim import SGD, Adagrad
from serrate.testing import PlainBags, Workload, assert_same_weights

LOAD = Workload(2, 50, 4, 8, 2, poisson=True)


def freed(tensor, size=0):
    tensor.untyped_storage().resize_(size)
    return tensor


def negative(tensor):
    """The same values, contiguous, in memory that holds their negatives."""
    stored = torch.cat([torch.zeros(1), -tensor.detach().flatten(), torch.zeros(1)])
    pairs = torch.view_as_complex(stored.view(-1, 2))
    return pairs.conj().imag.as_strided(tensor.shape, tensor.stride())


def zeros_without_memory(like):
    leaf = torch.ones_like(like, requires_grad=True)
    return torch.autograd.grad(leaf.sgn(), leaf, leaf)[0]


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError


@pytest.mark.parametrize(
    "spoil",
    [
        torch.Tensor.double, torch.Tensor.t, torch.Tensor.to_sparse, torch.Tensor.to_mkldnn, freed,
        negative, zeros_without_memory, lambda t: t.to("meta"), lambda t: freed(t[2:], 90),
        lambda t: t[0].expand(6, 4), lambda t: t.as_subclass(Hollow), lambda t: t.cfloat().conj(),
    ],
)  # fmt: skip
def test_the_gate_gives_no_address_but_that_of_plain_memory(spoil):
    tensor = torch.ones(6, 4)
    assert addresses(tensor[1:], None) == [tensor.data_ptr() + 16, 0]
    with pytest.raises(SerrateError):
        addresses(spoil(tensor), of=FLOAT32)


def test_a_strided_tensor_must_lie_within_its_storage():
    columns = torch.ones(6, 4)[:, :2]
    assert addresses(freed(columns, 88), strided=True) == [columns.data_ptr()]
    with pytest.raises(SerrateError, match="only 84 bytes"):
        addresses(freed(columns, 84), strided=True)


def test_addresses_are_taken_nowhere_else():
    compare_them = {"embedding/cache/tensor.py", "embedding/dynamic/id_map.py"}
    root = Path(serrate.__file__).parent
    takers = {
        file.relative_to(root).as_posix()
        for file in root.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr.endswith("data_ptr")
    }
    assert takers - compare_them == {"kernels/memory.py", "torch_private.py"}


SPOILERS = {
    "freed": freed,
    "shrunk": lambda t: freed(t, 64),
    "set to less": lambda t: setattr(t, "data", t.data[:3]),
    "set to wider": lambda t: setattr(t, "data", torch.zeros(50, 64)),
    "expanded": lambda t: setattr(t, "data", torch.zeros(1).expand(t.shape)),
    "overlapping": lambda t: setattr(t, "data", torch.zeros(60).as_strided(t.shape, (1, 1))),
    "widened": lambda t: setattr(t, "data", t.data.double()),
}


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("when", ["lookup", "backward", "step", "state"])
def test_a_spoilt_table_is_refused(spoil, when):
    tables = EmbeddingBagCollection(LOAD.configs(), is_weighted=True)
    (features,) = Workload(2, 50, 4, 8, 2, weighted=True).requests(1)
    features.weights().requires_grad_()
    optimizer, weight = Adagrad(tables.parameters()), next(tables.parameters())
    state = optimizer.state_of(weight)["sum"]

    def reach(moment):
        if moment == when:
            SPOILERS[spoil](state if when == "state" else weight)

    with pytest.raises((SerrateError, RuntimeError)):
        reach("lookup")
        loss = tables(features).values().sum()
        reach("backward")
        loss.backward()
        reach("step"), reach("state")
        optimizer.step()


@pytest.mark.parametrize("part", ["ids", "offsets", "gradient", "dense", "dense gradient"])
def test_other_freed_tensors_are_refused(part):
    tables, (features,) = EmbeddingBagCollection(LOAD.configs()), LOAD.requests(1)
    dense, gradient = nn.Parameter(torch.ones(9)), torch.ones(8, 8)
    optimizer, dense.grad = SGD([*tables.parameters(), dense]), torch.ones(9)
    early = {"ids": features.values().clone(), "offsets": features.offsets().clone()}
    features = serrate.KeyedJaggedTensor(features.keys(), early["ids"], offsets=early["offsets"])
    with pytest.raises(SerrateError, match="only 0 bytes"):
        if part in early:
            freed(early[part])
        tables(features).values().backward(gradient)
        freed({"gradient": gradient, "dense": dense, "dense gradient": dense.grad}[part])
        optimizer.step()


def test_a_swapped_or_set_weight_is_the_one_that_trains():
    tables, plain = EmbeddingBagCollection(LOAD.configs()), PlainBags(LOAD.configs(), sparse=False)
    values, (features,) = torch.randn(2, 50, 4), LOAD.requests(1)
    for model, kind in ((tables, SGD), (plain, torch.optim.SGD)):
        optimizer, (one, other) = kind(model.parameters(), lr=0.1), model.parameters()
        with torch.no_grad():
            model(features)
            torch.utils.swap_tensors(one, nn.Parameter(values[0].clone()))
            other.set_(values[1].clone())
        model(features).values().square().sum().backward()
        optimizer.step()
    assert_same_weights(tables, plain)


def test_negative_views_read_as_their_values():
    tables, (features,) = EmbeddingBagCollection(LOAD.configs()), LOAD.requests(1)
    expected, weight = tables(features).values(), next(tables.parameters())
    weight.data = negative(weight)
    torch.testing.assert_close(tables(features).values(), expected)
    layers, x = MLP(64, [64]), torch.randn(128, 64)
    torch.testing.assert_close(layers(negative(x)), layers(x))
    dense = nn.Parameter(negative(torch.ones(4)))
    dense.grad = negative(torch.ones(4))
    SGD([dense], lr=0.25).step()
    assert dense.tolist() == [0.75] * 4


@pytest.mark.parametrize("mode", ["real", "fake", "functional"])
def test_a_traced_lookup_is_no_constant(mode):
    tables, (features,) = EmbeddingBagCollection(LOAD.configs()), LOAD.requests(1)
    keys, parts = features.keys(), (features.values(), features.offsets())

    @torch.no_grad()
    def look_up(weights, ids, offsets):
        features = serrate.KeyedJaggedTensor(keys, ids, offsets=offsets, stride=8)
        return torch.func.functional_call(tables, weights, (features,)).values()

    weights = {name: weight.detach() for name, weight in tables.named_parameters()}
    if mode == "functional":
        traced = torch.func.functionalize(look_up)
    else:
        traced = make_fx(look_up, tracing_mode=mode)(weights, *parts)
    doubled = {name: weight * 2 for name, weight in weights.items()}
    torch.testing.assert_close(traced(doubled, *parts), tables(features).values() * 2)


def test_parameters_on_one_memory_each_take_their_step():
    memory = torch.zeros(3 << 16)
    one, other = nn.Parameter(memory[: 2 << 16]), nn.Parameter(memory[1 << 16 :])
    one.grad, other.grad = torch.ones_like(one), torch.ones_like(other)
    optimizer = SGD([one, other], lr=1)
    for _ in range(20):
        optimizer.step()
    assert torch.equal(memory, torch.tensor([-20.0, -40, -20]).repeat_interleave(1 << 16))
