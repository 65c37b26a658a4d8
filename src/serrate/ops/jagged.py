"""Padding, cutting, joining and selecting jagged rows, under FBGEMM's names where it has them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.errors import SerrateError
from serrate.kernels.reference import runs as reference
from serrate.kernels.reference.runs import ADD, COPY, MULTIPLY, Move
from serrate.ops.calling import kernels, opaque, size_from
from serrate.ops.layout import Jagged, check_rows, integers, pack, unpack
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import offsets_of


class _Runs(NamedTuple):
    starts: Tensor
    targets: Tensor
    lengths: Tensor
    in_order: bool = True  # whether the starts rise too, and no two runs share a row


def jagged_to_padded_dense(
    x: JaggedTensor | Tensor, max_length: int | None = None, padding_value: float = 0
) -> Tensor:
    """`[B, max_length, ...]`: each row padded or cut at its end, by default to the longest."""
    (values,), offsets = unpack(x)
    if max_length is None:
        max_length = size_from(torch.cat([offsets[:1], offsets.diff()]).max())
    elif max_length < 0:
        raise SerrateError(f"max_length is {max_length}. Give 0 or more.")
    rows, runs = offsets.shape[0] - 1, _padding(offsets, max_length)
    out = _moved(values, runs, rows * max_length, padding=padding_value)
    return out.view(rows, max_length, *values.shape[1:])


def dense_to_jagged(dense: Tensor, like: Jagged) -> Jagged:
    """The start of each row of `dense` [B, L, ...], in the rows of `like`. Past L come zeros."""
    (values,), offsets = unpack(like)
    check_rows(dense, offsets, 2)
    return pack(like, _moved(dense.flatten(0, 1), _unpadding(offsets, dense), values.shape[0]))


def jagged_dense_elementwise_add(x: JaggedTensor | Tensor, y: Tensor) -> Tensor:
    """`y` [B, L, ...] plus `x`, padded or cut to match."""
    values, flat, offsets = _matched(x, y)
    return _moved(values, _padding(offsets, y.shape[1]), flat.shape[0], flat, ADD).view(y.shape)


def jagged_dense_elementwise_add_jagged_output(x: Jagged, y: Tensor) -> Jagged:
    """`x + dense_to_jagged(y, x)`."""
    values, flat, offsets = _matched(x, y)
    return pack(x, _moved(flat, _unpadding(offsets, y), values.shape[0], values, ADD))


def jagged_dense_elementwise_mul(x: Jagged, y: Tensor) -> Jagged:
    """`x * dense_to_jagged(y, x)`."""
    values, flat, offsets = _matched(x, y)
    return pack(x, _moved(flat, _unpadding(offsets, y), values.shape[0], values, MULTIPLY))


def jagged_index_select(x: Jagged, indices: Tensor) -> Jagged:
    """The rows at `indices`, which may repeat."""
    _, offsets = unpack(x)
    indices = integers(indices, "indices", offsets.shape[0] - 1)
    return _take(
        x, offsets.index_select(0, indices), offsets.diff().index_select(0, indices), False
    )


def jagged_slice(x: Jagged, start: Tensor, slice_length: int) -> Jagged:
    """Up to `slice_length` values of each row, from its place in `start` [B]."""
    _, offsets = unpack(x)
    middles = _cuts(offsets, start, "start")
    return _take(x, middles, (offsets[1:] - middles).clamp(max=_count(slice_length)))


def jagged_last(x: Jagged, count: int) -> Jagged:
    """The last `count` values of each row, or all of a shorter one."""
    _, offsets = unpack(x)
    lengths = offsets.diff().clamp(max=_count(count))
    return _take(x, offsets[1:] - lengths, lengths)


def jagged_split(x: Jagged, lengths: Tensor) -> tuple[Jagged, Jagged]:
    """Up to `lengths[b]` values from the start of each row, and the rest."""
    _, offsets = unpack(x)
    middles = _cuts(offsets, lengths, "lengths")
    return _take(x, offsets[:-1], middles - offsets[:-1]), _take(x, middles, offsets[1:] - middles)


def jagged_concat(parts: Sequence[Jagged]) -> Jagged:
    """Row b is row b of each of the `parts`, one after another."""
    found = [(part[0][0], part[1]) for part in map(unpack, parts)]
    kinds = [(offsets.shape[0], each.dtype, each.shape[1:]) for each, offsets in found]
    weights = [each for each in map(_weights, parts) if each is not None]
    if not parts or any(kind != kinds[0] for kind in kinds) or len(weights) not in (0, len(parts)):
        raise SerrateError(
            "give one part or more, with as many rows, one type and shape of value, and weights on"
            " all or on none."
        )
    lengths = torch.stack([offsets.diff() for _, offsets in found])
    starts = offsets_of(lengths.flatten())[:-1].view(lengths.shape).T.flatten()
    values, sizes = torch.cat([each for each, _ in found]), lengths.T.flatten()
    runs, count = _Runs(starts, offsets_of(sizes)[:-1], sizes, False), values.shape[0]
    joined = _moved(torch.cat(weights), runs, count) if weights else None
    return pack(parts[0], _moved(values, runs, count), offsets_of(lengths.sum(0)), joined)


def _take(x: Jagged, starts: Tensor, lengths: Tensor, in_order: bool = True) -> Jagged:
    offsets, weights = offsets_of(lengths), _weights(x)
    runs, count = _Runs(starts, offsets[:-1], lengths, in_order), size_from(offsets[-1])
    weights = None if weights is None else _moved(weights, runs, count)
    values = x.values() if isinstance(x, JaggedTensor) else unpack(x)[0][0]
    return pack(x, _moved(values, runs, count), offsets, weights)


def _weights(x: JaggedTensor | Tensor) -> Tensor | None:
    return x.weights_or_none() if isinstance(x, JaggedTensor) else None


def _count(count: int) -> int:
    if count < 0:
        raise SerrateError(f"cannot keep {count} values of a row. Give 0 or more.")
    return count


def _cuts(offsets: Tensor, places: Tensor, name: str) -> Tensor:
    check_rows(places, offsets, 1)
    return offsets[:-1] + integers(places, name).minimum(offsets.diff())


def _padding(offsets: Tensor, length: int) -> _Runs:
    rows = torch.arange(offsets.shape[0] - 1, device=offsets.device)
    return _Runs(offsets[:-1], rows * length, offsets.diff().clamp(max=length))


def _unpadding(offsets: Tensor, dense: Tensor) -> _Runs:
    targets, starts, lengths, _ = _padding(offsets, dense.shape[1])
    return _Runs(starts, targets, lengths)


def _matched(x: JaggedTensor | Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values of both, as one type, and the offsets."""
    (values,), offsets = unpack(x)
    check_rows(y, offsets, 2)
    if y.shape[2:] != values.shape[1:]:
        raise SerrateError(
            f"a jagged value is {tuple(values.shape[1:])} and a dense one {tuple(y.shape[2:])}."
            " Expand the dense tensor to match."
        )
    dtype = torch.promote_types(values.dtype, y.dtype)
    return values.to(dtype), y.flatten(0, 1).to(dtype), offsets


