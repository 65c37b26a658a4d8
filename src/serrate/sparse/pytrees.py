"""Moving, counting and searching any batch: a Batch, a TensorDict, a pytree or a user's class."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from serrate.sparse.batch import Batch
from serrate.sparse.bundle import Device, cloned
from serrate.sparse.jagged import JaggedTensor
from serrate.sparse.keyed import KeyedTensor
from serrate.sparse.keyed_jagged import KeyedJaggedTensor
from serrate.torch_private import pytree

T = TypeVar("T")
Path = tuple[Any, ...]  # the keys, indices and attribute names that lead to a part of a batch


def to_device(batch: T, device: Device, non_blocking: bool = False) -> T:
    options = {"non_blocking": True} if non_blocking else {}  # A user's `to` may not take it.
    return _call(batch, "to", lambda part: part.to(device, **options))


def clone(batch: T) -> T:
    """The same batch in memory of its own."""
    return _call(batch, "clone", cloned, np.copy)


def without_rows(batch: T) -> T:
    """The batch cut to no rows. A tensor or an array of another length is taken to hold none."""
    rows = count_rows(batch)

    def cut(part: Any) -> Any:
        if hasattr(part, "select_rows"):
            return part.select_rows(slice(0))
        if not isinstance(part, Tensor | np.ndarray) or not part.ndim or part.shape[0] != rows:
            return part
        if isinstance(part, Tensor) and part.is_nested:
            values, offsets = part.values()[:0].clone(), torch.zeros(1, dtype=torch.int64)
            return torch.nested.nested_tensor_from_jagged(values, offsets.to(values.device))
        return clone(part[:0])

    return _call(batch, "select_rows", cut, cut)


def pin_memory(batch: T) -> T:
    """Pin what is in host memory, and leave the rest."""

    def pinned(part: Any) -> Any:
        tensors = [leaf for leaf in pytree.tree_leaves(part) if isinstance(leaf, Tensor)]
        return part.pin_memory() if all(tensor.is_cpu for tensor in tensors) else part

    return _call(batch, "pin_memory", pinned)


def record_stream(batch: object, stream: torch.Stream) -> None:
    def record(part: Any) -> Any:
        if not (isinstance(part, Tensor) and part.is_cpu):
            part.record_stream(stream)
        return part

    _call(batch, "record_stream", record)


def count_rows(batch: object) -> int:
    """The size of the first thing in a batch that has one; 1 if nothing does."""
    return len(batch) if isinstance(batch, Batch) else next(_sizes(batch), 1)


def walk(part: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """A batch and its parts, each with the way to it."""
    yield path, part
    if len(path) < 4:  # A user's batch may refer to its whole data set, or to itself.
        for step, child in _children(part).items():
            yield from walk(child, (*path, step))


def follow(batch: object, path: Path) -> object:
    for step in path:
        batch = _children(batch).get(step)
    return batch


def _children(part: object) -> Mapping[Any, object]:
    if isinstance(part, Mapping):
        return dict(part.items())
    if isinstance(part, list | tuple):
        return dict(enumerate(part))
    if isinstance(part, Tensor | JaggedTensor | KeyedJaggedTensor):
        return {}
    slots = {name: getattr(part, name, None) for name in getattr(part, "__slots__", ())}
    return slots | getattr(part, "__dict__", {})


def _call(
    tree: T,
    method: str,
    function: Callable[[Any], Any],
    on_arrays: Callable[[Any], Any] = lambda array: array,
) -> T:
    """Map `function` over the outermost parts that have `method`, and `on_arrays` over the rest."""
    if hasattr(tree, method):
        return cast(T, function(tree))

    def visit(part: Any) -> Any:
        if hasattr(part, method):
            return function(part)
        if isinstance(part, Tensor | np.ndarray):
            return on_arrays(part)
        if not dataclasses.is_dataclass(part) or isinstance(part, type):
            return part
        part = copy.copy(part)
        for field in dataclasses.fields(part):
            child = _call(getattr(part, field.name), method, function, on_arrays)
            object.__setattr__(part, field.name, child)
        return part

    return cast(T, pytree.tree_map(visit, tree, is_leaf=lambda part: hasattr(part, method)))


def _sizes(part: Any) -> Iterator[int]:
    if isinstance(part, KeyedJaggedTensor):
        yield part.row_count()
    elif isinstance(part, JaggedTensor):
        yield part._bag_count()
    elif isinstance(part, KeyedTensor):
        yield part.values().shape[1 if part.key_dim() == 0 else 0]
    elif isinstance(part, Tensor) and part.dim():
        yield part.size(0)  # A nested tensor may have no shape.
    elif getattr(part, "shape", None):
        yield part.shape[0]
    elif isinstance(part, Sized) and not isinstance(
        part, Tensor | Mapping | list | tuple | str | bytes
    ):
        yield len(part)
    else:
        for child in _children(part).values():
            yield from _sizes(child)
