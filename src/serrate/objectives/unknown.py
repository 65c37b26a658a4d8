"""Counts of the values that a model has no row for, which a route gives if a server listens."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Tally = list[tuple[str, int, int]]  # a feature, its unknown values, and all its values

TALLY = ContextVar[Tally | None]("tally", default=None)


@contextmanager
def tallying() -> Iterator[Tally]:
    tally: Tally = []
    token = TALLY.set(tally)
    try:
        yield tally
    finally:
        TALLY.reset(token)


def count_unknown(feature: str, unknown: int, values: int) -> None:
    if (tally := TALLY.get()) is not None:
        tally.append((feature, unknown, values))