def _moved(
    source: Tensor,
    runs: _Runs,
    size: int,
    other: Tensor | None = None,
    how: int = COPY,
    padding: float = 0,
) -> Tensor:
    filler = torch.full((), padding, dtype=source.dtype, device=source.device)
    call: Any = (
        source,
        source.new_empty(0) if other is None else other,
        *runs[:3],
        filler,
        size,
        how,
    )
    if torch.compiler.is_exporting():
        return reference.move(Move._make([*call, False]))
    out: Tensor = _Move.apply(*call, runs.in_order)
    return out


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        ctx.size, ctx.how, ctx.in_order = call[0].shape[0], *call[7:]
        ctx.save_for_backward(*call[2:5], *(call[:2] if ctx.how == MULTIPLY else ()))
        return _move(call[0], list(call[1:6]), call[6], call[7], False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        starts, targets, lengths, *factors = ctx.saved_tensors
        for_source, for_other = None, gradient if ctx.needs_input_grad[1] else None
        if factors and ctx.needs_input_grad[1]:
            rest = [gradient, starts, targets, lengths, gradient.new_zeros(())]
            for_other = _move(factors[0], rest, gradient.shape[0], MULTIPLY, False)
        if ctx.needs_input_grad[0]:
            if factors:  # One run, as this spares a large result its page faults.
                whole = [starts.new_zeros(1)] * 2 + [starts.new_full((1,), gradient.shape[0])]
                rest = [factors[1], *whole, gradient.new_zeros(())]
                gradient = _move(gradient, rest, gradient.shape[0], MULTIPLY, False)
            runs = [targets, starts, lengths]
            if not ctx.in_order:
                order = (2 * starts + lengths).argsort(stable=True)
                runs = [each.index_select(0, order) for each in runs]
            rest = [gradient, *runs, gradient.new_zeros(())]
            for_source = _move(gradient, rest, ctx.size, COPY, not ctx.in_order)
        return for_source, for_other, *[None] * 7


@opaque(lambda source, _, size, *__: source.new_empty(size, *source.shape[1:]))
def _move(source: Tensor, rest: list[Tensor], size: int, how: int, repeats: bool) -> Tensor:
    out: Tensor = kernels("runs", source).move(Move._make([source, *rest, size, how, repeats]))
    return out
