"""What a collection keeps from one lookup to the next, so that a table costs Python little.

Nothing kept is trusted. Each use first sees that the weights are still as they were, and whatever
is out of the ordinary takes the general path.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from serrate.embedding.gradient import MOST_PIECES, Record, RowGradient, shares_of
from serrate.kernels.faults import check_tables
from serrate.kernels.memory import Snapshot
from serrate.kernels.request import Request
from serrate.torch_private import has_hooks, in_plain_backward, version_of

if TYPE_CHECKING:
    from serrate.embedding.table import Table
    from serrate.kernels.cpu.pooling import Reader

_GRAD, _TRAINS = attrgetter("grad"), attrgetter("requires_grad")
_WATCHING: WeakSet[Plan] = WeakSet()
_LOCK = threading.RLock()


class Plan:
    """For some tables on a CPU: their checked addresses, and a short way into their `.grad`.

    To hand the engine a gradient costs a table three times what the engine's visit to it does. So
    where the engine would do nothing but put it in `.grad`, `deposit` does that, and the engine
    gets None. The edges to the weights are there all the same, for every other use of autograd.
    """

    def __init__(self) -> None:
        self._checked: tuple[Snapshot, object, Reader] | None = None
        self.leaves: Leaves | None = None

    def reader(self, weights: Sequence[Tensor], request: Request) -> Reader:
        checked, forms = self._checked, request.layout.forms
        if checked is None or checked[1] != forms or not checked[0].matches(weights):
            from serrate.kernels.cpu.pooling import Reader

            if self.leaves and self.leaves.resized():
                let_go_of_weights()  # A node that is kept would go on expecting the old shape.
            check_tables(weights, request)
            reader = Reader(weights)
            self._checked = checked = Snapshot(weights), forms, reader
        return checked[2]

    def deposit(self, node: Any, request: Request, gradient: Tensor) -> bool:
        """Within a lookup's backward pass, add to each `.grad`; or else do nothing, and say so."""
        if not in_plain_backward(node) or torch.is_anomaly_enabled():
            return False
        with _LOCK:
            leaves, edges = self.leaves, node.next_functions[-len(node.weights) :]
            if leaves is None or leaves.edges != edges:
                self.leaves = leaves = Leaves.of(edges, node.tables, node.weights)
                _WATCHING.add(self)
            if leaves is None or _hooks_of(node.register_hook):
                return False
            return leaves.add((request, gradient, version_of(gradient)))


class Leaves:
    """The weights that a lookup trains, the engine's nodes for them, and their gradients."""

    def __init__(self, edges: Any, places: list[int], weights: list[Tensor]) -> None:
        self.edges, self._places, self._weights = edges, places, weights
        self._record, self._free = Record(), [0]
        self._shapes = [weight.shape for weight in weights]
        self._thread: int | None = threading.get_ident()
        nodes = [node for node, _ in edges if node is not None]
        self._hooks = [
            _hooks_of(add) for n in nodes for add in (n.register_prehook, n.register_hook)
        ]

    def __del__(self) -> None:
        self._record.close()

    @staticmethod
    def of(edges: Any, tables: Sequence[Table], weights: Sequence[Tensor]) -> Leaves | None:
        """None unless each weight that trains is a parameter of its own, under `serrate.optim`."""
        nodes = [node for node, _ in edges]
        places = [place for place, node in enumerate(nodes) if node is not None]
        for place in places:
            table, weight = tables[place], weights[place]
            ordinary = type(weight) is nn.Parameter and table.owned and not table.shard_sum
            if not ordinary or getattr(nodes[place], "variable", None) is not weight:
                return None
        trained = [weights[place] for place in places]
        return Leaves(edges, places, trained) if len(set(trained)) == len(places) > 0 else None

    def resized(self) -> bool:
        return [weight.shape for weight in self._weights] != self._shapes

    def retire(self) -> None:
        """Free the last step's ids and gradient, unless someone still has a use for them."""
        with _LOCK:
            if self._record.lookups and self._is_free():
                self._record.lookups = []

    def add(self, lookup: tuple[Request, Tensor, int]) -> bool:
        weights, record = self._weights, self._record
        if self._thread != threading.get_ident():  # The engine's own lock must order the threads.
            self._thread = None
            return False
        if any(self._hooks) or has_hooks(weights) or not all(map(_TRAINS, weights)):
            return False
        held = list(map(_GRAD, weights))
        if set(map(type, held)) == {type(None)}:
            return self._start(lookup)
        if shares_of(held) != record.shares or len(record.lookups) >= MOST_PIECES:
            return False
        record.lookups = [*record.lookups, lookup]
        return True

    def _start(self, lookup: tuple[Request, Tensor, int]) -> bool:
        """The last step's gradients serve again, if nobody could tell."""
        if fresh := not self._is_free():
            self._record.close()
            self._record = RowGradient.sharing(self._weights, self._places)
            self._free = self._references()
        try:
            deque(map(setattr, self._weights, repeat("grad"), self._record.gradients), 0)
        except RuntimeError:  # A weight has taken another shape or type.
            deque(map(setattr, self._weights, repeat("grad"), repeat(None)), 0)
            self._free = [0]
            return False
        if fresh and self._references() == self._free:  # Before torch 2.10, `.grad` does not count.
            self._free = [0]
        self._record.lookups = [lookup]
        return True

    def _is_free(self) -> bool:
        record = self._record
        return self._references() == self._free and shares_of(record.gradients) == record.shares

    def _references(self) -> list[int]:
        return list(map(sys.getrefcount, self._record.gradients))


def let_go_of_weights() -> None:
    """Have every plan drop its leaves. The next backward pass takes them anew."""
    with _LOCK:
        for plan in list(_WATCHING):
            plan.leaves = None


def _hooks_of(register: Callable[[Any], Any]) -> dict[int, Any]:
    """The dictionary in which a node keeps all its hooks of one kind, now and later."""
    handle = register(print)
    hooks: dict[int, Any] = handle.hooks_dict_ref()
    handle.remove()
    return hooks
