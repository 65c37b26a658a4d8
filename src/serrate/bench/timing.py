"""See that contenders agree, then time them in turns, so that drift falls on all of them alike."""

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.testing import assert_same_weights

K = TypeVar("K")
T = TypeVar("T")
Step = Callable[[int], object]
"""One unit of work. It is given the number of the call, from which to pick its request."""


@dataclass(frozen=True)
class Timing:
    """The seconds that each call took."""

    seconds: Sequence[float]

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.seconds, percent))

    @property
    def median(self) -> float:
        return self.percentile(50)

    def per(self, steps: int) -> "Timing":
        """Of one step, where each call took several."""
        return Timing([seconds / steps for seconds in self.seconds])

    def figures(self, heading: str = "median ms") -> dict[str, float]:
        """The median, and the interquartile range as a share of it."""
        spread = (self.percentile(75) - self.percentile(25)) / self.median
        return {heading: self.median * 1e3, "spread %": spread * 100}


def check_agreement(
    results: Mapping[str, Mapping[str, Tensor]], *, rtol: float, atol: float
) -> None:
    """Each contender's named tensors must be close to those of the first."""
    first, *others = results
    for name in others:
        try:
            assert_same_weights(results[name], results[first], rtol=rtol, atol=atol)
        except AssertionError as difference:
            raise disagreement(name, first, str(difference)) from None


def disagreement(contender: str, reference: str, difference: str) -> SerrateError:
    return SerrateError(f"{contender} differs from {reference}, so was not timed: {difference}.")


def take_turns(
    contenders: Iterable[K], turn: Callable[[K, int], Iterable[T]], rounds: int
) -> dict[K, list[T]]:
    """Gather what `turn(contender, round)` measures.

    The order rotates, so that no contender always inherits the same rival's caches.
    """
    results: dict[K, list[T]] = {contender: [] for contender in contenders}
    order = list(results)
    for number in range(rounds):
        for contender in order:
            results[contender] += turn(contender, number)
        order.append(order.pop(0))
    return results


def race(
    steps: Mapping[str, Step],
    *,
    rounds: int = 5,
    calls: int = 6,
    warmup: int = 2,
    device: torch.device | str = "cpu",
) -> dict[str, Timing]:
    """Give each step `warmup` untimed calls, then `rounds` turns of `calls` timed ones.

    Every step sees the same call numbers in the same order.
    """

    def turn(name: str, number: int) -> list[float]:
        numbers = range(warmup + number * calls, warmup + (number + 1) * calls)
        if torch.device(device).type == "cuda":
            return _timed_on_card(steps[name], numbers, device)
        return [stopwatch(steps[name], call, device) for call in numbers]

    for step in steps.values():
        for call in range(warmup):
            step(call)
    with _collector_off():
        return {name: Timing(taken) for name, taken in take_turns(steps, turn, rounds).items()}


def measure(
    step: Step, *, calls: int = 10, warmup: int = 1, device: torch.device | str = "cpu"
) -> Timing:
    """Time one step that has no rival."""
    return race({"": step}, rounds=1, calls=calls, warmup=warmup, device=device)[""]


def stopwatch(step: Step, call: int, device: torch.device | str) -> float:
    """The seconds of one call by the host's clock, from an idle device to an idle device."""
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    step(call)
    wait()
    return time.perf_counter() - start


def _timed_on_card(step: Step, calls: range, device: torch.device | str) -> list[float]:
    """The host runs ahead, as it does in training; where it cannot keep up, the gaps count."""
    stream = torch.cuda.current_stream(device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    torch.cuda.synchronize(device)
    marks[0].record(stream)
    for call, mark in zip(calls, marks[1:], strict=True):
        step(call)
        mark.record(stream)
    torch.cuda.synchronize(device)
    return [marks[i].elapsed_time(marks[i + 1]) / 1e3 for i in range(len(calls))]


@contextmanager
def _collector_off() -> Iterator[None]:
    """A full collection takes longer than many steps, and would land on one of them by chance."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
