"""Tensors on disk, in one layout for one process or many.

Names load on first use, so that reading an encoder's arrays costs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serrate.checkpoint.state import load_state, save_state

__all__ = ["load_state", "save_state"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'serrate.checkpoint' has no attribute {name!r}")
    return getattr(import_module("serrate.checkpoint.state"), name)
