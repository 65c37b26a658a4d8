import pytest
import torch
import torch.nn.functional as F

from serrate.ops.pointwise import drop, layer_norm, normalize, silu_chunks

CASES = [
    (lambda x, y: layer_norm(x), lambda x, y: F.layer_norm(x, x.shape[1:])),
    (layer_norm, lambda x, y: y * F.layer_norm(x, x.shape[1:])),
    (lambda x, y: normalize(x, 20), lambda x, y: F.normalize(x) * 20),
    (
        lambda x, y: torch.mul(*silu_chunks(x * 30, 2)),
        lambda x, y: torch.mul(*F.silu(x * 30).chunk(2, 1)),
    ),
]


def make(rows, width):
    """The gate's rows lie apart."""
    torch.manual_seed(0)
    return (torch.randn(rows, width) + 1).requires_grad_(), torch.randn(rows, 99)[
        :, :width
    ].requires_grad_()


def assert_same(found, wanted, inputs):
    pull = torch.randn_like(wanted)
    found, wanted = (
        [y, *torch.autograd.grad(y, inputs, pull, materialize_grads=True)] for y in (found, wanted)
    )
    torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(("ours", "torchs"), CASES)
@pytest.mark.parametrize("shape", [(5, 6), (600, 64), (900, 38)])
def test_results_and_gradients_are_torchs(ours, torchs, shape):
    inputs = make(*shape)
    assert_same(ours(*inputs), torchs(*inputs), inputs)


def test_dropout_keeps_its_share_everywhere_and_backward_finds_the_same_mask():
    x, gate = inputs = make(4000, 38)
    for out, whole in [(drop(x, 0.2), x), (layer_norm(x, gate, 0.2), gate * F.layer_norm(x, [38]))]:
        kept = (out != 0).float()
        assert (kept.mean(0) - 0.8).abs().max() < 0.03
        assert abs((kept[1:] * kept[:-1]).mean() - 0.64) < 0.01
        assert_same(out, whole * kept / 0.8, inputs)
    state, first = torch.get_rng_state(), drop(x, 0.2)
    assert not torch.equal(drop(x, 0.2), first)
    torch.set_rng_state(state)
    assert torch.equal(drop(x, 0.2), first)
