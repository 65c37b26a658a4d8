"""What every sparse type shares: it is a few named tensors and a little static data."""

import ctypes
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from serrate.kernels.memory import addresses, has_memory
from serrate.torch_private import pytree

Device = torch.device | str | int


class Bundle:
    """Tensors that travel together. A subclass that names its attributes becomes a pytree.

    Its leaves are the tensors that are not None, so `tree_map` sees only tensors. The static
    attributes must survive JSON, which is how `torch.export` stores them.
    """

    _tensor_names: ClassVar[tuple[str, ...]]
    _static_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "_tensor_names"):
            pytree.register_pytree_node(
                cls,
                cls._flatten,
                cls._unflatten,
                serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
                flatten_with_keys_fn=cls._flatten_with_keys,
            )

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        """As with a tensor, what is already there comes back as it is."""
        if self._is_on(device if isinstance(device, torch.device) else torch.device(device)):
            return self
        return self._each(lambda part: part.to(device, non_blocking=non_blocking))

    def clone(self) -> Self:
        return self._each(cloned)

    def pin_memory(self) -> Self:
        return self._each(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        for part in self._flatten()[0]:
            part.record_stream(stream)

    def size_in_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in pytree.tree_leaves(self))

    def _is_on(self, device: torch.device) -> bool:
        for name in self._tensor_names:
            part = getattr(self, name)
            if isinstance(part, Bundle):
                if not part._is_on(device):
                    return False
            elif part is not None and getattr(part, "device", None) != device:
                return False
        return True

    def _each(self, function: Callable[[Any], Any]) -> Self:
        """`_map`, which also reaches into a dictionary of features."""

        def call(part: Any) -> Any:
            return {k: call(v) for k, v in part.items()} if type(part) is dict else function(part)

        return self._map(call)

    def _map(self, function: Callable[[Any], Any]) -> Self:
        parts, context = self._flatten()
        return self._unflatten([function(part) for part in parts], context)

    def _flatten(self) -> tuple[list[Any], Any]:
        names = [name for name in self._tensor_names if getattr(self, name) is not None]
        static = [getattr(self, name) for name in self._static_names]
        return [getattr(self, name) for name in names], [names, static]

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        parts, context = self._flatten()
        return list(zip(map(pytree.GetAttrKey, context[0]), parts, strict=True)), context

    @classmethod
    def _unflatten(cls, parts: Any, context: Any) -> Self:
        # No constructor and so no checks: a pytree's leaves may be mapped to anything.
        bundle = object.__new__(cls)
        present = dict(zip(context[0], parts, strict=True))
        for name in cls._tensor_names:
            setattr(bundle, name, present.get(name))
        for name, value in zip(cls._static_names, context[1], strict=True):
            setattr(bundle, name, value)
        return bundle


def cloned(part: Any) -> Any:
    """`part.clone()`, on this thread alone where it can be.

    Called on a loading thread, torch would start a second team of OpenMP threads, which slows the
    training thread's team by a tenth.
    """
    plain = type(part) is Tensor and part.is_cpu and not torch.compiler.is_compiling()
    if not plain or part.is_nested or part.is_quantized or part.requires_grad or part.is_conj():
        return part.clone()
    if not has_memory(part) or not part.is_contiguous():
        return part.clone()
    copy = torch.empty_like(part)
    target, source = addresses(copy, part, of=[part.dtype])
    ctypes.memmove(target, source, part.nbytes)
    return copy


def describe(tensor: Tensor) -> str:
    """A tensor's type and shape, for messages."""
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
