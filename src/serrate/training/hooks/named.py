"""Hooks as a recipe names them."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from serrate.errors import SerrateError
from serrate.models.user_code import load_class
from serrate.training import hooks
from serrate.training.task import Hook


def make_hook(name: str, options: Mapping[str, Any], folder: Path = Path()) -> Hook:
    """Build `TimeLimit` or `time_limit`, `package.module:Class`, or `file.py:Class` in `folder`."""
    built_in = {known.lower(): getattr(hooks, known) for known in hooks.__all__}
    kind: type[Hook] | None = built_in.get(name.replace("_", "").lower())
    if name.rpartition(":")[0]:
        kind = load_class(name, Hook, folder)
    if kind is None:
        raise SerrateError(
            f"there is no hook {name!r}. Choose from {', '.join(hooks.__all__)}, or name your own"
            " as file.py:Class."
        )
    signature = inspect.signature(kind)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise SerrateError(
            f"hook {name!r}: {error}. Its options are {list(signature.parameters)}."
        ) from error
    return kind(**options)
