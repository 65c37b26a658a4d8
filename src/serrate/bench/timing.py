"""Time contenders in alternating rounds, so that a machine's drift falls on all of them alike."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

Step = Callable[[int], object]
"""One unit of work. It is given the number of the call, from which to pick its request."""


@dataclass(frozen=True)
class Timing:
    """The seconds that each call took."""

    seconds: tuple[float, ...]

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.seconds, percent))

    @property
    def median(self) -> float:
        return self.percentile(50)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        return (self.percentile(75) - self.percentile(25)) / self.median


def race(
    steps: Mapping[str, Step],
    *,
    rounds: int = 5,
    calls: int = 6,
    warmup: int = 2,
    device: torch.device | str = "cpu",
) -> dict[str, Timing]:
    """Give each step `warmup` untimed calls, then `rounds` turns of `calls` timed ones.

    Every step sees the same call numbers in the same order, and the turns rotate, so that no step
    always inherits the same rival's caches.
    """
    names = list(steps)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for step in steps.values():
        for call in range(warmup):
            step(call)
    with _collector_off():
        for turn in range(rounds):
            first, shift = warmup + turn * calls, turn % len(names)
            for name in names[shift:] + names[:shift]:
                seconds[name] += _timed(steps[name], range(first, first + calls), device)
    return {name: Timing(tuple(taken)) for name, taken in seconds.items()}


def measure(
    step: Step, *, calls: int = 10, warmup: int = 1, device: torch.device | str = "cpu"
) -> Timing:
    """Time one step that has no rival."""
    return race({"": step}, rounds=1, calls=calls, warmup=warmup, device=device)[""]


def _timed(step: Step, calls: range, device: torch.device | str) -> list[float]:
    if torch.device(device).type == "cuda":
        return _timed_on_card(step, calls, device)
    wait = torch.get_device_module(device).synchronize
    seconds = []
    wait()
    for call in calls:
        start = time.perf_counter()
        step(call)
        wait()
        seconds.append(time.perf_counter() - start)
    return seconds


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
