"""Every private name of torch's that Serrate uses. Any release may change one, so each has a test.

Add a name only where torch has no public way to do the job.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["default_collate_fn_map", "pytree"]

Subclass = TypeVar("Subclass", bound=Tensor)

# How often a tensor has been edited in place. One made under `inference_mode` keeps no count.
version_of: Callable[[Tensor], int] = attrgetter("_version")

# Asserts a fact about sizes that a traced graph may then rely on.
check_sizes: Callable[[Any], None] = torch._check


def wrapper_subclass(cls: type[Subclass], shape: torch.Size, like: Tensor) -> Subclass:
    """A tensor with no memory, whose operators all go to `cls.__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


_own_hooks = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook, of its own or of all modules."""
    return bool(_has_any_global_hook() or any(_own_hooks(module)))
