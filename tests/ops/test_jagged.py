"""Each operator beside the same work done on a list of rows, and beside FBGEMM's."""

import pytest
import torch
import torch.nn.functional as F

from serrate import JaggedTensor, SerrateError, ops

L = 6  # Some rows are longer.


def padded(row, length=L, value=0):
    return F.pad(row[:length], (0, 0, 0, max(length - len(row), 0)), value=value)


def cuts(dense):
    return torch.arange(dense.shape[0]) % 4


def picks(dense):
    return torch.arange(dense.shape[0] * 2).flip(0) // 3


# From jagged x and dense y [B, L, D]: the operator, and what it gives for row x, its y and its cut.
CASES = {
    "to_padded": (
        lambda x, y: ops.jagged_to_padded_dense(x, L, -1.5),
        lambda x, y, n: padded(x, value=-1.5),
    ),
    "from_dense": (lambda x, y: ops.dense_to_jagged(y, x), lambda x, y, n: padded(y, len(x))),
    "add": (ops.jagged_dense_elementwise_add, lambda x, y, n: padded(x) + y),
    "add_jagged": (
        ops.jagged_dense_elementwise_add_jagged_output,
        lambda x, y, n: x + padded(y, len(x)),
    ),
    "mul": (ops.jagged_dense_elementwise_mul, lambda x, y, n: x * padded(y, len(x))),
    "slice": (lambda x, y: ops.jagged_slice(x, cuts(y), 3), lambda x, y, n: x[n : n + 3]),
    "last": (lambda x, y: ops.jagged_last(x, 4), lambda x, y, n: x[-4:]),
    "split_and_concat": (
        lambda x, y: ops.jagged_concat([*ops.jagged_split(x, cuts(y))[::-1], x]),
        lambda x, y, n: torch.cat([x[n:], x[:n], x]),
    ),
    "select": (lambda x, y: ops.jagged_index_select(x, picks(y)), lambda x, y, n: x),
    "softmax": (lambda x, y: ops.jagged_softmax(x), lambda x, y, n: x.softmax(0)),
    "dense_bmm": (lambda x, y: ops.jagged_dense_bmm(x, y.mT), lambda x, y, n: x @ y.T),
    "jagged_bmm": (
        lambda x, y: ops.jagged_jagged_bmm(x, ops.dense_to_jagged(y[..., 1:], x)),
        lambda x, y, n: x.T @ padded(y[:, 1:], len(x)),
    ),
    "vec_mul": (
        lambda x, y: ops.batched_dense_vec_jagged_2d_mul(y[..., :2].mT.flatten(0, 1), x),
        lambda x, y, n: torch.einsum("lh,lhd->hd", y[:, :2], padded(x).unflatten(1, (2, -1))),
    ),
}


def make(lengths, width, dtype=torch.float32):
    torch.manual_seed(0)
    values = torch.randn(sum(lengths), width, dtype=dtype, requires_grad=True)
    dense = torch.randn(len(lengths), L, width, dtype=dtype, requires_grad=True)
    return values, torch.tensor([0, *lengths]).cumsum(0), dense


def flat(result):
    jagged = isinstance(result, JaggedTensor) or result.is_nested
    return (result.values() if jagged else result).flatten()


def assert_same(found, wanted, inputs):
    pull = torch.randn_like(wanted)
    found, wanted = (
        [out, *torch.autograd.grad(out, inputs, pull, materialize_grads=True)]
        for out in (found, wanted)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("lengths", "width", "nested"),
    [([0, 3, 9, 0, 0, 1, 6, 0], 2, True), ([500, 0, 4, 70] * 3, 70, False), ([0, 0], 4, False)],
)
def test_results_and_gradients_are_those_of_each_row_alone(backend, name, lengths, width, nested):
    (operator, alone), (values, offsets, dense) = CASES[name], make(lengths, width)
    x = JaggedTensor(values, offsets=offsets.int())
    result = operator(
        torch.nested.nested_tensor_from_jagged(values, offsets) if nested else x, dense
    )
    rows = [alone(*each) for each in zip(values.split(lengths), dense, cuts(dense), strict=True)]
    rows = [rows[row] for row in picks(dense)] if name == "select" else rows
    assert_same(flat(result), torch.cat(rows).flatten(), [values, dense])
    if name not in ("to_padded", "add", "jagged_bmm", "vec_mul"):
        assert result.is_nested if nested else isinstance(result, JaggedTensor)
        assert result.offsets().diff().tolist() == list(map(len, rows))


