"""The dense kernels against torch's own operations in float64."""

import copy
import os
import subprocess
import sys
from itertools import pairwise as pairwise_of
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from serrate.kernels import dispatch
from serrate.kernels.cpu.dense import gemm, mlp
from serrate.kernels.cpu.dense.gemm import SCRATCH, gemm_job
from serrate.kernels.cpu.launcher import run
from serrate.kernels.dispatch import processor_features
from serrate.kernels.memory import new_floats
from serrate.kernels.request import Layer
from serrate.ops.interaction import dot_interaction, factorization
from serrate.ops.linear import linear, relu_dropout, run_layers
from serrate.ops.piecewise import piecewise

on_kernels = pytest.mark.skipif(
    not {"avx2", "fma"} <= processor_features(), reason="the kernels need AVX2"
)


@pytest.fixture(autouse=True)
def seeded_and_on_kernels_at_any_size(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dispatch, "_LEAST_LAYERS", 0)


def assert_same_with_gradients(function, oracle, *inputs):
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    out, expected = function(*ours), oracle(*exact)
    upstream = torch.randn(out.shape)
    found = out, *torch.autograd.grad(out, ours, upstream)
    wanted = expected, *torch.autograd.grad(expected, exact, upstream.double())
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-4, check_dtype=False)


def pairwise(dense, fields):
    vectors = torch.cat([dense[:, None], fields], 1)
    first, second = torch.triu_indices(vectors.shape[1], vectors.shape[1], 1)
    return torch.cat([dense, (vectors[:, first] * vectors[:, second]).sum(2)], 1)


def product(*operands):
    job, out = gemm_job(*operands)
    run([job], SCRATCH)
    return out


def in_layers(relus, dropout=0.0):
    """A function of the input and of each layer's weight and bias: ours, and plain torch's."""

    def layers(parameters):
        return [Layer(*parameters[2 * i : 2 * i + 2], on, dropout) for i, on in enumerate(relus)]

    def plain(x, *parameters):
        for weight, bias, relu, _ in layers(parameters):
            x = F.linear(x, weight, bias).relu() if relu else F.linear(x, weight, bias)
        return x

    return lambda x, *parameters: run_layers(x, layers(parameters)), plain


def input_and_layers(rows, *widths):
    pairs = [(torch.randn(b, a) / a**0.5, torch.randn(b)) for a, b in pairwise_of(widths)]
    return [torch.randn(rows, widths[0]), *(tensor for pair in pairs for tensor in pair)]


sizes = st.sampled_from([1, 2, 5, 6, 7, 15, 16, 17, 33, 97, 256, 257, 530])


@given(sizes, sizes, sizes, st.sampled_from([0, 0.5, 0.97]), *[st.booleans()] * 5)
def test_a_product_of_any_shape_and_layout_is_right(
    rows, depth, columns, zeros, turn_a, turn_b, relu, bf16, sparse
):
    left = torch.randn(depth, rows + 3).T[3:] if turn_a else torch.randn(rows, depth + 1)[:, 1:]
    right = torch.randn(columns, depth).T if turn_b else torch.randn(depth, columns)
    left[torch.rand(rows, depth) < zeros] = 0
    bias = torch.randn(columns)
    precision = torch.bfloat16 if bf16 and "avx512bf16" in processor_features() else torch.float32
    expected = left.to(precision).double() @ right.to(precision).double() + bias
    with mock.patch.object(gemm, "_LEAST_SPARSE", (0, 0, 0)):
        found = product(left, right, bias, relu, bf16, 0, sparse).double()
    torch.testing.assert_close(found, expected.relu() if relu else expected, rtol=1e-4, atol=1e-4)


def test_a_layer_takes_expanded_and_strided_tensors():
    weight, bias = torch.randn(90, 40), torch.randn(90)
    for case in (
        (torch.ones(()).expand(200, 40), weight, bias),
        (torch.randn(40, 400)[:, ::2].T, weight, bias),
        (torch.randn(200, 40), torch.randn(180, 120)[::2, ::3], bias),
        (torch.randn(200, 40), weight, torch.randn(()).expand(90)),
    ):
        torch.testing.assert_close(linear(*case), F.linear(*case), rtol=1e-4, atol=1e-4)


