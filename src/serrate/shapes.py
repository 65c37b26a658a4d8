"""Which axis of each input is the batch. Importing this takes only the standard library."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

__all__ = ["find_batch_size_dim"]

Shape = tuple[int, ...]
_Candidate = TypeVar("_Candidate")


def check_sizes(fact: Any) -> None:
    """Assert a fact about sizes that the graph being exported may then rely on."""
    from torch.fx.experimental.symbolic_shapes import expect_true

    if not expect_true(fact):
        raise AssertionError(f"sizes do not agree: {fact}")


def find_batch_size_dim(
    inputs: Iterable[Any], *, other: Iterable[Any] | None = None, batch_size: int | None = None
) -> list[int]:
    """Return the batch axis of each input, or -1 for an input that has none.

    An input is anything with a `.shape`, or a plain shape; numbers and None have no axes.

    Given `other`, the same inputs at another batch size, the batch axis is the one that changed
    with the batch. Given `batch_size`, it is the first axis of that size. With neither, the batch
    size is the leading size that the most inputs hold on any axis (1 only if there is no other),
    and a tie raises ValueError.

    >>> find_batch_size_dim([(8, 16), (1, 16)])
    [0, -1]
    >>> find_batch_size_dim([(50, 8, 64)], other=[(50, 3, 64)])
    [1]
    """
    shapes = _shapes(inputs)
    if other is not None:
        return _axes_that_changed(shapes, _shapes(other), batch_size)
    if batch_size is None:
        leading = {shape[0] for shape in shapes if shape}
        votes = {size: sum(size in shape for shape in shapes) for size in leading - {1} or {1}}
        batch_size = _winner(
            votes, "Pass batch_size=, or other= with the same inputs at another batch size."
        )
    return [_position(batch_size, shape) for shape in shapes]


def _axes_that_changed(
    shapes: list[Shape], others: list[Shape], batch_size: int | None
) -> list[int]:
    if list(map(len, shapes)) != list(map(len, others)):
        raise ValueError(
            f"other must hold the same inputs at another batch size, but the shapes are {shapes}"
            f" and {others}."
        )
    if not any(shapes):
        return [-1] * len(shapes)
    pairs = [list(zip(a, b, strict=True)) for a, b in zip(shapes, others, strict=True)]
    changes = Counter(pair for axes in pairs for pair in set(axes) if pair[0] != pair[1])
    # A sequence length or a count of ids may change too. The batch's change is the one in the most
    # inputs; next, the one of which the most others are multiples, as lengths and offsets are.
    votes = {
        change: (count, sum(_is_multiple(each, change) for each in changes))
        for change, count in changes.items()
        if batch_size in (None, change[0])
    }
    if not votes:
        axis = "no axis" if batch_size is None else f"no axis of size {batch_size}"
        raise ValueError(f"other must have another batch size, but {axis} changed in {shapes}.")
    change = _winner(votes, "Pass batch_size= too, or an other= in which only the batch changes.")
    return [_position(change, axes) for axes in pairs]


def _is_multiple(sizes: tuple[int, int], batches: tuple[int, int]) -> bool:
    """Whether both sizes are `k * batch`, or both `k * batch + 1`, for one k."""
    k, rest = divmod(sizes[0] - sizes[1], batches[0] - batches[1])
    return k > 0 and rest == 0 and sizes[0] - k * batches[0] in (0, 1)


def _winner(votes: Mapping[_Candidate, Any], hint: str) -> _Candidate:
    most = max(votes.values())
    tied = [candidate for candidate, count in votes.items() if count == most]
    if len(tied) > 1:
        raise ValueError(f"The batch size could be {' or '.join(map(str, tied))}. {hint}")
    return tied[0]


def _position(wanted: object, items: Sequence[object]) -> int:
    return items.index(wanted) if wanted in items else -1


def _shapes(inputs: Iterable[Any]) -> list[Shape]:
    # Iterating over either would give its rows or its keys, and a plausible wrong answer.
    if hasattr(inputs, "shape") or isinstance(inputs, Mapping):
        raise TypeError(f"Pass a list of inputs, not one {type(inputs).__name__}.")
    return [_shape(each) for each in inputs]


def _shape(value: Any) -> Shape:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if value is None or isinstance(value, int | float | str):
        return ()
    if isinstance(value, tuple | list) and all(isinstance(size, Integral) for size in value):
        return tuple(map(int, value))
    raise TypeError(
        f"A {type(value).__name__} is neither a shape nor has one. Flatten nested inputs first."
    )
