"""Keeping a table's weight behind its cache while torch assigns, moves, casts or swaps it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding.cache.cache import cached_weight
from serrate.embedding.cache.tensor import past_cache
from serrate.embedding.table import Table


def behind_cache(table: Table, weight: Any) -> Any:
    """What the table holds when it is given `weight`. The table takes its cache."""
    if not weight.is_meta and getattr(weight, "backing", None) is None:
        device = weight.device if table.cache is None else table.cache.device
        weight = cached_weight(table.config, weight.dtype, device, weight)
    table.cache = getattr(weight, "cache", None)
    return weight


def convert(table: Table, conversion: Callable[[Tensor], Tensor]) -> None:
    # The whole weight may fit nowhere else, so an empty tensor shows where the conversion leads.
    old = table.weight
    probe = conversion(torch.empty(0, dtype=old.dtype, device=table.device))
    if probe.is_meta:
        table.weight = nn.Parameter(probe.new_empty(old.shape), old.requires_grad)
    elif table.cache is None:
        table.weight = cached_weight(table.config, probe.dtype, probe.device, old)
    elif probe.dtype == old.dtype:
        table.cache.move(probe.device)
    else:  # The parameter stays the same object, as an optimizer may hold it.
        new, gradient = cached_weight(table.config, probe.dtype, probe.device, old), old.grad
        past_cache(setattr, old, "data", new)
        old.grad = None if gradient is None else gradient.to(probe.dtype)
        vars(old).update(vars(new))
        table.cache = vars(new)["cache"]


def recover_from_swap(table: Table) -> None:
    """The weight is the same object, but holds a view of its backing, or the saved tensor."""
    weight = table.weight
    if table.cache and (backing := table.cache.storage.backings[0]).tensor.is_set_to(weight):
        vars(weight)["backing"] = backing
    elif (cached := behind_cache(table, weight)) is not weight:
        torch.utils.swap_tensors(weight, cached)
