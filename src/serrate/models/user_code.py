"""Classes that a recipe names as `file.py:Class` or `package.module:Class`."""

import importlib
import importlib.util
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from serrate.errors import SerrateError

Base = TypeVar("Base")


def load_class(name: str, base: type[Base], folder: Path = Path()) -> type[Base]:
    """Import a subclass of `base`, which runs its module. A file is looked for in `folder`."""
    source, _, class_name = name.rpartition(":")
    try:
        is_file = source.endswith(".py")
        module = _run_file(folder / source) if is_file else importlib.import_module(source)
    except (ImportError, FileNotFoundError, SyntaxError) as error:
        raise SerrateError(f"cannot load {name!r}: {error}. Check its path and code.") from error
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise SerrateError(
            f"{source} has no subclass of {base.__name__} named {class_name!r}. Check the name."
        )
    return found


def _run_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called, say, `torch.py` shadows nothing.
    location = importlib.util.spec_from_file_location(f"serrate_user_{uuid.uuid4().hex}", path)
    assert location and location.loader
    module = sys.modules[location.name] = importlib.util.module_from_spec(location)
    location.loader.exec_module(module)
    return module
