"""Tensors on disk, in one layout for one process or many.

Names load on first use, so that reading an encoder's arrays costs no torch.
"""

from typing import TYPE_CHECKING

from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.checkpoint.state import load_state, save_state

__all__ = ["load_state", "save_state"]
__getattr__ = lazy_getattr(__name__, {"state": __all__})
