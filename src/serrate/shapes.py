"""Which axis of each input is the batch. Importing this takes only the standard library."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any, TypeVar

__all__ = ["find_batch_size_dim"]

Shape = tuple[int, ...]
Path = tuple[Any, ...]  # the keys and indices that lead to an input
_Candidate = TypeVar("_Candidate")


def check_sizes(fact: Any) -> None:
    """Assert a fact about sizes that the graph being exported may then rely on."""
    from torch.fx.experimental.symbolic_shapes import expect_true

    if not expect_true(fact):
        raise AssertionError(f"sizes do not agree: {fact}")


def find_batch_size_dim(
    inputs: Iterable[Any], *, other: Iterable[Any] | None = None, batch_size: int | None = None
) -> Any:
    """Return the batch axis of each input, or -1 for an input that has none.

    An input is anything with a `.shape`, or a plain shape; numbers and None have no axes, and a
    jagged input has one, its rows. Inputs may be nested in lists, tuples, dictionaries and
    dataclasses. The answer is nested as they are, with a dictionary for each dataclass.

    Given `other`, the same inputs at another batch size, the batch axis is the one that changed
    with the batch. Given `batch_size`, it is the first axis of that size. With neither, the batch
    size is the leading size that the most inputs hold on any axis (1 only if there is no other),
    and a tie raises ValueError.

    >>> find_batch_size_dim([(8, 16), (1, 16)])
    [0, -1]
    >>> find_batch_size_dim([(50, 8, 64)], other=[(50, 3, 64)])
    [1]
    >>> find_batch_size_dim({"dense": (8, 13), "masks": [(1, 8), None]})
    {'dense': 0, 'masks': [1, -1]}
    """
    inputs = _outermost(inputs)
    shapes = _by_path(inputs)
    if other is None:
        axes = _axes_of_size([*shapes.values()], batch_size)
    else:
        others = _by_path(_outermost(other))
        matched = [others[path] for path in shapes] if others.keys() == shapes.keys() else []
        axes = _axes_that_changed([*shapes.values()], matched, batch_size)
    found = dict(zip(shapes, axes, strict=True))
    return _map(lambda path, _: found[path], inputs)


def _axes_of_size(shapes: list[Shape], batch_size: int | None) -> list[int]:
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
            f" and {others or 'nested otherwise'}."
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


def _outermost(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):  # A TensorDict too, though it has a shape.
        return dict(inputs.items())
    if hasattr(inputs, "shape"):  # Iterating would give its rows, and a plausible wrong answer.
        raise TypeError(f"Pass a list of inputs, not one {type(inputs).__name__}.")
    return inputs if is_dataclass(inputs) else list(inputs)


def _by_path(inputs: Any) -> dict[Path, Shape]:
    shapes: dict[Path, Shape] = {}
    _map(shapes.setdefault, inputs)
    return shapes


def _map(function: Callable[[Path, Shape], Any], value: Any, path: Path = ()) -> Any:
    """Call `function` with each input's place and shape, and nest the results."""
    if path and (shape := _shape(value)) is not None:
        return function(path, shape)
    if isinstance(value, tuple | list):
        results = [_map(function, each, (*path, place)) for place, each in enumerate(value)]
        return results if isinstance(value, list) else tuple(results)
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if not isinstance(value, Mapping):
        raise TypeError(f"A {type(value).__name__} has no shape. Pass its tensors in a list.")
    return {key: _map(function, each, (*path, key)) for key, each in value.items()}


def _shape(value: Any) -> Shape | None:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if value is None or isinstance(value, int | float | str):
        return ()
    if isinstance(value, tuple | list) and all(isinstance(size, Integral) for size in value):
        return tuple(map(int, value))
    if hasattr(value, "lengths"):  # a JaggedTensor or a KeyedJaggedTensor
        return (value.stride() if hasattr(value, "keys") else len(value.lengths()),)
    return tuple(value.values().shape) if hasattr(value, "key_dim") else None