@on_kernels
@pytest.mark.parametrize(
    ("rows", "widths", "relus"),
    [
        (700, (13, 600, 33, 1), (True, True, False)),
        (65, (70, 64, 9, 130), (False, True, True)),
        (257, (40, 40, 40, 40), (True, False, False)),
        (200, (200, 210, 200, 9), (True, True, False)),
    ],
)
@pytest.mark.parametrize("intel", [False, True])
def test_layers_in_a_row_and_their_gradients_equal_torchs(monkeypatch, intel, rows, widths, relus):
    monkeypatch.setattr(mlp, "torch_multiplies_as_fast", lambda: intel)
    monkeypatch.setattr(mlp, "_WIDE", 4000)
    assert_same_with_gradients(*in_layers(relus), *input_and_layers(rows, *widths))


@on_kernels
@given(st.lists(st.booleans(), min_size=7, max_size=7).filter(any))
def test_any_choice_of_frozen_tensors_leaves_the_other_gradients_right(learns):
    torch.manual_seed(0)
    tensors = input_and_layers(150, 30, 50, 20, 10)
    leaves = [tensor.requires_grad_() for tensor, on in zip(tensors, learns, strict=True) if on]
    upstream = torch.randn(150, 10)
    kept = upstream.clone()
    found, expected = (
        torch.autograd.grad(function(*tensors), leaves, upstream)
        for function in in_layers([True] * 3)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(upstream, kept)


@on_kernels
def test_layers_under_autocast_are_as_near_as_bf16_allows():
    tensors = [tensor.requires_grad_() for tensor in input_and_layers(300, 51, 70, 33)]
    ours, plain = in_layers([False, False])
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(*tensors)
    expected, upstream = plain(*tensors), torch.randn(300, 33)
    found = out, *torch.autograd.grad(out, tensors, upstream)
    wanted = expected, *torch.autograd.grad(expected, tensors, upstream)
    for a, b in zip(found, wanted, strict=True):
        assert (a - b).norm() < 0.01 * b.norm()


@on_kernels
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(200, 13, 130), (1100, 300, 1)])
def test_a_layer_and_its_gradients_equal_torchs(rows, inputs, outputs, relu):
    tensors = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    assert "_Layers" in linear(tensors[0].requires_grad_(), *tensors[1:]).grad_fn.name()
    assert_same_with_gradients(
        lambda *given: linear(*given, relu),
        lambda *given: F.linear(*given).relu() if relu else F.linear(*given),
        *(tensor.detach() for tensor in tensors),
    )


@pytest.mark.parametrize(
    ("rows", "count", "width"), [(70, 26, 16), (65, 40, 3), (300, 5, 70), (2100, 1, 130), (3, 4, 8)]
)
def test_the_interaction_and_its_gradients_equal_the_pairwise_products(rows, count, width):
    inputs = torch.randn(rows, width), torch.randn(rows, count, width)
    assert_same_with_gradients(dot_interaction, pairwise, *inputs)


@pytest.mark.parametrize(("rows", "count", "width"), [(300, 7, 32), (129, 40, 13), (5, 3, 4)])
@pytest.mark.parametrize("twice", [False, True])
def test_a_factorization_and_its_gradients_equal_the_sums_over_pairs(rows, count, width, twice):
    gains, (first, second) = torch.rand(count, width), torch.triu_indices(count, count, 1)

    def plain(fields, gains):
        pairs = (fields[:, first] * fields[:, second]).sum(1)
        return fields * gains, torch.cat([fields.sum(1), pairs], 1)

    def joined(function):
        def run(fields):
            scaled, terms = function(fields, gains)
            out = torch.cat([scaled.flatten(1), terms], 1)
            return torch.autograd.grad(out, fields, out / 8, create_graph=True)[0] if twice else out

        return run

    fields = torch.randn(rows, count, width) / 4
    assert_same_with_gradients(joined(factorization), joined(plain), fields)