@pytest.mark.parametrize("name", CASES)
def test_an_empty_batch_gives_nothing(backend, name):
    values, offsets, dense = make([], 4)
    out = flat(CASES[name][0](JaggedTensor(values, offsets=offsets), dense))
    out.sum().backward()
    assert out.shape == (0,)


@pytest.mark.parametrize(
    "dtype", [torch.int64, torch.int32, torch.float64, torch.bfloat16, torch.bool]
)
def test_values_of_any_type_move_exactly_with_their_weights(backend, dtype):
    values, times = torch.tensor([2**31 - 1, 0, -7, 2**30 + 1]).to(dtype), 2**53 + torch.arange(4)
    last = ops.jagged_last(JaggedTensor(values, times, torch.tensor([3, 0, 1])), 2)
    assert torch.equal(last.values(), values[1:]) and torch.equal(last.weights(), times[1:])
    wanted = [values[1:3].tolist(), [1, 1], [values[3].item(), 1]]
    assert ops.jagged_to_padded_dense(last, padding_value=1).tolist() == wanted


def test_a_nested_tensor_with_gaps_is_read_without_them():
    dense = torch.arange(12.0).view(2, 6, 1)
    gaps = torch.nested.narrow(dense, 1, torch.tensor([1, 2]), torch.tensor([2, 3]), torch.jagged)
    assert ops.jagged_to_padded_dense(gaps)[..., 0].tolist() == [[1, 2, 0], [8, 9, 10]]


class Everything(torch.nn.Module):
    def forward(self, values, offsets, dense):
        x = JaggedTensor(values, offsets=offsets)
        return torch.cat([flat(operator(x, dense)) for operator, _ in CASES.values()])


@pytest.mark.slow
def test_all_of_them_compile_whole_and_export():
    first, second = make([0, 3, 9, 1], 4), make([5, 5, 0, 3], 4)
    compiled = torch.compile(Everything(), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*first), Everything()(*first), first[::2])
    exported = torch.export.export(Everything(), first).module()
    torch.testing.assert_close(exported(*second), Everything()(*second))


def test_autocast_changes_nothing(backend):
    values, offsets, dense = make([0, 3, 9, 1], 4)
    with torch.autocast("cpu"):
        found = Everything()(values, offsets, dense)
    assert_same(found, Everything()(values, offsets, dense), [values, dense])


def test_fbgemm_agrees():
    pytest.importorskip("fbgemm_gpu")
    from serrate.bench.ops.jagged import OPERATORS, Inputs
    from serrate.bench.peers.fbgemm import JAGGED

    inputs = Inputs.draw(torch.tensor([0, 3, 9, 0, 1, 6]), 8)
    for name, ours in OPERATORS.items():
        found, wanted = (flat(operator(inputs)) for operator in (ours, JAGGED[name]))
        assert_same(found, wanted, inputs.learnt)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: ops.jagged_index_select(x, torch.tensor([2])), "Give 0 to 1"),
        (lambda x, y: ops.jagged_slice(x, torch.tensor([0, -1]), 1), "start holds -1"),
        (lambda x, y: ops.jagged_last(x, -1), "cannot keep -1"),
        (lambda x, y: ops.dense_to_jagged(y[:1], x), "beside 2 jagged rows"),
        (lambda x, y: ops.jagged_dense_elementwise_mul(x, y[..., :1]), "Expand the dense"),
        (lambda x, y: ops.jagged_dense_bmm(x, y), r"\[T, D\] and \[B, D, N\]"),
        (lambda x, y: ops.jagged_jagged_bmm(x, x.select_rows([1, 0])), "different offsets"),
        (lambda x, y: ops.jagged_concat([x, x.select_rows([0])]), "as many rows"),
    ],
)
def test_mistakes_are_refused(call, message):
    values, offsets, dense = make([1, 2], 4)
    with pytest.raises(SerrateError, match=message):
        call(JaggedTensor(values, offsets=offsets), dense)
