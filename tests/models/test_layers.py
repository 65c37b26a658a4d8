"""The shared layers give the same on the kernels as one operation at a time."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from serrate.kernels.dispatch import processor_features
from serrate.models import MLP
from serrate.models.ranking.adapted import CURVES, Curves

HAS_KERNELS = {"avx2", "fma"} <= processor_features()


def plain(mlp, x):
    for layer in mlp._mlp:
        x = (x @ layer._linear.weight.T + layer._linear.bias).relu()
    return x


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
@pytest.mark.parametrize("name", ["_mlp", "_mlp.1", "_mlp.1._linear"])
def test_a_hook_on_any_layer_is_called(name, kind):
    mlp, x, calls = MLP(40, [60, 50, 8]), torch.randn(200, 40, requires_grad=True), []
    getattr(mlp.get_submodule(name), f"register_{kind}_hook")(lambda *_: calls.append(1))
    out = mlp(x)
    out.sum().backward()
    assert calls == [1]
    torch.testing.assert_close(out, plain(mlp, x))


def test_a_hook_on_all_modules_sees_every_layer():
    mlp, seen = MLP(40, [60, 50]), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        mlp(torch.randn(200, 40))
    assert seen == set(mlp.modules())


def test_a_changed_layer_is_called_as_it_is():
    mlp, x = MLP(40, [60, 50]), torch.randn(200, 40)
    parametrize.register_parametrization(mlp._mlp[0]._linear, "weight", nn.Tanh())
    torch.testing.assert_close(mlp(x), plain(mlp, x))
    mlp = MLP(40, [60, 50])
    mlp._mlp[1].forward = lambda x: x[:, :3]
    assert mlp(x).shape == (200, 3)


def test_any_module_can_stand_for_a_linear_layer_and_a_hook_sees_it_before_relu():
    mlp, x, seen = MLP(40, [60, 50]), torch.randn(200, 40), []
    first = mlp._mlp[0]._linear
    first.register_forward_hook(lambda _, __, out: seen.append(out))
    mlp._mlp[1]._linear = nn.Linear(60, 50)
    torch.testing.assert_close(mlp(x), plain(mlp, x))
    torch.testing.assert_close(seen, [x @ first.weight.T + first.bias])


def test_dropout_is_the_same_with_and_without_a_hook():
    mlp, x, outs = MLP(64, [64, 64], dropout=0.3), torch.randn(200, 64), []
    for _ in range(2):
        torch.manual_seed(0)
        outs.append(mlp(x))
        mlp._mlp[0].register_forward_hook(lambda *_: None)
    assert torch.equal(*outs)
    torch.testing.assert_close(mlp.eval()(x), plain(mlp, x))


@pytest.mark.parametrize(("numbers", "bins"), [(13, 48), (101, 1), (1, 120)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_curves_by_pieces_equal_the_sums_of_ramps(numbers, bins, create_graph):
    torch.manual_seed(0)
    curves, x = Curves(numbers, bins), 2 * torch.randn(400, numbers)
    nn.init.normal_(curves.rises, std=0.1)
    x[:bins, 0], x[-1] = curves.low, 30
    exact, upstream = copy.deepcopy(curves).double(), torch.randn(400, numbers * CURVES)
    with torch.autocast("cpu", torch.bfloat16, enabled=HAS_KERNELS):
        out = curves(x)
    expected = exact(x.double())
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=1e-5)
    found = torch.autograd.grad(out, [*curves.parameters()], upstream, create_graph=create_graph)
    wanted = torch.autograd.grad(expected, [*exact.parameters()], upstream.double())
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3, check_dtype=False)
