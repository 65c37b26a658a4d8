"""Numba's cache on disk, such that an edit to any source of a function compiles it anew.

Numba watches only a function's own file, and not those of the functions and constants that it
compiles in. So all that Serrate caches goes through here, and is named after all its sources.
"""

import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (serrate[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit`."""
    return lambda function: numba.njit(cache=True, **options)(_named(function))


def cached_cfunc(signature: str, function: Callable[..., Any], *variant: object) -> Any:
    """`variant` must tell apart every closure made from the same text."""
    return numba.cfunc(signature, cache=True, error_model="numpy")(_named(function, *variant))


def _named(function: Any, *variant: object) -> Any:
    # A cache file each: processes that add variants to one shared index can mix them up.
    edition = _edition(Path(function.__code__.co_filename))
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant, edition)))
    return function


@cache
def _edition(file: Path) -> int:
    """A checksum of the file, and of all in Serrate that it imports, directly or not."""
    files = [file]
    for source in files:
        files += [other for other in _read(source)[1] if other not in files]
    return zlib.crc32(repr([_read(source)[0] for source in files]).encode())


@cache
def _read(file: Path) -> tuple[int, list[Path]]:
    """A file's checksum, and the files that it imports at its top level."""
    text, imported = file.read_text("utf-8"), []
    for module, names in _IMPORT.findall(text):
        path = _ROOT.joinpath(*module.split("."))
        imported += [path, *(path / name for name in re.findall(r"\w+", names) if path.is_dir())]
    files = (
        path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in imported
    )
    return zlib.crc32(text.encode()), list(dict.fromkeys(filter(Path.is_file, files)))
