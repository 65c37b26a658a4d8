"""The libraries that Serrate is measured against, each in a module named as in `--against`.

A module gives its library's form of each piece of work, starting from our weights: `tables` and
`quantized` return a `Contender`, and `learner` yields a `Learner`. Everything that a data loader
could prepare (offsets, the peer's own types) is prepared untimed.
"""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class Unable(Exception):
    """A peer is not installed, or does not do this work."""


def load_peer(name: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        raise Unable(f"{error.name} is not installed") from error


def need_multiples(widths: Iterable[int], multiple: int) -> None:
    if any(width % multiple for width in widths):
        raise Unable(f"it takes only widths that are multiples of {multiple}")
