"""The kernels that parse and encode, which load Numba only when they are first called.

That takes as long as all else in scoring a small file. So within `deferring_numba`, a kernel that
has a plain form runs as that, until the plain forms have done about so much work.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from importlib import import_module
from types import FunctionType
from typing import Any, Self

import numpy as np

_ALLOWANCE = 300_000  # Work is estimated from sizes alone, in units of about a microsecond.
# These allocate nothing, and counting references to their arrays would double their time.
_LEAN: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INLINED: set[object] = set()
_left = 0.0


class Kernel:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self._options = function, options
        self.plain: Callable[..., Any] | None = None

    def or_plainly(
        self, work: Callable[..., float], plain: Callable[..., Any] | None = None
    ) -> Self:
        """Give it a plain form: by default its own text, if that means the same to Python."""
        self._work, self.plain = work, plain or self.function
        return self

    def __call__(self, *arguments: Any) -> Any:
        if _left > 0 and self.plain and affords(self._work(*arguments)):
            with np.errstate(all="ignore"):  # Hashes overflow on purpose.
                return self.plain(*arguments)
        return self.compiled(*arguments)

    @cached_property
    def compiled(self) -> Any:
        from serrate.kernels.caching import cached_jit

        return cached_jit(nogil=True, **self._options)(_for_numba(self.function))


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function, **_LEAN)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels compile it in. To anything else it stays a Python function."""
    _INLINED.add(function)
    return function


def prefetch_item(array: Any, index: Any) -> None:
    """In a kernel, this is `kernels.intrinsics.prefetch_item`."""


@contextmanager
def deferring_numba() -> Iterator[None]:
    global _left
    _left = _ALLOWANCE
    try:
        yield
    finally:
        _left = 0


def affords(work: float) -> bool:
    """Whether to do this work without Numba. Once it is loaded, there is nothing left to spare."""
    global _left
    _left = 0 if "numba" in sys.modules else _left - work
    return _left > 0


def _for_numba(function: Any) -> Any:
    """A copy that sees the compiled forms of what it calls."""
    names = dict(function.__globals__)
    for name in names.keys() & function.__code__.co_names:
        if isinstance(called := names[name], Kernel):
            names[name] = called.compiled
        elif called is prefetch_item:
            names[name] = import_module("serrate.kernels.intrinsics").prefetch_item
        elif isinstance(called, FunctionType) and called in _INLINED:
            names[name] = _compiled_in(called)
    return FunctionType(function.__code__, names)


@cache
def _compiled_in(function: Any) -> Any:
    return import_module("numba").njit(inline="always", **_LEAN)(_for_numba(function))
