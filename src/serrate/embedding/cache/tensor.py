"""The tensor through which a cached table's rows are seen as a whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from serrate.torch_private import pytree, version_of

if TYPE_CHECKING:
    from serrate.embedding.cache.backing import Backing
    from serrate.embedding.cache.cache import Cache

_ROW_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real"}
_READ_NO_ROWS = {
    "__hash__", "__len__", "dim", "element_size", "is_contiguous", "is_floating_point",
    "is_inference", "numel", "requires_grad_", "size", "stride",
}  # fmt: skip
_GIVE_THE_MEMORY = {"__array__", "__dlpack__", "data_ptr", "numpy", "storage", "untyped_storage"}


class CachedTensor(Tensor):
    """A cached table's weight, an optimizer's state for it, or a view of either.

    It acts as the whole tensor: the cache is written back before any operation reads it, and read
    again after one has written it. Results that are not views are ordinary tensors.
    """

    cache: Cache
    backing: Backing | None  # None for a view

    @staticmethod
    def of(tensor: Tensor, cache: Cache, backing: Backing | None) -> CachedTensor:
        cached = tensor.as_subclass(CachedTensor)
        cached.cache, cached.backing = cache, backing
        return cached

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, nn.Parameter) and self.backing is not None:
            return self.cache.maker(), (self._plain(),)
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if isinstance(self, nn.Parameter) and self.backing is not None:
            return self.cache.maker()(self._plain())
        return copy.deepcopy(self._plain(), memo)

    def _plain(self) -> Tensor:
        """An ordinary tensor on the same memory, up to date until the table next trains."""
        self.cache.write_back()
        data: Tensor = past_cache(Tensor.detach, self)
        return nn.Parameter(data, self.requires_grad) if isinstance(self, nn.Parameter) else data

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        reads_rows = name not in _READ_NO_ROWS
        if name in ("__get__", "__set__", "__delete__"):
            attribute = func.__self__.__name__
            if (name, attribute) == ("__set__", "data"):  # The rows must stay where they are.
                return args[0].detach().copy_(args[1])
            reads_rows = attribute in _ROW_ATTRIBUTES
        if reads_rows:
            return past_cache(_run_coherently, func, name, args, kwargs or {})
        return past_cache(func, *args, **kwargs or {})


def past_cache(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with every CachedTensor acting as the ordinary tensor that backs it."""
    return Tensor.__torch_function__(function, (), args, kwargs)  # type: ignore[no-untyped-call]


def _run_coherently(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, CachedTensor)]
    for operand in operands:
        operand.cache.write_back()
    versions = list(map(version_of, operands))
    result = func(*args, **kwargs)
    for operand, version in zip(operands, versions, strict=True):
        if version_of(operand) != version or name in _GIVE_THE_MEMORY:
            operand.cache.invalidate()
    caches = {operand.untyped_storage().data_ptr(): operand.cache for operand in operands}

    def keep_view_cached(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return tensor
        cache = caches.get(tensor.untyped_storage().data_ptr())
        return tensor if cache is None else CachedTensor.of(tensor, cache, None)

    return result if name == "tolist" else pytree.tree_map_only(Tensor, keep_view_cached, result)
