"""The kernels for sequences, through the public operators, beside the reference in float64."""

from importlib import import_module

import pytest
import torch

from serrate import JaggedTensor, SerrateError, ops
from serrate.ops import calling
from tests.ops import test_attention, test_jagged, test_search, test_softmax


def run_on(package, function, inputs, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calling, "_package", lambda *_: package)
        return with_gradients(function, [each.to(device) for each in inputs])


def with_gradients(function, inputs):
    out, learnt = function(*inputs), [each for each in inputs if getattr(each, "requires_grad", 0)]
    if not learnt:
        return out
    pull = torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(out.dtype)
    return [out, *torch.autograd.grad(out, learnt, pull, materialize_grads=True)]


def assert_as_reference(function, inputs, device):
    exact = [x.double() if x.is_floating_point() else x for x in inputs]
    wanted = run_on("reference", function, exact, "cpu")
    loose = {"check_dtype": False, "check_device": False, "atol": 2e-4, "rtol": 2e-4}
    torch.testing.assert_close(run_on("cuda.jagged", function, inputs, device), wanted, **loose)


def attention_case(pointwise):
    learnt, *times = test_attention.make([3, 0, 40], width=5, value_width=20)

    def attend(offsets, q, k, v, positions, gaps, times, asked):
        rows = [JaggedTensor(each, offsets=offsets) for each in (q, k, v)]
        if not pointwise:
            return ops.softmax_attention(*rows, position_bias=positions).values()
        given = {"position_bias": positions, "time_bias": gaps, "times": times}
        return ops.hstu_attention(*rows, 7, **given, query_times=asked).values()

    return attend, [torch.tensor([0, 3, 3, 43]), *learnt, *times]


def loss_case():
    def totals(queries, items, skip, log_q):
        return ops.log_sum_exp(queries, items, skip=skip, log_q=log_q)

    return totals, [*test_softmax.make(35, 70, 20), torch.rand(70).log()]


@pytest.mark.parametrize("pointwise", [False, True])
def test_attention_and_its_gradients(device, pointwise):
    assert_as_reference(*attention_case(pointwise), device)


def test_log_sum_exp(device):
    assert_as_reference(*loss_case(), device)


@pytest.mark.parametrize("name", ["to_padded", "add", "mul", "select", "softmax", "dense_bmm"])
def test_jagged_operators(device, name):
    def operator(values, offsets, dense):
        with torch.device(values.device):
            x = JaggedTensor(values, offsets=offsets)
            return test_jagged.flat(test_jagged.CASES[name][0](x, dense))

    assert_as_reference(operator, test_jagged.make([0, 35, 0, 2], 34), device)


@pytest.mark.parametrize("k", [3, 50])
def test_top_k_and_its_ties(device, k, monkeypatch):
    monkeypatch.setattr(import_module("serrate.kernels.cuda.jagged.top_k"), "LEAST_SHARE", 40)

    def search(queries, items, seen, allowed):
        return ops.top_k(queries, items, k, exclude=seen, allowed=allowed)

    case = test_search.make(4, 70 if k == 3 else 9, 3)
    assert test_search.pairs(run_on("cuda.jagged", search, case, device)) == test_search.by_sorting(
        *case, k
    )
    case[1][:, 0] = torch.nan
    with pytest.raises(SerrateError, match="NaN"):
        run_on("cuda.jagged", search, case, device)
