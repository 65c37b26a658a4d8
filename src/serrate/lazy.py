"""A package's names that load on first use, so that importing it costs neither torch nor Numba."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any


def lazy_getattr(
    package: str, names: Mapping[str, Collection[str]], submodules: Collection[str] = ()
) -> Callable[[str], Any]:
    """The package's `__getattr__`. `names` lists what to take from each of its modules."""
    modules = {name: module for module, taken in names.items() for name in taken}

    def load(name: str) -> Any:
        if name in submodules:
            return import_module(f"{package}.{name}")
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = getattr(import_module(f"{package}.{modules[name]}"), name)
        setattr(sys.modules[package], name, found)
        return found

    return load
