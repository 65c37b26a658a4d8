"""Dataclasses, TensorDicts and nested tensors, in forms that a graph can take at any batch size."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from serrate.sparse import JaggedTensor
from serrate.torch_private import pytree

_REGISTERED: set[type] = set()  # the dataclasses that only export has made pytrees


def graph_inputs(inputs: Any) -> Any:
    """The inputs as an exported graph takes them.

    A TensorDict becomes a dictionary, and a nested tensor a JaggedTensor. A dataclass stays.
    """

    def convert(node: Any) -> Any:
        if is_tensordict(node):
            return {key: graph_inputs(node[key]) for key in list(node.keys())}
        if fixes_its_size(node):
            return JaggedTensor.from_dense(node.unbind())
        if _is_dataclass(node):
            _register(type(node))
            return graph_inputs(node)
        return node

    return pytree.tree_map(convert, inputs, is_leaf=fixes_its_size)


def is_tensordict(node: Any) -> bool:
    return isinstance(node, Mapping) and hasattr(node, "batch_size")


def fixes_its_size(node: Any) -> bool:
    """Whether torch would keep the example's size as part of the input's type."""
    return is_tensordict(node) or (isinstance(node, Tensor) and node.is_nested)


@contextmanager
def converting(module: nn.Module, example: tuple[Any, ...]) -> Iterator[None]:
    """Have the module take `graph_inputs`, and give its dataclasses and TensorDicts as dicts."""
    with (
        module.register_forward_pre_hook(lambda _, inputs: _like(example, inputs), prepend=True),
        module.register_forward_hook(lambda _, __, result: _as_dictionaries(result)),
    ):
        yield


def _like(example: Any, plain: Any) -> Any:
    """The reverse of `graph_inputs`. While tracing, a JaggedTensor stands for a nested tensor."""

    def restore(node: Any, part: Any) -> Any:
        if is_tensordict(node):
            from tensordict import TensorDict

            entries = {key: _like(node[key], part[key]) for key in part}
            restored = TensorDict({}, _batch_of(part, len(node.batch_size)) or node.batch_size)
            for key, entry in entries.items():
                jagged = isinstance(entry, JaggedTensor)
                (restored.set_non_tensor if jagged else restored.set)(key, entry)
            return restored
        if fixes_its_size(node) and not torch.compiler.is_compiling():
            return torch.nested.nested_tensor_from_jagged(part.values(), part.offsets())
        return part

    return pytree.tree_map(restore, example, plain, is_leaf=fixes_its_size)


def _batch_of(entries: Any, dimensions: int) -> tuple[int, ...]:
    for entry in pytree.tree_leaves(entries, lambda node: isinstance(node, JaggedTensor)):
        if isinstance(entry, Tensor | JaggedTensor):
            sized = entry if isinstance(entry, Tensor) else entry.lengths()
            return tuple(sized.shape[:dimensions])
    return ()


def _as_dictionaries(result: Any) -> Any:
    """A file that named the user's classes could not load without them."""

    def convert(node: Any) -> Any:
        if is_tensordict(node):
            return _as_dictionaries({key: node[key] for key in list(node.keys())})
        return _as_dictionaries(_fields(node)) if _is_dataclass(node) else node

    def is_whole(node: Any) -> bool:
        return is_tensordict(node) or type(node) in _REGISTERED

    return pytree.tree_map(convert, result, is_leaf=is_whole)


def _is_dataclass(node: Any) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def _fields(node: Any) -> dict[str, Any]:
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def _register(kind: Any) -> None:
    """As `torch.export.register_dataclass` does, but never running `__post_init__` on stand-ins."""

    def flatten(node: Any) -> tuple[list[Any], Any]:
        fields = _fields(node)
        present = [name for name, value in fields.items() if value is not None]
        return [fields[name] for name in present], [
            present,
            [n for n in fields if n not in present],
        ]

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        parts, names = flatten(node)
        return list(zip(map(pytree.GetAttrKey, names[0]), parts, strict=True)), names

    def unflatten(parts: Any, names: Any) -> Any:
        node = object.__new__(kind)
        for name, part in (
            dict(zip(names[0], parts, strict=True)) | dict.fromkeys(names[1])
        ).items():
            object.__setattr__(node, name, part)
        return node

    options: Any = {"serialized_type_name": f"{kind.__module__}.{kind.__qualname__}"}
    pytree.register_pytree_node(
        kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys, **options
    )
    _REGISTERED.add(kind)
