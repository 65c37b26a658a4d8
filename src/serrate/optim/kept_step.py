"""The step of many plain tables on a CPU, planned once and kept until something changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import is_, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor

from serrate.embedding.gradient import Record, RowGradient, shares_of
from serrate.embedding.table import Table
from serrate.kernels import host_kernels
from serrate.kernels.memory import Snapshot
from serrate.kernels.request import Debts, Target
from serrate.kernels.rules import Settings

if TYPE_CHECKING:
    from serrate.kernels.cpu.stepping import Update

States = Mapping[Tensor, dict[str, Any]]
_STEP = itemgetter("step")


class Ready(NamedTuple):
    """A step that has been checked, and cannot fail."""

    step: int
    update: Update
    debts: Debts
    weights: list[Tensor]
    states: list[dict[str, Any]]

    def run(self, settings: Settings) -> None:
        self.update.run(self.debts, settings, self.step)
        torch.autograd.graph.increment_version(self.weights)
        for state in self.states:
            state["step"] += 1


class KeptStep:
    """Some of a group's tables, whose step the optimizer has checked in full. The rest of its
    parameters are the `others`."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        pairs: Sequence[tuple[Table, Target]],
        states: States,
        rule: str,
        moments: Sequence[str],
    ) -> None:
        from serrate.kernels.cpu.stepping import Update

        self._tables, self._weights = [t for t, _ in pairs], [t.weight for _, t in pairs]
        taken, own = set(self._weights), [states[weight] for weight in self._weights]
        self._group, self._moments = list(parameters), moments
        self.others = [parameter for parameter in parameters if parameter not in taken]
        step = own[0]["step"] + 1
        self._update = Update([t._replace(seed=t.seed - step) for _, t in pairs], rule)
        self._rounds = any(weight.dtype != torch.float32 for weight in self._weights)
        self._averages = [table.average for table in self._tables]
        self._averaged = list(dict.fromkeys(t for own in filter(None, self._averages) for t in own))
        self._snapshot, self._seeds = Snapshot(self._tensors(own)), self._seeds_of(own)
        self._shapes = [weight.shape for weight in self._weights]
        self._split = any(table.row_sum for table in self._tables)
        # The gradients' shares, their records and those ones' lengths; and the pieces that follow.
        self._shared: tuple[object, list[Record], list[int], Any] = None, [], [], None

    @staticmethod
    def suits(table: Table, target: Target, whole_rows: bool) -> bool:
        if table.maps or table.listeners or not host_kernels(target.weight):
            return False
        from serrate.kernels.cpu.vectors import WIDEST

        return target.weight.shape[1] <= WIDEST and not (whole_rows and table.row_sum)

    def prepare(self, parameters: list[Tensor], states: States, whole_rows: bool) -> Ready | None:
        """None if anything has changed, but for the gradients' values and the settings."""
        weights, tables = self._weights, self._tables
        if not _same(parameters, self._group) or (whole_rows and self._split):
            return None
        averages = [t.average for t in tables if not (t.listeners or t.maps)]
        gradients = [weight.grad for weight in weights if weight.requires_grad]
        if len(gradients) < len(weights) or not _same(averages, self._averages):
            return None
        own = list(map(states.__getitem__, weights))
        try:
            steps, tensors = list(map(_STEP, own)), self._tensors(own)
        except KeyError:
            return None
        if steps.count(steps[0]) < len(steps) or self._seeds_of(own) != self._seeds:
            return None
        debts = self._debts(gradients) if self._snapshot.matches(tensors) else None
        return debts and Ready(steps[0] + 1, self._update, debts, weights, own)

    def _debts(self, gradients: list[Any]) -> Debts | None:
        shares, (known, records, counts, pieces) = shares_of(gradients), self._shared
        if shares == known and [len(record.lookups) for record in records] == counts:
            return Debts(pieces, [lookup for record in records for lookup in record.checked()])
        if set(map(type, gradients)) != {RowGradient}:
            return None
        if [gradient.shape for gradient in gradients] != self._shapes:
            return None
        debts = Debts.of([gradient.pieces() for gradient in gradients])
        self._shared = None, [], [], None
        if None not in shares:
            records = list(dict.fromkeys(cast(tuple[Record, int], share)[0] for share in shares))
            self._shared = shares, records, [len(r.lookups) for r in records], debts.pieces
        return debts

    def _tensors(self, states: list[dict[str, Any]]) -> list[Tensor]:
        moments = [state[name] for name in self._moments for state in states]
        return self._weights + moments + self._averaged

    def _seeds_of(self, states: list[dict[str, Any]]) -> list[int] | None:
        if not self._rounds:
            return None
        return [state.get("seed", t.seed) for state, t in zip(states, self._tables, strict=True)]


def _same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))
