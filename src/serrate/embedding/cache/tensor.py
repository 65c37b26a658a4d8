"""The tensor through which a cached table's rows are seen as a whole."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from serrate.embedding.cache.memory import Home


class WriteBack(Protocol):
    def write_back(self) -> None: ...
    def forget_values(self) -> None: ...
    def maker(self) -> Callable[[Tensor], Tensor]: ...


class Backed(Tensor):
    """A cached table's weight, an optimizer's state for it, or a view of either.

    It acts as the whole tensor: the cache is written back before any operation reads it, and read
    again after one has written it. Results that are not views are ordinary tensors.
    """

    cache: WriteBack
    home: Home | None  # None for a view

    @staticmethod
    def of(tensor: Tensor, cache: WriteBack, home: Home | None) -> "Backed":
        backed = tensor.as_subclass(Backed)
        backed.cache, backed.home = cache, home
        return backed

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter) and self.home is not None:
            return self.cache.maker(), (plain(self),)
        return plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter) and self.home is not None:
            return self.cache.maker()(plain(self))
        return copy.deepcopy(plain(self), memo)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            attribute = func.__self__.__name__
            if (name, attribute) == ("__set__", "data"):  # The rows must stay where they are.
                return args[0].detach().copy_(args[1])
            name = "size" if attribute not in ("data", "T", "mT", "H", "mH", "real") else name
        with torch._C.DisableTorchFunctionSubclass():
            if name in _READ_NO_ROWS:
                return func(*args, **kwargs)
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Backed)]
            for operand in operands:
                operand.cache.write_back()
            versions = [operand._version for operand in operands]
            result = func(*args, **kwargs)
            for operand, version in zip(operands, versions, strict=True):
                if operand._version != version or name in _GIVE_THE_MEMORY:
                    operand.cache.forget_values()
            caches = {operand.untyped_storage().data_ptr(): operand.cache for operand in operands}

            def watched(tensor: Tensor) -> Tensor:
                if type(tensor) is not Tensor or tensor.layout != torch.strided:
                    return tensor
                cache = caches.get(tensor.untyped_storage().data_ptr())
                return tensor if cache is None else Backed.of(tensor, cache, None)

            return tree_map_only(Tensor, watched, result) if name != "tolist" else result


_READ_NO_ROWS = {
    "__hash__", "__len__", "dim", "element_size", "is_contiguous", "is_floating_point",
    "is_inference", "numel", "requires_grad_", "size", "stride",
}  # fmt: skip
_GIVE_THE_MEMORY = {"__array__", "__dlpack__", "data_ptr", "numpy", "storage", "untyped_storage"}


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, which is up to date until the table next trains."""
    if not isinstance(tensor, Backed):
        return tensor
    tensor.cache.write_back()
    with torch._C.DisableTorchFunctionSubclass():
        data = tensor.detach()
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