def test_second_derivatives_and_torch_func_work():
    inputs = torch.randn(80, 16) / 4, torch.randn(80, 20, 16) / 4, torch.randn(40, 226) / 8

    def penalty(layer, interact):
        def run(dense, fields, weight):
            total = layer(interact(dense, fields), weight).square().sum()
            return torch.autograd.grad(total, fields, create_graph=True)[0]

        return run

    assert_same_with_gradients(
        penalty(lambda x, w: linear(x, w, None, relu=True), dot_interaction),
        penalty(lambda x, w: F.linear(x, w).relu(), pairwise),
        *inputs,
    )

    def slopes(function):
        def run(*tensors):
            found = torch.autograd.grad(
                function(*tensors).square().mean(), tensors, create_graph=True
            )
            return torch.cat([part.flatten() for part in found])

        return run

    layers = in_layers([True, False, True])
    assert_same_with_gradients(*map(slopes, layers), *input_and_layers(150, 30, 50, 20, 10))
    x, weight = torch.randn(100, 226), inputs[2]
    found = torch.func.grad(lambda w: linear(x, w, None).sum())(weight)
    torch.testing.assert_close(found, x.sum(0).expand(40, 226), rtol=1e-4, atol=1e-4)


def curve_of(lines):
    x, edges = torch.linspace(-2, 2, 210).view(70, 3), torch.tensor([-1.0, 0.5])
    if lines.dtype == torch.float32:
        return piecewise(x, edges, lines)
    intercept, slope = lines[torch.arange(3), (x >= -1).long() + (x >= 0.5)].unbind(2)
    return intercept + slope * x.unsqueeze(2)


GAINS = torch.linspace(0, 1, 320).view(20, 16)
# In float64 each of these runs on torch's operations.
OPERATIONS = {
    "layers": (in_layers([True, False])[0], (99, 64), (50, 64), (50,), (9, 50), (9,)),
    "relu": (lambda x: relu_dropout(x, 1e-12), (600, 64)),
    "interaction": (dot_interaction, (70, 16), (70, 20, 16)),
    "factorization": (lambda fields: factorization(fields, GAINS)[1], (300, 20, 16)),
    "piecewise": (curve_of, (3, 3, 2, 8)),
}


def operation(name):
    function, *shapes = OPERATIONS[name]
    return function, [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]


@on_kernels
@pytest.mark.parametrize("name", OPERATIONS)
def test_saved_tensors_may_come_back_in_another_layout(name):
    function, inputs = operation(name)

    def turned(tensor):
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor

    def hooked(*given):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, turned):
            return function(*given)

    assert_same_with_gradients(hooked, function, *inputs)


@on_kernels
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_gradient_may_be_batched_or_zeros_with_no_memory(name):
    function, inputs = operation(name)
    out = function(*inputs)
    upstream = torch.randn(2, *out.shape)
    batched = torch.autograd.grad(out, inputs, upstream, retain_graph=True, is_grads_batched=True)
    alone = torch.autograd.grad(out, inputs, upstream[1], retain_graph=True)
    torch.testing.assert_close([part[1] for part in batched], alone, rtol=1e-4, atol=1e-4)
    assert not any(part.any() for part in torch.autograd.grad(out.sgn().sum(), inputs))


