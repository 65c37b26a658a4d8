"""From files and records to batches: read, infer roles, encode, cache and load.

Names load on first use, so that a server, which needs the encoder alone, loads no file readers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serrate.data.encoder import Encoder
    from serrate.data.preparation import prepare
    from serrate.data.settings import DataSettings, FeatureSettings

_HOMES = {
    "DataSettings": "settings",
    "Encoder": "encoder",
    "FeatureSettings": "settings",
    "prepare": "preparation",
}

__all__ = ["DataSettings", "Encoder", "FeatureSettings", "prepare"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'serrate.data' has no attribute {name!r}")
    return getattr(import_module(f"serrate.data.{_HOMES[name]}"), name)
