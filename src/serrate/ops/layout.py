"""The two jagged types that operators take, as values and checked offsets."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.ops.calling import opaque
from serrate.sparse import JaggedTensor
from serrate.sparse.bundle import describe

Jagged = TypeVar("Jagged", JaggedTensor, Tensor)  # The tensor is nested, with the jagged layout.


def unpack(*inputs: JaggedTensor | Tensor) -> tuple[list[Tensor], Tensor]:
    """The values of each input, and the int64 offsets that all of them must have."""
    parts = [_plain(each) for each in inputs]
    values, offsets = [part.values() for part in parts], [part.offsets().long() for part in parts]
    if torch.compiler.is_exporting():
        return values, offsets[0]
    return values, _checked(offsets[0], offsets[1:], [part.shape[0] for part in values])


def pack(like: Jagged, values: Tensor, offsets: Tensor | None = None) -> Jagged:
    """`values` as the same type as `like`, and in its rows unless there are `offsets`."""
    if isinstance(like, JaggedTensor):
        return JaggedTensor(values, offsets=like.offsets() if offsets is None else offsets)
    offsets = _plain(like).offsets() if offsets is None else offsets
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def row_of_each(offsets: Tensor, count: int) -> Tensor:
    """Offsets `[0, 2, 2, 3]` give `[0, 0, 2]`. Unlike `repeat_interleave`, it exports."""
    ends = offsets[1:].long()
    return ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:count]


def place_in_row(offsets: Tensor, rows: Tensor) -> Tensor:
    """Offsets `[0, 2, 2, 3]`, with their `row_of_each`, give `[0, 1, 0]`."""
    return torch.arange(rows.shape[0], device=rows.device) - offsets.index_select(0, rows)


def _plain(jagged: JaggedTensor | Tensor) -> JaggedTensor:
    """A nested tensor has the same `values` and `offsets`, once it has no gaps between its rows."""
    if isinstance(jagged, JaggedTensor):
        return jagged
    if not isinstance(jagged, Tensor) or jagged.layout != torch.jagged:
        raise SerrateError(
            f"expected a JaggedTensor, or a nested tensor with layout=torch.jagged, but got"
            f" {describe(jagged) if isinstance(jagged, Tensor) else type(jagged).__name__}."
        )
    if jagged.values().shape[1:] != jagged.shape[2:]:
        raise SerrateError("a nested tensor must be ragged in dimension 1. Transpose it back.")
    gaps = jagged.lengths() is not None  # type: ignore[attr-defined]
    return cast(JaggedTensor, jagged.contiguous() if gaps else jagged)


@opaque(lambda offsets, *_: offsets.new_empty(offsets.shape))
def _checked(offsets: Tensor, others: list[Tensor], counts: list[int]) -> Tensor:
    bounds = offsets.numpy(force=True)
    if bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise SerrateError("offsets must start at 0 and never decrease; no length may be negative.")
    if not all(other is offsets or torch.equal(other, offsets) for other in others):
        raise SerrateError("the jagged inputs have different offsets. Give them the same rows.")
    if set(counts) != {bounds[-1]}:
        raise SerrateError(
            f"offsets must end at the number of values, {counts}, but end at {bounds[-1]}."
        )
    return offsets.clone(memory_format=torch.contiguous_format)  # The caller may edit its own.
