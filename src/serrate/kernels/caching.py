"""Numba's cache on disk, such that an edit to any source of a function compiles it anew.

Numba watches only a function's own file, and not those of the functions and constants that it
compiles in. So all that Serrate caches goes through here, and is named after all its sources.
Numba also passes over a folder that is read-only, and fails if all are. Here such a folder is read.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, ccallback, sigutils
from numba.core.runtime import rtsys

from serrate.storage import cache_home, is_writable, temporary_home

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (serrate[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit`."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(_named(function))
        dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


def cached_cfunc(signature: Any, function: Callable[..., Any], *variant: object) -> Any:
    """`variant` must tell apart every closure made from the same text."""
    types = sigutils.normalize_signature(signature)
    named = _named(function, *variant)
    compiled: Any = ccallback.CFunc(named, types, {}, {"error_model": "numpy"})
    compiled._cache = _Cache(function)
    compiled.compile()
    return compiled


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """NUMBA_CACHE_DIR, or else beside the source, whether or not it can be written to."""

    def __init__(self, function: Any, file: str) -> None:
        super().__init__(function, file)
        if not numba.config.CACHE_DIR:
            self._cache_path = str(Path(file).with_name("__pycache__"))

    @classmethod
    def from_function(cls, function: Any, file: str) -> "_Locator":
        return cls(function, file)

    def ensure_cache_path(self) -> None:
        pass


class _Files:
    """One function's files: read from each folder up to the first that takes new ones."""

    def __init__(self, first: Path, name: str) -> None:
        self._first, self._name = first, name

    def load(self, key: object) -> Any:
        for folder in self._folders():
            with suppress(OSError):
                if (code := self._in(folder).load(key)) is not None:
                    return code
            if is_writable(folder):
                break
        return None

    def save(self, key: object, code: object) -> None:
        if folder := next(filter(is_writable, self._folders()), None):
            with suppress(OSError):  # A full disk costs only the next start's time.
                folder.mkdir(parents=True, exist_ok=True)
                self._in(folder).save(key, code)

    def _folders(self) -> Iterator[Path]:
        yield self._first
        for home in (cache_home, temporary_home):
            with suppress(OSError):
                yield home() / "kernels"

    def _in(self, folder: Path) -> Any:
        # No stamp: the name follows the sources, while building an image changes their times.
        return caching.IndexDataCacheFile(str(folder), self._name, source_stamp=None)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl: Any
    _load_overload: Any

    class _impl_class(caching.CompileResultCacheImpl):  # type: ignore[misc]
        _locator_classes = (_Locator,)

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path), self._impl.filename_base)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, SciPy too, which takes 0.4 s."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)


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
    if file == Path(__file__):  # Nothing of it, nor of what it imports, is compiled in.
        return 0, []
    text, imported = file.read_text("utf-8"), []
    for module, names in _IMPORT.findall(text):
        path = _ROOT.joinpath(*module.split("."))
        imported += [path, *(path / name for name in re.findall(r"\w+", names) if path.is_dir())]
    files = (
        path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in imported
    )
    return zlib.crc32(text.encode()), list(dict.fromkeys(filter(Path.is_file, files)))
