import math

import pytest
import torch
import torch.nn.functional as F

from serrate import JaggedTensor, SerrateError, ops


def make(lengths, heads=2, width=8, value_width=8, positions=20, buckets=30):
    torch.manual_seed(len(lengths))
    count = sum(lengths)
    shapes = [(count, heads, size) for size in (width, width, value_width)]
    learnt = [torch.randn(shape) for shape in (*shapes, (positions,), (2, buckets))]
    steps = (torch.rand(count + 1).double() * 12 - 2).exp().floor()
    times = 1_700_000_000 + steps.cumsum(0)
    asked = times[1:].masked_fill(torch.rand(count) < 0.2, math.nan)
    times = times[:-1].masked_fill(torch.rand(count) < 0.1, math.nan)
    return [each.requires_grad_() for each in learnt], times, asked


def attend(pointwise, lengths, q, k, v, position_bias, time_bias, times, asked):
    rows = [JaggedTensor(each, lengths=torch.tensor(lengths).int()) for each in (q, k, v)]
    given = {"position_bias": position_bias, "time_bias": time_bias, "times": times}
    if pointwise:
        return ops.hstu_attention(*rows, 7, scale=0.5, **given, query_times=asked).values()
    return ops.softmax_attention(*rows, scale=0.5, **given, query_times=asked).values()


def by_the_book(pointwise, lengths, q, k, v, position_bias, time_bias, times, asked):
    """All events against all, in float64."""
    row, step = (
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        torch.arange(len(q)),
    )
    distance, last = step[:, None] - step, time_bias.shape[1] - 1
    gaps = (torch.where(asked.isnan(), times, asked)[:, None] - times).abs()
    buckets = (gaps.clamp(min=1).log() / 0.301).nan_to_num(last).clamp(max=last).long()
    scores = torch.einsum("ihd,jhd->hij", q.double(), k.double()) / 2
    scores = scores + position_bias.double()[distance.clamp(0, len(position_bias) - 1)]
    scores = scores + time_bias.double()[asked.isnan().long()[:, None], buckets]
    seen = (row[:, None] == row) & (distance >= 0)
    weights = F.silu(scores) * seen / 7 if pointwise else scores.where(seen, -math.inf).softmax(2)
    return torch.einsum("hij,jhd->ihd", weights, v.double()).float()


@pytest.mark.parametrize("pointwise", [False, True])
@pytest.mark.parametrize(
    ("lengths", "sizes"),
    [
        ([3, 0, 1, 17, 0, 64, 33], {}),
        ([150, 65], {"heads": 1, "width": 64, "value_width": 64, "positions": 200, "buckets": 129}),
        ([70, 5], {"heads": 3, "width": 5, "value_width": 83, "positions": 1, "buckets": 1}),
    ],
)
def test_results_and_gradients_follow_the_formula(backend, pointwise, lengths, sizes):
    learnt, *times = make(lengths, **sizes)
    results = [way(pointwise, lengths, *learnt, *times) for way in (attend, by_the_book)]
    pull = torch.randn_like(results[0])
    found, wanted = ([out, *torch.autograd.grad(out, learnt, pull)] for out in results)
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=2e-4)


def test_every_edge_of_a_time_bucket_falls_where_the_logarithm_puts_it(backend):
    edges = (torch.arange(1, 110).double() * 0.301).exp()
    gaps = torch.cat([edges.floor(), edges.ceil()])
    ones = JaggedTensor(torch.ones(len(gaps), 1), lengths=torch.ones(len(gaps)).long())
    times = {"times": torch.zeros(len(gaps)).long(), "query_times": gaps}
    out = ops.hstu_attention(
        ones, ones, ones, 1, scale=0, time_bias=torch.arange(129.0) + 30, **times
    )
    wanted = [int(math.log(gap) / 0.301) for gap in gaps[:90].tolist()]
    assert (out.values()[:90, 0] - 30).round().tolist() == wanted
    wanted = [int(math.log(gap) / 0.301) for gap in gaps[109:199].tolist()]
    assert (out.values()[109:199, 0] - 30).round().tolist() == wanted


def test_nested_tensors_with_no_bias_get_torchs_attention(backend):
    rows = [torch.randn(n, 2, 8) * 9 for n in (5, 1, 70)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged)
    out = ops.softmax_attention(nested, nested, nested) + nested  # They share their ragged size.
    for found, row in zip(out.unbind(), rows, strict=True):
        wanted = F.scaled_dot_product_attention(*[row.transpose(0, 1)] * 3, is_causal=True)
        torch.testing.assert_close(found, wanted.transpose(0, 1) + row, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("pointwise", [False, True])
def test_nothing_larger_than_the_inputs_is_kept_for_backward(pointwise):
    learnt, *times = make([200], heads=1)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        attend(pointwise, [200], *learnt, *times)
    assert max(sizes) == 200 * 8


@pytest.mark.parametrize("pointwise", [False, True])
def test_a_nan_reaches_its_own_row_alone(backend, pointwise):
    learnt, *times = make([4, 20, 3])
    learnt[1].data[10, 0, 0] = math.nan
    broken = attend(pointwise, [4, 20, 3], *learnt, *times).isnan().flatten(1).any(1)
    assert broken.nonzero().flatten().tolist() == list(range(10, 24))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_events_give_no_values_and_zero_gradients(backend, lengths):
    learnt, *times = make(lengths)
    out = attend(True, lengths, *learnt, *times)
    assert out.shape == (0, 2, 8) and not torch.autograd.grad(out.sum(), learnt)[3].any()


def rows(count, *offsets):
    return JaggedTensor(torch.ones(count, 4), offsets=torch.tensor(offsets))


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        (rows(3, 0, 2, 3), {}, "different offsets"),
        (rows(4, 0, 1, 3), {}, "must end at the number of values"),
        (torch.ones(3, 4), {}, "expected a JaggedTensor"),
        (None, {"time_bias": torch.ones(5)}, "needs times"),
        (None, {"time_bias": torch.ones(5), "times": torch.ones(3)}, "rounds a date"),
        (None, {"time_bias": torch.ones(3, 5)}, r"\[2, buckets\]"),
        (None, {"position_bias": torch.ones(0)}, "one a distance"),
    ],
)
def test_mistakes_are_refused(key, options, message):
    good = rows(3, 0, 1, 3)
    with pytest.raises(SerrateError, match=message):
        ops.softmax_attention(good, good if key is None else key, good, **options)


def test_compiled_code_checks_offsets_too():
    run = torch.compile(lambda x: ops.hstu_attention(x, x, x, 4).values(), backend="aot_eager")
    with pytest.raises(SerrateError, match="never decrease"):
        run(rows(3, 0, 9, 3))
