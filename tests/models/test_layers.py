"""An MLP's layers run as one only where nothing could tell."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from serrate.models import MLP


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


def test_dropout_is_the_same_with_and_without_a_hook():
    mlp, x, outs = MLP(64, [64, 64], dropout=0.3), torch.randn(200, 64), []
    for _ in range(2):
        torch.manual_seed(0)
        outs.append(mlp(x))
        mlp._mlp[0].register_forward_hook(lambda *_: None)
    assert torch.equal(*outs)
    torch.testing.assert_close(mlp.eval()(x), plain(mlp, x))
