"""From files and records to batches: read, infer roles, encode, cache and load.

Names load on first use, so that a server, which needs the encoder alone, loads no file readers.
"""

from typing import TYPE_CHECKING

from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.data.encoder import Encoder
    from serrate.data.preparation import prepare
    from serrate.data.settings import DataSettings, FeatureSettings

__all__ = ["DataSettings", "Encoder", "FeatureSettings", "prepare"]

__getattr__ = lazy_getattr(
    __name__,
    {
        "encoder": ["Encoder"],
        "preparation": ["prepare"],
        "settings": ["DataSettings", "FeatureSettings"],
    },
)
