"""Causal attention within jagged rows. Nothing is padded, and backward scores anew."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.errors import SerrateError
from serrate.kernels.reference.attention import Attention, scores, weights
from serrate.ops.calling import kernels, opaque, size_from, widened
from serrate.ops.layout import Jagged, pack, place_in_row, unpack
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import row_of_each


def softmax_attention(
    query: Jagged,
    key: Jagged,
    value: Jagged,
    *,
    scale: float | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    times: Tensor | None = None,
    query_times: Tensor | None = None,
) -> Jagged:
    """Each event reads those of its row up to itself. Values are `[T, heads, D]` or `[T, D]`.

    Event i scores event j as `scale * query[i] . key[j] + position_bias[i - j] + time_bias[b]`,
    where `b = floor(ln(max(1, |query_times[i] - times[j]|)) / 0.301)`. Past a bias's end its last
    entry serves. `scale` is `1 / sqrt(D)` by default, and `query_times` are `times`.

    Times are `[T]`, int64 or float64, and NaN if unknown. An unknown query time is replaced by the
    event's own, and reads the second row of a `time_bias` that is `[2, K]`. A gap that is still
    unknown reads the last bucket.
    """
    biases = position_bias, time_bias, times, query_times
    return _attend(query, key, value, *biases, scale, 0.0)


def hstu_attention(
    query: Jagged,
    key: Jagged,
    value: Jagged,
    max_length: int,
    *,
    scale: float = 1.0,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    times: Tensor | None = None,
    query_times: Tensor | None = None,
) -> Jagged:
    """As `softmax_attention`, but the weights are `silu(score) / max_length`.

    `max_length` is only that constant: longer rows are read whole.
    """
    if max_length < 1:
        raise SerrateError(f"max_length is {max_length}. Give the model's window, of 1 or more.")
    biases = position_bias, time_bias, times, query_times
    return _attend(query, key, value, *biases, scale, float(max_length))


def _attend(
    query: JaggedTensor | Tensor,
    key: JaggedTensor | Tensor,
    value: Jagged,
    position_bias: Tensor | None,
    time_bias: Tensor | None,
    times: Tensor | None,
    query_times: Tensor | None,
    scale: float | None,
    divisor: float,
) -> Jagged:
    vectors, offsets = unpack(query, key, value)
    q, k, v = vectors
    same = q.shape[1:] == k.shape[1:] and q.shape[1:-1] == v.shape[1:-1] and q.dim() == v.dim()
    if not same or q.dim() not in (2, 3) or 0 in q.shape[1:] + v.shape[-1:]:
        raise SerrateError(
            "query and key must be [T, heads, D] and value [T, heads, E], or all without heads, but"
            f" they are {[tuple(each.shape) for each in vectors]}."
        )
    position_bias = q.new_zeros(1) if position_bias is None else position_bias
    if position_bias.dim() != 1 or not position_bias.shape[0]:
        raise SerrateError(f"position_bias is {tuple(position_bias.shape)}. Give one a distance.")
    time_bias, *clocks = _clock(q, time_bias, times, times if query_times is None else query_times)
    heads: list[Tensor] = [each if each.dim() == 3 else each.unsqueeze(1) for each in vectors]
    learnt: list[Tensor] = [widened(each, q) for each in (*heads, position_bias, time_bias)]
    if any(each.device != q.device for each in (*learnt, offsets, *clocks)):
        raise SerrateError(f"the queries are on {q.device}. Move all other inputs there.")
    call: Any = *learnt, offsets, *clocks, q.shape[-1] ** -0.5 if scale is None else scale, divisor
    out = _padded(Attention(*call)) if torch.compiler.is_exporting() else _Attention.apply(*call)
    return pack(value, out.reshape(v.shape).to(v.dtype))


def _clock(q: Tensor, bias: Tensor | None, *clocks: Tensor | None) -> list[Tensor]:
    """The time bias as `[2, K]`, and both times as float64."""
    if bias is None:
        return [q.new_zeros(2, 0), *(q.new_zeros(0, dtype=torch.float64) for _ in clocks)]
    if bias.shape[:-1] not in ((), (2,)) or not bias.dim() or not bias.shape[-1]:
        raise SerrateError(f"time_bias is {tuple(bias.shape)}. Give [buckets] or [2, buckets].")
    found = [bias.expand(2, -1)]
    for clock in clocks:
        if clock is None or clock.dim() != 1 or clock.shape[0] != q.shape[0]:
            raise SerrateError("time_bias needs times, and any query_times, with one an event.")
        if clock.is_floating_point() and clock.dtype != torch.float64:
            raise SerrateError(
                f"times are {clock.dtype}, which rounds a date by minutes. Use int64 or float64."
            )
        found.append(clock.detach().double())
    return found


def _padded(call: Attention) -> Tensor:
    """In standard operators, for a graph that runs without Serrate."""
    count, lengths = call.query.shape[0], call.offsets.diff()
    longest = size_from(F.pad(lengths, (0, 1), value=2).max(), 2)  # 0 and 1 would be special.
    steps = torch.arange(longest, device=lengths.device)
    places = (call.offsets[:-1, None] + steps).where(steps < lengths[:, None], count)

    def pad(events: Tensor) -> Tensor:
        return torch.cat([events, events.new_zeros(1, *events.shape[1:])])[places]

    block = call._replace(query=pad(call.query), key=pad(call.key))
    if call.time_bias.shape[1]:
        block = block._replace(times=pad(call.times), query_times=pad(call.query_times))
    out = weights(scores(block)[0], call.divisor) @ pad(call.value).transpose(1, 2)
    rows = row_of_each(call.offsets, count)
    return out.transpose(1, 2)[rows, place_in_row(call.offsets, rows)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        out, totals = _attention(call[0], list(call[1:8]), *call[8:])
        # Only a softmax reads its result again.
        ctx.save_for_backward(totals if call[9] else out, totals, *call[:8])
        ctx.numbers = call[8:]
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, totals, *tensors = ctx.saved_tensors
        return *_attention_backward(gradient, out, totals, tensors, *ctx.numbers), *[None] * 5


@opaque(lambda query, rest, *_: (query.new_empty(rest[1].shape), query.new_empty(query.shape[:2])))
def _attention(
    query: Tensor, rest: list[Tensor], scale: float, divisor: float
) -> tuple[Tensor, Tensor]:
    call = Attention._make([query, *rest, scale, divisor])
    found: tuple[Tensor, Tensor] = kernels("attention", query).forward(call)
    return found


@opaque(lambda _, __, ___, tensors, *____: [each.new_empty(each.shape) for each in tensors[:5]])
def _attention_backward(
    gradient: Tensor,
    out: Tensor,
    totals: Tensor,
    tensors: list[Tensor],
    scale: float,
    divisor: float,
) -> list[Tensor]:
    call = Attention._make([*tensors, scale, divisor])
    found: list[Tensor] = kernels("attention", gradient).backward(call, out, totals, gradient)
    return found
