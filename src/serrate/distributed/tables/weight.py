"""A shard's weight, which refuses to pass for the whole table.

Work value by value is right on a part, and is all that optimizers, averages and checkpoints do.
A product with the table, a choice of rows or a loss summed over them would see this rank's alone.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from serrate.errors import SerrateError
from serrate.torch_private import pytree

# Operators and functions, by name, that take their operand for the whole even with no gradient.
_OF_THE_WHOLE = {
    "t", "T", "mT", "numpy_T", "transpose", "permute", "linear", "matmul", "mm", "addmm", "mv",
    "addmv", "bmm", "einsum", "inner", "tensordot", "cdist", "cosine_similarity", "embedding",
    "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only", "_cdist_forward",
    "_euclidean_dist", "rmatmul", "index", "index_select", "scaled_dot_product_attention",
    "linalg_vecdot",
}  # fmt: skip
# These do too, where they broadcast each row against a batch, as in `x[:, None] * weight`.
_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul"}
_UNGUARDED = {"detach", "data", "grad", "shape", "size"}  # These give ordinary values.


class Part(Tensor):
    """A shard's values, or what was worked out from each of them.

    It has memory of its own. Only operators come here, so a lookup or a step of `serrate.optim`,
    which reads attributes and addresses, pays nothing.
    """

    plain_memory = True

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        plain_args, plain_kwargs = pytree.tree_map_only(Part, _plain, (args, kwargs or {}))
        work = partial(func, *plain_args, **plain_kwargs)
        return _on_parts(func.overloadpacket.__name__, work, Part, (args, kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.detach()})"

    def tolist(self) -> Any:
        return self.detach().tolist()


class ShardWeight(Part, nn.Parameter):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return ShardWeight, (self.detach(), self.requires_grad)

    __deepcopy__ = nn.Parameter.__deepcopy__


torch.serialization.add_safe_globals([ShardWeight])


def guarded(weight: Tensor) -> Tensor:
    """A parameter on the same memory, for a shard to hold."""
    if hasattr(weight, "cache"):
        weight.__class__ = _cached_shard_weight()
    elif not isinstance(weight, ShardWeight):
        return ShardWeight(weight.detach(), weight.requires_grad)
    return weight


@cache
def _cached_shard_weight() -> type[Tensor]:
    from serrate.embedding.cache.tensor import CachedTensor  # It loads Numba.

    class CachedShardWeight(CachedTensor):
        """A weight behind a row cache already sees every function that is called on it."""

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
            if name == "getitem" and isinstance(args[1], Tensor | list):
                name = "index"
            work = partial(super().__torch_function__, func, types, args, kwargs)
            return _on_parts(name, work, cls, (args, kwargs))

    return CachedShardWeight


def _on_parts(name: str, work: Callable[[], Any], kind: type[Tensor], operands: Any) -> Any:
    """Do the work unless it needs the whole table. The matrices that it gives are parts too."""
    if name in _OF_THE_WHOLE:
        raise _needs_the_whole(name)
    result = work()
    if name in _UNGUARDED or name.startswith("new_") or name.endswith("_like"):
        return result

    def kept(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or not tensor.is_floating_point():
            return tensor
        part = next(leaf for leaf in pytree.tree_leaves(operands) if isinstance(leaf, kind))
        in_loss = tensor.shape != part.shape and part.requires_grad and torch.is_grad_enabled()
        if in_loss or (name in _ARITHMETIC and tensor.dim() > 2):
            raise _needs_the_whole(name)
        if hasattr(tensor, "cache"):
            return guarded(tensor)
        return tensor.as_subclass(Part) if type(tensor) is Tensor and tensor.dim() > 1 else tensor

    return pytree.tree_map_only(Tensor, kept, result)


def _needs_the_whole(name: str) -> SerrateError:
    return SerrateError(
        f"{name!r} needs a table's whole weight, and this rank holds one shard of it. Look rows up"
        " through the collection, score them with serrate.embedding.table_softmax_loss or"
        " table_top_k, or shard that table as 'data_parallel'. For a penalty, use the optimizer's"
        " weight_decay; for the shard alone, weight.detach()."
    )


def _plain(part: Part) -> Tensor:
    with torch.inference_mode(part.is_inference()):
        plain = torch.empty(0, dtype=part.dtype, device=part.device)
        return plain.set_(part.untyped_storage(), part.storage_offset(), part.shape, part.stride())
