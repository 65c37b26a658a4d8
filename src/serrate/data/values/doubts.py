"""Values that can be encoded, and yet are probably mistakes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_heard = ContextVar[list[str] | None]("doubts", default=None)


def doubt(text: str) -> None:
    """Tell whoever is `hearing`, or else warn. Quote no value, so that repeats count as one."""
    heard = _heard.get()
    if heard is None:
        warnings.warn(text, stacklevel=1)
    elif text not in heard:
        heard.append(text)


@contextmanager
def hearing() -> Iterator[list[str]]:
    """Collect this thread's doubts, for a run's summary or a server's reply."""
    heard: list[str] = []
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)
