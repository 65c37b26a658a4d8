"""What happens to a row that passes to a new id: nothing of the old one may stay."""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from serrate.embedding.gradient import RowGradient
from serrate.embedding.id_map import IdMap
from serrate.embedding.table import Table
from serrate.kernels.cpu.maps.rows import Fill, Records, fill_rows
from serrate.kernels.request import Request


class Reader(Protocol):
    """A lookup whose backward pass is still to come."""

    tables: Sequence[Table]
    request: Request


READERS: weakref.WeakSet[Reader] = weakref.WeakSet()
# Masks of the renewed rows whose state is held by an optimizer that is not ours.
_UNRESET: weakref.WeakKeyDictionary[Table, Tensor] = weakref.WeakKeyDictionary()


@torch.no_grad()
def renew(evictions: Sequence[tuple[Table, IdMap, Records]]) -> None:
    """Give rows fresh weights and state, and drop the gradients that their old ids are owed."""
    fills, weights, readers = [], [], list(READERS)
    for table, id_map, whole in evictions:
        weight, state, (first_row, column) = table.weight, table.row_state(), table.origin
        records = whole
        if table.num_embeddings != id_map.config.num_embeddings:
            records = whole - np.array([first_row, 0, 0, 0])
            records = records[(records[:, 0] >= 0) & (records[:, 0] < table.num_embeddings)]
        if weight.grad is not None or readers or table.listeners or not table.owned:
            _let_go(table, _rows(table, records), readers)
        weights.append(weight)
        direct = weight.is_cpu and weight.dtype == torch.float32 and table.cache is None
        if direct and id_map.config.init_fn is None:
            fills.append(_fresh(id_map, records, weight, column))
            fills += [Fill(records, tensor) for tensor in state.values()]
        else:
            values = _fresh_values(id_map, whole)[:, column : column + table.embedding_dim]
            mine = (whole[:, 0] >= first_row) & (whole[:, 0] < first_row + table.num_embeddings)
            rows = torch.from_numpy(records[:, 0]).to(table.device)
            table.restart_rows(rows, values[torch.from_numpy(mine)])
    fill_rows(fills)
    torch.autograd.graph.increment_version(weights)
    for table, _, whole in evictions:
        for listener in table.reset_listeners:
            rows = _rows(table, whole) - table.origin[0]
            listener(rows[(rows >= 0) & (rows < table.num_embeddings)])


def _rows(table: Table, records: Records) -> Tensor:
    return torch.from_numpy(np.sort(records[:, 0])).to(table.device)


def _fresh(id_map: IdMap, records: Records, target: Tensor, column: int) -> Fill:
    low, high = id_map.config.get_weight_init_min(), id_map.config.get_weight_init_max()
    return Fill(records, target, int(id_map.seed), column, low, high - low)


def _fresh_values(id_map: IdMap, records: Records) -> Tensor:
    """Whole rows, one a record. They draw nothing from the global generator."""
    config = id_map.config
    values = torch.empty(len(records), config.embedding_dim, dtype=torch.float32, device="cpu")
    if config.init_fn is None:
        numbered = records.copy()
        numbered[:, 0] = np.arange(len(records))
        fill_rows([_fresh(id_map, numbered, values, 0)])
        return values
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((int(id_map.seed), int(id_map.clock))) % 2**32)
        config.init_fn(values)
    return values


def _let_go(table: Table, rows: Tensor, readers: Sequence[Reader]) -> None:
    for listener in table.listeners:
        listener(rows)
    gradient: Tensor | None = table.weight.grad
    owing = [(r.request, t) for r in readers for t, other in enumerate(r.tables) if other is table]
    if isinstance(gradient, RowGradient):
        contents = gradient.contents
        owing += [(piece.request, piece.table) for piece in contents.pieces]
        gradient, contents.summed = contents.dense, False
    if gradient is not None:
        gradient[rows.to(gradient.device)] = 0
    if owing:
        renewed = torch.zeros(table.num_embeddings + 1, dtype=torch.bool, device=rows.device)
        renewed[rows] = True  # The spare entry is for row -1.
        for span in (span for request, index in owing for span in request.spans_of(index)):
            span.masked_fill_(renewed[span], -1)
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
                renewed = _UNRESET.pop(table)
                for state in optimizer.state.get(table.weight, {}).values():
                    if isinstance(state, Tensor) and state.shape[:1] == renewed.shape:
                        state[renewed.to(state.device)] = 0

    register_optimizer_step_pre_hook(reset_state)
