"""Moving and counting a batch of any kind: a Batch, a TensorDict, a pytree or a user's class."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from serrate.sparse.batch import Batch
from serrate.sparse.bundle import Device
from serrate.sparse.jagged import JaggedTensor
from serrate.sparse.keyed import KeyedTensor
from serrate.sparse.keyed_jagged import KeyedJaggedTensor

T = TypeVar("T")


def to_device(batch: T, device: Device, non_blocking: bool = False) -> T:
    if type(batch) is Batch and str(device) == "cpu" and not torch.accelerator.is_available():
        return batch  # It can be nowhere else, and a small step would notice its rebuilding.
    options = {"non_blocking": True} if non_blocking else {}  # A user's `to` may not take it.
    return _call(batch, "to", lambda part: part.to(device, **options))


def clone(batch: T) -> T:
    """The same batch in memory of its own."""
    cloned = _call(batch, "clone", lambda part: part.clone())
    copied: T = pytree.tree_map_only(np.ndarray, np.copy, cloned)
    return copied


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
    return next(_sizes(batch), 1)


def _call(tree: T, method: str, function: Callable[[Any], Any]) -> T:
    """Map `function` over the outermost parts that have `method`."""

    def visit(part: Any) -> Any:
        if hasattr(part, method):
            return function(part)
        if not dataclasses.is_dataclass(part) or isinstance(part, type):
            return part
        part = copy.copy(part)
        for field in dataclasses.fields(part):
            object.__setattr__(part, field.name, _call(getattr(part, field.name), method, function))
        return part

    if hasattr(tree, method):
        mapped: T = function(tree)
    else:
        mapped = pytree.tree_map(visit, tree, is_leaf=lambda part: hasattr(part, method))
    return mapped


def _sizes(part: Any) -> Iterator[int]:
    if isinstance(part, KeyedJaggedTensor):
        yield part.stride()
    elif isinstance(part, JaggedTensor):
        yield part._bag_count()
    elif isinstance(part, KeyedTensor):
        yield part.values().shape[1 if part.key_dim() == 0 else 0]
    elif isinstance(part, Tensor) and part.dim():
        yield part.size(0)  # A nested tensor may have no shape.
    elif isinstance(part, Tensor):
        return
    elif getattr(part, "shape", None):
        yield part.shape[0]
    elif isinstance(part, Mapping | list | tuple):
        for child in part.values() if isinstance(part, Mapping) else part:
            yield from _sizes(child)
    elif isinstance(part, Sized) and not isinstance(part, str | bytes):
        yield len(part)
    elif dataclasses.is_dataclass(part):
        yield from _sizes([getattr(part, field.name, None) for field in dataclasses.fields(part)])
    else:
        yield from _sizes(vars(part)) if hasattr(part, "__dict__") else ()