@pytest.mark.parametrize("name", ["layers", "relu", "interaction", "factorization"])
@pytest.mark.parametrize("recording", [False, True])
def test_forward_mode_carries_its_tangent(name, recording):
    function, inputs = operation(name)
    tangents = [torch.randn_like(tensor) for tensor in inputs]
    with forward_ad.dual_level(), torch.set_grad_enabled(recording):
        found = forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents)))
    exact = (tuple(tensor.double() for tensor in given) for given in (inputs, tangents))
    expected = torch.autograd.functional.jvp(function, *exact)
    torch.testing.assert_close(tuple(found), expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_are_finite_exactly_where_torchs_are(create_graph):
    tensors = [tensor.requires_grad_() for tensor in input_and_layers(150, 30, 70)]
    tensors[0].data[3, 5], upstream = torch.nan, torch.randn(150, 70)
    upstream[3, 7] = upstream[9] = torch.inf
    found, expected = (
        torch.autograd.grad(function(*tensors), tensors[2], upstream, create_graph=create_graph)
        for function in in_layers([True])
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_mismatched_shapes_raise_before_any_kernel_runs():
    with pytest.raises(RuntimeError):
        linear(torch.randn(200, 64), torch.randn(64, 63), None)
    with pytest.raises(RuntimeError):
        linear(torch.randn(200, 64), torch.randn(64, 64), torch.randn(3))
    with pytest.raises(RuntimeError):
        dot_interaction(torch.randn(199, 16), torch.randn(200, 20, 16))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("place", [(0, 0), (49, 63), (100, 64), (100, 132)])
def test_a_weight_that_is_not_finite_shows_though_its_input_is_zero(value, bf16, place):
    x, weight = torch.randn(131, 133), torch.randn(101, 133)
    x[1:, place[1]], weight[place] = 0, value
    with torch.autocast("cpu", enabled=bf16):
        found = linear(x, weight, None, relu=True)
    expected = F.linear(x, weight).relu()
    assert expected[1:, place[0]].isnan().all()
    assert torch.equal(found.isnan(), expected.isnan())


def test_relu_keeps_a_nan():
    x = torch.randn(100, 64)
    x[3, 5] = torch.nan
    broken = linear(x, torch.randn(64, 64), None, relu=True).isnan()
    assert broken[3].all() and broken.sum() == 64


def test_dropout_drops_its_share_independently_and_repeats_under_a_seed():
    ones = torch.ones(1024, 256)
    first, second = relu_dropout(ones, 0.25), relu_dropout(ones, 0.25)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    dropped = (first == 0).float()
    assert dropped.mean() == pytest.approx(0.25, abs=0.004)
    for other in (second == 0, dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(64, 0)):
        assert (dropped * other).mean() == pytest.approx(1 / 16, abs=0.003)
    torch.manual_seed(0)
    assert torch.equal(relu_dropout(ones, 0.25), first)


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_of_dropout_follows_its_mask(fused):
    inputs = torch.randn(300, 40), torch.randn(120, 40), torch.randn(120)

    def layer(*given):
        torch.manual_seed(1)
        return linear(*given, True, 0.5) if fused else relu_dropout(F.linear(*given), 0.5)

    kept = layer(*inputs) > 0
    assert kept.float().mean() == pytest.approx(0.25, abs=0.02)
    assert_same_with_gradients(layer, lambda *given: F.linear(*given) * kept * 2, *inputs)


@on_kernels
def test_results_do_not_depend_on_the_thread_count():
    inputs = torch.randn(700, 8), torch.randn(700, 9, 8), torch.randn(50, 53), torch.randn(50)
    inputs += torch.randn(530, 50), torch.randn(530)
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 2, 5, 40:
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            dense, fields, *layer = leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            out = in_layers([True, True], 0.1)[0](dot_interaction(dense, fields), *layer)
            results.append([out, *torch.autograd.grad(out, leaves, out.detach())])
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], [results[0]] * 3, rtol=0, atol=0)


def test_memory_is_reused_only_after_its_last_view_is_gone():
    first = new_floats(300, 300).fill_(1)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = new_floats(300, 300).fill_(2)
    assert second.data_ptr() != address and view.eq(1).all()
    assert torch.equal(copy.deepcopy(view), view)
    del view
    assert new_floats(290, 300).data_ptr() == address


def test_the_other_vector_width_is_right_too(tmp_path):
    """LLVM splits vectors that are too wide for this processor, so either layout can be tested."""
    script = """
import torch
torch.manual_seed(0)
from serrate.kernels import dispatch
wide = "avx512f" not in dispatch.processor_features()
dispatch.processor_features = lambda: frozenset(["avx2", "fma"] + ["avx512f"] * wide)
from serrate.kernels.cpu import simd
from serrate.kernels.cpu.dense import dot_interaction as pairs
from serrate.ops import linear
assert simd.VLEN == (16 if wide else 8)
x, w, b = given = [torch.randn(s, requires_grad=True) for s in ((301, 270), (41, 270), (41,))]
outs, g = (linear.linear(x, w, b, True), (x @ w.T + b).relu()), torch.randn(301, 41)
found, expected = ((out, *torch.autograd.grad(out, given, g)) for out in outs)
torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
v = torch.randn(9, 36, 20, requires_grad=True)
split = v[:, 0].contiguous(), v[:, 1:].contiguous()
expected = torch.cat([v[:, 0], (v @ v.mT)[:, *torch.triu_indices(36, 36, 1)]], 1)
torch.testing.assert_close(pairs.dot_pairs(*split), expected, rtol=1e-4, atol=1e-3)
expected.sum().backward()
found = pairs.dot_pairs_gradient(torch.ones_like(expected), *split)
torch.testing.assert_close(found, (v.grad[:, 0], v.grad[:, 1:]), rtol=1e-4, atol=1e-3)
"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
