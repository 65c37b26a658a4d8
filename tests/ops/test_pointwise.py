import pytest
import torch
import torch.nn.functional as F

from serrate.ops.pointwise import drop, gated_norm_linear, norm_linear_silu, normalize

SHAPES = pytest.mark.parametrize("shape", [(5, 6), (600, 64), (900, 38)])


def make(*shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape) + 0.3).requires_grad_() for shape in shapes]


def assert_same(found, wanted, inputs):
    pull = torch.randn_like(wanted)
    found, wanted = ([y, *torch.autograd.grad(y, inputs, pull)] for y in (found, wanted))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)


@SHAPES
def test_normalize_is_torchs(shape):
    (x,) = make(shape)
    assert_same(normalize(x, 20), F.normalize(x) * 20, [x])


@SHAPES
def test_the_layer_with_a_silu_is_torchs_steps_in_turn(shape):
    x, weight = make(shape, (3 * 23, shape[1]))
    wanted = F.silu(F.linear(F.layer_norm(x, shape[1:]), weight))
    assert_same(torch.cat(norm_linear_silu(x, weight, 3), 1), wanted, [x, weight])


@SHAPES
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_the_gated_layer_is_torchs_steps_in_turn_under_one_mask(shape, dropout):
    inputs = x, gate, weight, bias, residual = make(shape, shape, (9, shape[1]), 9, (shape[0], 9))
    state, zeros = torch.get_rng_state(), torch.zeros(shape)
    kept = gated_norm_linear(x, gate, dropout, torch.eye(shape[1]), zeros[0], zeros) != 0
    torch.set_rng_state(state)
    found = gated_norm_linear(x, gate, dropout, weight, bias, residual)
    thinned = gate * F.layer_norm(x, shape[1:]) * kept / (1 - dropout)
    assert kept.all() == (not dropout)
    assert_same(found, residual + F.linear(thinned, weight, bias), inputs)


def test_dropout_keeps_its_share_everywhere_and_backward_finds_the_same_mask():
    (x,) = make((4000, 38))
    kept = ((out := drop(x, 0.2)) != 0).float()
    assert (kept.mean(0) - 0.8).abs().max() < 0.03
    assert abs((kept[1:] * kept[:-1]).mean() - 0.64) < 0.01
    assert_same(out, x * kept / 0.8, [x])
    assert not torch.equal(drop(x, 0.2), out)
