"""The two jagged types that operators take, as values and checked offsets."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.faults import NO_END, checks_later, outside_range
from serrate.ops.calling import opaque
from serrate.sparse import JaggedTensor
from serrate.sparse.bundle import describe

Jagged = TypeVar("Jagged", JaggedTensor, Tensor)  # The tensor is nested, with the jagged layout.


def unpack(*inputs: JaggedTensor | Tensor) -> tuple[list[Tensor], Tensor]:
    """The values of each input, and the int64 offsets that all of them must have."""
    parts = [_plain(each) for each in inputs]
    values, offsets = [part.values() for part in parts], [part.offsets().long() for part in parts]
    if any(each.device != offsets[0].device for each in (*values, *offsets)):
        raise SerrateError("jagged values and offsets are on different devices. Move them to one.")
    if torch.compiler.is_exporting():
        return values, offsets[0]
    return values, _checked(offsets[0], offsets[1:], [part.shape[0] for part in values])


def pack(
    like: Jagged, values: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
) -> Jagged:
    """`values` as the same type as `like`; with no `offsets`, in its rows and with its weights."""
    if not isinstance(like, JaggedTensor):
        offsets = _plain(like).offsets() if offsets is None else offsets
        return torch.nested.nested_tensor_from_jagged(values, offsets)
    if offsets is None:
        offsets, weights = like.offsets(), like.weights_or_none()
    return JaggedTensor(values, weights, offsets=offsets)


def check_rows(dense: Tensor, offsets: Tensor, dimensions: int) -> None:
    rows = offsets.shape[0] - 1
    if dense.dim() < dimensions or dense.shape[0] != rows or dense.device != offsets.device:
        raise SerrateError(
            f"beside {rows} jagged rows on {offsets.device}, expected as many rows there, in"
            f" {dimensions} dimensions or more, but got {describe(dense)} on {dense.device}."
        )


def integers(numbers: Tensor, name: str, end: int = NO_END) -> Tensor:
    """As int64, once they are known to lie from 0 to before `end`."""
    fractions = numbers.is_floating_point() or numbers.dtype == torch.bool
    if numbers.dim() != 1 or (fractions and numbers.numel()):
        raise SerrateError(f"{name} must be a flat tensor of integers, not {describe(numbers)}.")
    return numbers.long() if torch.compiler.is_exporting() else _in_range(numbers, name, end)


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
    alike = len(set(counts)) == 1 and all(other is offsets for other in others)
    if checks_later(offsets) and alike and len(offsets) > 1:
        from serrate.kernels.cuda.faults import sound_offsets

        return sound_offsets(offsets, counts[0])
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


@opaque(lambda numbers, *_: numbers.new_empty(numbers.shape, dtype=torch.int64))
def _in_range(numbers: Tensor, name: str, end: int) -> Tensor:
    numbers = numbers.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    if checks_later(numbers) and end > 0:
        from serrate.kernels.cuda.faults import within

        return within(numbers, name, end)
    found = numbers.numpy(force=True)
    if len(outside := found[(found < 0) | (found >= end)]):
        raise outside_range(name, outside[0], end)
    return numbers
