"""Where an id's row is: the one interface of dynamic ids and the row cache.

    id --IdMap--> row of the weight --Cache--> slot on the compute device

A table's `maps` are those of the two that it has, in that order. Gradients and listeners speak of
the weight's rows, so an id's row is settled by its lookup, while a slot is found anew for a kernel.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from serrate.kernels.memory import allocate
from serrate.kernels.request import Target

if TYPE_CHECKING:
    from serrate.kernels.cpu.maps.index import Index

# Held while a map changes, as any lookup may make it do. Two threads at once would break its index.
MAPS_LOCK = threading.RLock()


class RowMap:
    """Finds rows, and the tensors that hold them. This base is a plain table's: id `i` is row `i`.

    A table asks its last map for values, and hands every step to each of its maps.
    """

    def index(self) -> Index | None:
        """What the kernels search, up to date."""
        return None

    def find(self, ids: Tensor) -> Tensor:
        """Each id's row, or -1. It changes nothing."""
        index = self.index()
        return ids if index is None else index.find(ids)

    def compute_device(self, weight: Tensor) -> torch.device:
        return weight.device

    def readable(self, weight: Tensor) -> Tensor:
        """The tensor that this map's rows index."""
        return weight

    def read_rows(self, weight: Tensor, rows: Tensor) -> Tensor:
        return weight.detach()[rows]

    def writable(
        self, weight: Tensor, state: dict[str, Any], rows: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """The tensors to write for these rows of the weight and of its state, and where in them."""
        return [weight, *row_tensors(state).values()], rows

    def zero_state(self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return allocate(shape, dtype, weight.device).zero_()

    def begin_step(self, weight: Tensor, state: dict[str, Any]) -> Tensor:
        """Do all that may fail before a step. Gives the weight for its `Target`."""
        return weight

    def localize(self, target: Target) -> Target:
        """The same update, made to the tensors that the kernels work on."""
        return target


PLAIN = RowMap()


def row_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """The part of a weight's optimizer state that has an entry for each row."""
    return {name: part for name, part in state.items() if isinstance(part, Tensor) and part.ndim}
