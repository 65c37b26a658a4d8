"""A position in a set of batches, and the random state there, which another process can take up."""

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np
import torch

from serrate.distributed import ranks
from serrate.metrics import Meter

_END = object()


@dataclass
class Stretch:
    """Some of a source's batches, and whether it promises never to refill a buffer."""

    batches: Iterator[Any]
    fresh: bool

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class Feed:
    """One pass at a time over `batches`, handed out in stretches, and the meter that scores them.

    `position` counts the batches that were used, since more than that may have been read. Batches
    with `seek(epoch, batch)` are sent straight there. Others are read again from the start, with
    the random state that the pass began with, so a shuffling DataLoader repeats its order.
    Over several ranks, a pass is as long as the longest rank's.
    """

    def __init__(self, batches: Iterable[Any], meter: Meter) -> None:
        self.batches, self.meter = batches, meter
        self.position = 0
        self.exhausted = False
        self._listed = cast(list[Any], batches) if type(batches) in (list, tuple) else None
        self._iterator: Iterator[Any] | None = None
        self._peeked: list[Any] = []
        self._start: dict[str, Any] | None = None
        try:
            length: int | None = len(batches)  # type: ignore[arg-type]
        except TypeError:  # A DataLoader has __len__ even if its data set has none.
            length = None
        self.lengths = ranks.gather(length)
        self.length: int | None = None if None in self.lengths else max(self.lengths)

    def take(self, epoch: int, count: int | None) -> Iterable[Any]:
        """The next `count` batches, or all that are left."""
        if self._listed is not None:  # The pipeline needs no thread for a list.
            return self._listed[self.position : None if count is None else self.position + count]
        if self._iterator is None:
            self._open(epoch)
        return Stretch(islice(self._rest(), count), getattr(self.batches, "fresh", False))

    def look_ahead(self) -> None:
        """Find out whether the pass is over, once every batch that was taken has been used."""
        over = self._peek() if self._listed is None else self.position >= len(self._listed)
        self.exhausted = all(ranks.gather(over))

    def rewind(self) -> None:
        self.close()
        self.position, self.exhausted, self._start = 0, False, None

    def close(self) -> None:
        self._iterator, self._peeked = None, []

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "exhausted": self.exhausted,
            "start": self._start,
            "generators": self._generator_states(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.close()
        self.position, self.exhausted = state["position"], state["exhausted"]
        self._start = state["start"]
        self._set_generators(state["generators"])

    def _peek(self) -> bool:
        """Read the next batch now, and say whether there is none."""
        self._peeked = [self._next()]
        return self._peeked[0] is _END

    def _rest(self) -> Iterator[Any]:
        while (batch := self._next()) is not _END:
            yield batch

    def _next(self) -> Any:
        assert self._iterator is not None
        return self._peeked.pop() if self._peeked else next(self._iterator, _END)

    def _open(self, epoch: int) -> None:
        if seek := getattr(self.batches, "seek", None):
            seek(epoch, self.position)
            self._iterator = iter(self.batches)
            return
        if set_epoch := getattr(getattr(self.batches, "sampler", None), "set_epoch", None):
            set_epoch(epoch)
        if self._start is None:
            self._start = random_state() | {"generators": self._generator_states()}
            self._iterator = iter(self.batches)
            self._peek()  # A sampler draws its order now, and not on the loading thread.
            return
        now = random_state()
        set_random_state(self._start)
        self._set_generators(self._start["generators"])
        self._iterator = islice(self.batches, self.position, None)
        self._peek()
        set_random_state(now)

    def _generators(self) -> list[torch.Generator]:
        owners = self.batches, getattr(self.batches, "sampler", None)
        found = (getattr(owner, "generator", None) for owner in owners)
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators()]

    def _set_generators(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(state)


def random_state() -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
