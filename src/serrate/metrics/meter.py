"""What the Trainer asks of anything that measures a model's outputs."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Meter(ABC):
    """Gathers outputs batch by batch, and answers for all of them at once."""

    notes: list[str]
    """From the last `compute`: why a value is NaN, and what was left out."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every batch."""

    @abstractmethod
    def update(self, output: Any) -> None:
        """Count one batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Everything counted so far, as numbers, arrays, lists and dicts."""

    @abstractmethod
    def add_state(self, state: Mapping[str, Any]) -> None:
        """Count the batches in another meter's `state_dict` too."""

    @abstractmethod
    def results(self) -> tuple[dict[str, float], list[str]]:
        """The values by name, and the notes."""

    def compute(self, *, quiet: bool = False) -> dict[str, float]:
        """The values by name. Unless `quiet`, a NaN comes with a warning that says why."""
        values, self.notes = self.results()
        if not quiet and any(map(math.isnan, values.values())):
            warnings.warn(" ".join(self.notes), RuntimeWarning, stacklevel=2)
        return values

    def merge_ranks(self) -> None:
        """Hold the batches of all ranks. Every rank calls this once, after its last `update`."""
        if dist.is_initialized():
            states: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(states, self.state_dict())
            self.reset()
            for state in states:
                self.add_state(state)


class Means(Meter):
    """Metrics of your own, each a function from the model's output to one value a row.

    >>> Means(accuracy=lambda output: output["logits"].argmax(1) == output["labels"])
    """

    def __init__(self, **functions: Callable[[Any], Tensor]) -> None:
        self.functions = functions
        self.reset()

    def reset(self) -> None:
        self.notes = []
        self._sums = dict.fromkeys(self.functions, 0.0)
        self._counts = dict.fromkeys(self.functions, 0)

    def update(self, output: Any) -> None:
        for name, function in self.functions.items():
            values = function(output).detach()
            self._sums[name] += values.cpu().sum(dtype=torch.float64).item()
            self._counts[name] += values.numel()

    def state_dict(self) -> dict[str, Any]:
        return {"sums": dict(self._sums), "counts": dict(self._counts)}

    def add_state(self, state: Mapping[str, Any]) -> None:
        for name in self.functions:
            self._sums[name] += state["sums"][name]
            self._counts[name] += state["counts"][name]

    def results(self) -> tuple[dict[str, float], list[str]]:
        counts = self._counts
        values = {name: total / (counts[name] or math.nan) for name, total in self._sums.items()}
        return values, [f"{name} is NaN: there are no rows." for name in counts if not counts[name]]
