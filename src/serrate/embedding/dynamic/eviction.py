"""Resetting the row of an evicted id: nothing of that id may pass to the next."""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from serrate.embedding.dynamic.id_map import IdMap
from serrate.embedding.gradient import RowGradient, as_row_gradient
from serrate.embedding.table import Table
from serrate.kernels.cpu.maps.index import Moves
from serrate.kernels.cpu.maps.rows import Fill, Records, can_fill, fill_rows, renumbered
from serrate.kernels.request import Request


class PendingLookup(Protocol):
    """A lookup whose backward pass is still to come."""

    tables: Sequence[Table]
    request: Request


PENDING_LOOKUPS: weakref.WeakSet[PendingLookup] = weakref.WeakSet()
# Masks of the evicted rows whose state is held by an optimizer that is not ours.
_UNRESET: weakref.WeakKeyDictionary[Table, Tensor] = weakref.WeakKeyDictionary()


def reset_evicted(
    tables: Sequence[Table], weights: Sequence[Tensor], moved: Sequence[Moves]
) -> None:
    """Give evicted rows fresh weights and state, and drop the gradients owed to their old ids."""
    fills, reset, pending = [], [], list(PENDING_LOOKUPS)
    for number, whole, evicted, _ in moved:
        table, weight = tables[number], weights[number]
        id_map, (first_row, column), size = table.id_map, table.origin, table.config.num_embeddings
        assert id_map
        id_map.evictions += 1
        records = whole = whole if evicted == len(whole) else whole[whole[:, 3] != 0]
        mine: Any = slice(None)
        if size != id_map.config.num_embeddings:
            mine = np.flatnonzero((whole[:, 0] >= first_row) & (whole[:, 0] < first_row + size))
            records = whole[mine] - np.array([first_row, 0, 0, 0])
        if weight.grad is not None or pending or table.listeners or not table.owned:
            _release(table, _rows(table, records), pending)
        reset.append((table, weight, records))
        state = table.row_state().values()
        if table.cache is None and id_map.config.init_fn is None and can_fill(weight, state):
            fills.append(Fill(records, weight, column, *id_map.draws, *state))
        else:
            values = _fresh_values(id_map, whole)[mine, column : column + table.embedding_dim]
            table.restart_rows(torch.from_numpy(records[:, 0]).to(table.device), values)
    fill_rows(fills)
    torch.autograd.graph.increment_version([weight for _, weight, _ in reset])
    for table, _, records in reset:
        for listener in table.reset_listeners:
            with torch.no_grad():
                listener(_rows(table, records))


def _rows(table: Table, records: Records) -> Tensor:
    return torch.from_numpy(np.sort(records[:, 0])).to(table.device)


@torch.no_grad()
def _fresh_values(id_map: IdMap, records: Records) -> Tensor:
    """Whole rows, one a record. They draw nothing from the global generator."""
    config = id_map.config
    values = torch.empty(len(records), config.embedding_dim, dtype=torch.float32, device="cpu")
    if config.init_fn is None:
        fill_rows([Fill(renumbered(records), values, 0, *id_map.draws)])
        return values
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((int(id_map.seed), int(id_map.clock))) % 2**32)
        config.init_fn(values)
    return values


@torch.no_grad()
def _release(table: Table, rows: Tensor, pending: Sequence[PendingLookup]) -> None:
    """Tell the listeners, and drop what gradients and pending lookups owe to these rows."""
    for listener in table.listeners:
        listener(rows)
    gradient: Tensor | None = table.weight.grad
    owing = [(r.request, t) for r in pending for t, other in enumerate(r.tables) if other is table]
    if gradient is not None and gradient.is_sparse:
        gradient = table.weight.grad = as_row_gradient(gradient, table.shard_sum)
    if isinstance(gradient, RowGradient):
        contents = gradient.contents
        owing += [(piece.request, piece.table) for piece in contents.pieces]
        gradient, contents.summed = contents.dense, False
    if gradient is not None:
        gradient[rows.to(gradient.device)] = 0
    if owing:
        evicted = torch.zeros(table.num_embeddings + 1, dtype=torch.bool, device=rows.device)
        evicted[rows] = True  # The spare entry is for row -1.
        for span in (span for request, index in owing for span in request.spans_of(index)):
            span.masked_fill_(evicted[span], -1)
    if not table.owned:
        _watch_other_optimizers()
        if table not in _UNRESET:
            _UNRESET[table] = rows.new_zeros(table.num_embeddings, dtype=torch.bool)
        _UNRESET[table][rows] = True


@cache
def _watch_other_optimizers() -> None:
    def reset_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        for table in list(_UNRESET):
            if any(p is table.weight for group in optimizer.param_groups for p in group["params"]):
                evicted = _UNRESET.pop(table)
                for state in optimizer.state.get(table.weight, {}).values():
                    if isinstance(state, Tensor) and state.shape[:1] == evicted.shape:
                        state[evicted.to(state.device)] = 0

    register_optimizer_step_pre_hook(reset_state)
