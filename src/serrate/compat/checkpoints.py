"""Reading what TorchRec saved with `torch.distributed.checkpoint`.

Unlike any format of Serrate's own, it has a pickle for its index, and so can run code when read.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.optim import Optimizer

from serrate import optim
from serrate.checkpoint.state import as_sequence
from serrate.compat.keyed import KeyedOptimizer
from serrate.distributed import ranks
from serrate.distributed.tables.optimizer_state import parameters_of, state_as_shard
from serrate.distributed.tables.regions import as_shard
from serrate.errors import SerrateError
from serrate.optim.row_optimizer import RowOptimizer


def load_checkpoint(
    folder: str | Path,
    model: nn.Module,
    optimizers: Optimizer | Sequence[Optimizer] = (),
    *,
    prefix: str | None = None,
) -> None:
    """Load weights and optimizer state into a model that is plain or was given to `serrate.shard`.

    Every rank calls this, under any plan. `prefix` is what precedes the model's keys in the
    checkpoint, and is needed only if that holds two such models. Load only what you trust.
    """
    if any(isinstance(each, KeyedOptimizer) for each in as_sequence(optimizers)):
        raise SerrateError(
            "load keyed optimizers as in TorchRec, with torch.distributed.checkpoint."
        )
    if not Path(folder, ".metadata").is_file():
        raise SerrateError(
            f"{folder} has no .metadata. Give a torch.distributed.checkpoint folder."
        )
    entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    saved = {name: entry for name, entry in entries.items() if hasattr(entry, "size")}
    state = model.state_dict()
    prefix = _prefix_of(state, saved, prefix)
    targets, keys = {prefix + key: value for key, value in state.items()}, _keys(model)
    fields, late = _optimizer_fields(saved, prefix, set(keys.values())), []
    for optimizer in as_sequence(optimizers):
        for parameter in parameters_of(optimizer):
            key = keys[parameter]
            slots = _slots(optimizer, parameter, key, fields.get(key, {}), saved)
            for name, (field, value) in slots.items():
                weight, size = as_shard(state[key]), saved[name].size
                if (
                    value.dim() == 1 < weight.dim()
                    and size[0] % len(weight) == 0
                    and size[1:] == ()
                ):
                    targets[name] = torch.empty(size)  # A number a row, from each column shard.
                else:
                    targets[name] = state_as_shard(value, weight) if value.dim() else value
                late.append((optimizer, parameter, field, value, targets[name], weight))
        plain = isinstance(optimizer, torch.optim.SGD | optim.SGD)
        if not (plain or any(owner is optimizer for owner, *_ in late)):
            raise SerrateError(f"{folder} holds no state for {type(optimizer).__name__}. Omit it.")
    for name, target in targets.items():
        if target.size() != saved[name].size:
            raise SerrateError(
                f"{name} was saved with shape {tuple(saved[name].size)}, and here has"
                f" {tuple(target.size())}. Build the model and optimizers that were saved."
            )
    load(targets, checkpoint_id=folder, no_dist=not ranks.in_group())
    model.load_state_dict(state)  # Copies nothing, but modules may act on being loaded.
    for optimizer, parameter, field, value, loaded, weight in late:
        if value.dim() == 1 and not hasattr(loaded, "local"):
            value.copy_(loaded.view(-1, len(weight)).mean(0)[weight.region.index_in()[0]])
        counted = isinstance(optimizer, RowOptimizer) and field == "step"
        optimizer.state[parameter][field] = int(value) if counted else value


def _keys(model: nn.Module) -> dict[Tensor, str]:
    return {parameter: key for key, parameter in model.named_parameters()}


def _prefix_of(state: Mapping[str, Any], saved: Mapping[str, Any], prefix: str | None) -> str:
    first = next(iter(state))
    found = [name.removesuffix(first) for name in saved if f".{name}".endswith(f".{first}")]
    found = found if prefix is None else [prefix]
    fitting = [start for start in found if all(start + key in saved for key in state)]
    if len(fitting) > 1:
        raise SerrateError(
            f"the checkpoint has such a model under each of {fitting}. Give a prefix."
        )
    start = (fitting or found or [""])[0]
    theirs = {name.removeprefix(start) for name in saved if name.startswith(start)}
    # With no prefix, optimizers' state and counters lie beside the model.
    others = {key for key in theirs if start or key.endswith((".weight", ".bias"))}
    if unmatched := sorted((set(state) - theirs) | (others - set(state))):
        raise SerrateError(
            f"only one of the model and the checkpoint has {unmatched[0]!r}. Build the model that"
            " was saved."
        )
    return start


def _optimizer_fields(
    saved: Mapping[str, Any], prefix: str, keys: set[str]
) -> dict[str, dict[str, str]]:
    """For each parameter's key, the entry that holds each field of its state."""
    fields: dict[str, dict[str, str]] = {}
    # If the model was saved inside a wrapper, the end of its prefix starts these keys too.
    starts = [prefix[at.end() :] for at in re.finditer(r"^|\.", prefix)]
    for name in saved:
        rest = f".{name}".partition(".state.")[2]
        for inner in (rest.removeprefix(start) for start in starts if rest.startswith(start)):
            # A fused table's fields come after its name: `tables.item.weight.item.momentum1`.
            match = re.fullmatch(r"(.+\.([^.]+)\.weight)\.\2\.(\w+)|(.+)\.(\w+)", inner)
            if match and (key := match[1] or match[4]) in keys:
                fields.setdefault(key, {})[match[3] or match[5]] = name
                break
    return fields


def _slots(
    optimizer: Optimizer,
    parameter: Tensor,
    key: str,
    fields: Mapping[str, str],
    saved: Mapping[str, Any],
) -> dict[str, tuple[str, Tensor]]:
    """For each entry that the parameter needs, its field here and the tensor to fill."""
    ours = isinstance(optimizer, RowOptimizer)
    state = optimizer.state_of(parameter) if ours else optimizer.state.get(parameter, {})  # type: ignore[attr-defined]
    moments = [name for name, value in state.items() if getattr(value, "ndim", 0)]
    named = {moments[0] if f == "momentum1" and moments else f: name for f, name in fields.items()}
    if "momentum1" in named or (moments and set(moments) != set(named) - {"step"}):
        raise SerrateError(
            f"{key} was saved with the optimizer state {sorted(fields)}, which does not suit"
            f" {type(optimizer).__name__}. Use the same rule; for tables, from serrate.optim."
        )
    slots = {}
    for field, name in named.items():
        if field in moments:
            slots[name] = field, state[field]
        elif saved[name].size:
            slots[name] = field, torch.zeros_like(parameter.detach())
        else:
            slots[name] = field, torch.zeros(())
    return slots
