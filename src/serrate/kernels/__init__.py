"""Lookups and row updates for many tables at once, with a back end for each kind of device.

Neither this file nor `intrinsics` imports torch, so code that only reads files can use them.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from serrate.kernels.request import Request, Target
    from serrate.kernels.rules import Dense, Settings

CACHE_LINE = 64


class Backend(Protocol):
    """What `reference`, `cpu` and `cuda` each offer. Nothing here involves autograd.

    Callers have checked types, shapes and devices. Sums run in a fixed order, so results repeat.
    """

    def lookup(self, tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
        """Pool each bag's rows into a float32 tensor of `layout.shape`.

        An id outside its table reads as a row of zeros. It is counted into `skipped` (an int64
        scalar) if that is given, and is otherwise an error, as broken offsets always are.
        """

    def id_weight_gradient(
        self, tables: Sequence[Tensor], request: Request, gradient: Tensor
    ) -> Tensor:
        """The gradient of `request.weights`: zero for ids that no slot read."""

    def touched_rows(self, targets: Sequence[Target]) -> list[Tensor]:
        """For each target, the distinct rows that its gradient touches, in rising order."""

    def sum_rows(self, targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
        """For each target, its touched rows and the float32 sum of each one's gradients.

        To spare the host a wait, a back end may pad the result with row -1 and zeros.
        """

    def update(self, targets: Sequence[Target], rule: str, settings: Settings) -> None:
        """Apply `RULES[rule]` once to each touched row, with the sum of its gradients."""

    def update_dense(self, parameters: Sequence[Dense], rule: str, settings: Settings) -> None:
        """Apply `RULES[rule]` to every element."""


@cache
def backend_for(device: torch.device) -> Backend:
    from serrate.kernels.devices import has_triton

    name = "reference"
    if device.type == "cpu" or (device.type == "cuda" and has_triton()):
        name = device.type
    backend: Backend = import_module(f"serrate.kernels.{name}")
    return backend


def host_kernels(tensor: Tensor) -> Any:
    """`kernels.cpu`, which offers more than a `Backend`, if it is this tensor's; or else None."""
    backend = backend_for(tensor.device) if tensor.is_cpu else None
    return backend if hasattr(backend, "Reader") else None


def raise_faults() -> None:
    """Wait for the cards, and raise any bad id or offset that a kernel has noted there."""
    if cuda := sys.modules.get("serrate.kernels.cuda"):
        cuda.raise_faults()
