"""Every private name of torch's that Serrate uses. Any release may change one, so each has a test.

Add a name only where torch has no public way to do the job.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import repeat
from operator import attrgetter
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["default_collate_fn_map", "pytree"]

Subclass = TypeVar("Subclass", bound=Tensor)

# How often a tensor has been edited in place. One made under `inference_mode` keeps no count.
version_of: Callable[[Tensor], int] = attrgetter("_version")

# The operator with which `GradScaler` unscales a list of gradients.
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def inductor() -> Any:
    """AOTInductor's documented entry points have no public path. Importing them takes seconds."""
    import torch._inductor.exc

    return torch._inductor


def wrapper_subclass(
    cls: type[Subclass], shape: torch.Size, like: Tensor, refuse_address: bool = False
) -> Subclass:
    """A tensor with no memory, whose operators all go to `cls.__torch_dispatch__`.

    With `refuse_address`, code that takes its address raises, where it would get a null pointer.
    """
    # Keywords would cost a third more, for each table at each step.
    wrapper = Tensor._make_wrapper_subclass(
        cls, shape, None, None, None, like.dtype, torch.strided, like.device
    )
    if refuse_address:
        torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def before_data_is_set(callback: Callable[[Tensor, Tensor], None]) -> None:
    """Have `target.data = source` call this first, if either is a wrapper subclass.

    The assignment copies a wrapper's null pointer, and runs no operator but this check of types.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> Any:
        callback(target, source)
        plainly: Any = Tensor.__torch_function__  # past a subclass's own
        return plainly(check.decompose, (), (target, source))

    torch.library.impl(check.name(), "PythonTLSSnapshot", kernel)


_own_hooks = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


def has_hooks(watched: nn.Module | torch.optim.Optimizer | list[Tensor]) -> bool:
    """Whether a hook would run in a module's call, an optimizer's step, or leaves' backward."""
    if isinstance(watched, list):
        return any([t._backward_hooks or t._post_accumulate_grad_hooks for t in watched])  # noqa: C419
    if isinstance(watched, nn.Module):
        return bool(_has_any_global_hook() or any(_own_hooks(watched)))
    own = watched._optimizer_step_pre_hooks or watched._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


class SelfConverting(nn.Module):
    """A module that has a say in what `to`, `half`, `to_empty` and the like do to its tensors."""

    @staticmethod
    def tensors_named(name: str, modules: Sequence[nn.Module]) -> list[Tensor]:
        """`getattr(module, name)` for each, in a tenth of the time."""
        if not any(map(hasattr, set(map(type, modules)), repeat(name))):
            try:
                return [(module._parameters or module._buffers)[name] for module in modules]  # type: ignore[misc]
            except KeyError:
                pass
        return [getattr(module, name) for module in modules]

    def convert(self, conversion: Callable[[Tensor], Tensor]) -> bool:
        """Do the conversion and give True, or give False and leave it to torch."""
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self.convert(fn):
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self


def operators_are_intercepted() -> bool:
    """Whether a transform of `torch.func` or a dispatch mode expects to see every operator."""
    return torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0


def after_backward(callback: Callable[[], None]) -> None:
    """Call this within a backward pass, to have `callback` run when all its gradients are in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_plain_backward(node: object) -> bool:
    """Whether the engine is running this node, in a pass with no inputs, which fills `.grad`."""
    return torch._C._current_autograd_node() is node and torch.autograd._is_checkpoint_valid()


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def timeout_of(group: Any) -> timedelta:
    """How long a process group waits for a stalled rank."""
    device = torch.device(torch.distributed.get_backend_config(group).partition(":")[0])
    limit: timedelta = group._get_backend(device).options._timeout
    return limit


def sharded_tensors() -> tuple[Any, Callable[..., Any]]:
    """The module of `ShardedTensor`, which TorchRec's users test values against; and the one way
    to make such a tensor without the other ranks, from local shards and global metadata."""
    from torch.distributed._shard import sharded_tensor as module

    return module, module.api.ShardedTensor._init_from_local_shards_and_global_metadata
