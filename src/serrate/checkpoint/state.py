"""Model and optimizer state as safetensors, saved under one plan and loaded under any other.

    state.json               where every piece of every tensor lies, and all other values
    tensors-0.safetensors    rank 0's shards, and everything that is not sharded
    tensors-1.safetensors    rank 1's shards

Entries are named `model/<key>`, `optimizer.<n>/<key>/<field>` and `<extra>/<key>/<field>`, where
`<key>` is the plain model's `state_dict` key. A rank holds one block beyond its own shards.
"""

import json
import re
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from serrate.checkpoint.files import DTYPES, Stream, dtype_name, rows_per_block, write_tensors
from serrate.checkpoint.index import INDEX, Index, write_index
from serrate.distributed import ranks
from serrate.distributed.tables.optimizer_state import state_as_shard, state_region
from serrate.distributed.tables.regions import Region, TensorShard, as_shard
from serrate.errors import SerrateError
from serrate.storage import atomic, remove_files

# Shaped like `Optimizer.state`. A tensor of the parameter's shape, or with one value for each of
# its rows, is sharded as the parameter is.
ParameterState = MutableMapping[Tensor, Any]


def save_state(
    folder: str | Path,
    model: nn.Module,
    optimizers: Optimizer | Sequence[Optimizer] = (),
    extra: Mapping[str, ParameterState] | None = None,
) -> None:
    """Save into a folder that holds no state yet. In a process group, every rank must call this."""
    folder, optimizers = Path(folder), as_sequence(optimizers)
    with ranks.together():
        if (folder / INDEX).exists():
            raise SerrateError(f"{folder} already holds saved state. Save to a new folder.")
        shards, values = _collect(model, _sections(optimizers, extra))
        settings = [[_settings(group) for group in each.param_groups] for each in optimizers]
        _require_json({**values, "the optimizers' settings": settings})
        folder.mkdir(parents=True, exist_ok=True)

    # A region that several ranks hold is written by the first of them.
    earlier = ranks.gather({name: shard.region for name, shard in shards.items()})[: ranks.rank()]
    mine = {
        name: shard.local
        for name, shard in shards.items()
        if not shard.region.empty
        and all(held.get(name) != list(map(list, shard.region)) for held in earlier)
    }
    path = folder / f"tensors-{ranks.rank()}.safetensors"
    with ranks.together(), atomic(path) as draft:
        check, pieces = write_tensors(draft, mine)
    tensors = {
        name: {"shape": shard.shape, "dtype": DTYPES[dtype_name(shard.dtype)], "pieces": []}
        for name, shard in shards.items()
    }
    for name, piece in pieces.items():
        placed = piece._replace(file=path.name, start=shards[name].region.start)
        tensors[name]["pieces"] = [placed._asdict()]
    parts = ranks.gather({"files": {path.name: check}, "tensors": tensors, "values": values})
    ranks.on_first_rank(lambda: write_index(folder, parts, settings))


def load_state(
    folder: str | Path,
    model: nn.Module,
    optimizers: Optimizer | Sequence[Optimizer] = (),
    extra: Mapping[str, ParameterState] | None = None,
    *,
    grow: bool = False,
    like_row: int | None = None,
) -> None:
    """Load in place what this rank holds, after checking it all. No other rank takes part.

    With `grow`, training starts anew from the saved state: tensors may have gained rows, which
    keep their values and get optimizer state of zero, and the optimizers keep their own settings.
    With `like_row`, those rows become copies of that one instead.
    """
    saved, optimizers = Index(Path(folder)), as_sequence(optimizers)
    state = model.state_dict()
    targets = {f"model/{key}": as_shard(v) for key, v in state.items() if isinstance(v, Tensor)}
    _check_model(saved, state, grow)
    if optimizers:
        _check_optimizers(saved, optimizers)
    sections, parameters = _sections(optimizers, extra), dict(model.named_parameters())
    fields = [
        (name, sections[section], parameters[key], field, targets[f"model/{key}"], key)
        for name in [*saved.tensors, *saved.values]
        for section, key, field in [_split(name)]
        if section in sections and key in parameters
    ]
    regions = {name: target.region for name, target in targets.items()}
    for name, *_, weight, key in fields:
        if name in saved.tensors:
            regions[name] = state_region(saved.shape(name), saved.shape(f"model/{key}"), weight)
    saved.verify(regions)

    for name, target in targets.items():
        saved.fill(name, target.local, target.region)
        if like_row is not None and saved.shape(name) != tuple(target.shape):
            (first, *start), (_, *size) = target.region
            row = torch.empty(1, *size, dtype=saved.dtype(name), device="cpu")
            saved.fill(name, row, Region((like_row, *start), (1, *size)))
            target.local[max(saved.shape(name)[0] - first, 0) :] = row
    plain = {key: saved.values[f"model/{key}"] for key in state if f"model/{key}" not in targets}
    state.update(plain)
    model.load_state_dict(state)  # Copies nothing, but modules may act on being loaded.

    former = {id(section): dict(section) for section in sections.values()}
    for section in sections.values():
        section.clear()
    for name, section, parameter, field, _, _ in fields:
        if name in saved.tensors:
            old = former[id(section)].get(parameter, {}).pop(field, None)
            value = _zeros(old, regions[name].size, saved.dtype(name), parameter)
            saved.fill(name, value, regions[name])
        else:
            value = saved.values[name]
        section.setdefault(parameter, {})[field] = value
    for optimizer, groups in zip(optimizers, saved.optimizers, strict=False):
        for group, settings in zip(optimizer.param_groups, groups, strict=True):
            _restore(optimizer, group, {} if grow else settings)


def merge_weights(folder: str | Path, path: str | Path) -> None:
    """Write the saved model's weights to one safetensors file, under their `state_dict` keys."""
    saved = Index(Path(folder))

    def stream(name: str) -> Stream:
        shape, dtype = saved.shape(name), saved.dtype(name)
        # Several stored blocks at a time, since those cut by a boundary are read twice.
        rows = 8 * rows_per_block(shape, dtype)
        regions = Region.whole(shape).split_rows(rows)
        blocks = (saved.fill(name, torch.empty(each.size, dtype=dtype), each) for each in regions)
        return Stream(shape, dtype, rows, blocks)

    names = [name for name in saved.tensors if name.startswith("model/")]
    with atomic(Path(path)) as draft:
        write_tensors(draft, {name.removeprefix("model/"): stream(name) for name in names})


def remove_state(folder: Path) -> None:
    """Delete what `save_state` wrote, and nothing else."""
    remove_files(folder, rf"{re.escape(INDEX)}|tensors-\d+\.safetensors")


def as_sequence(optimizers: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    if optimizers is None:
        return []
    given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for each in given:
        if not hasattr(each, "param_groups"):
            raise SerrateError(
                f"a {type(each).__name__} is not an optimizer. Pass one, such as"
                " serrate.optim.Adam(model.parameters()), or a sequence of them."
            )
    return given


def _check_model(saved: Index, state: Mapping[str, Any], grow: bool) -> None:
    names = [name for name in [*saved.tensors, *saved.values] if name.startswith("model/")]
    keys = {name.removeprefix("model/") for name in names}
    faults = [f"{key!r} was not saved" for key in state if key not in keys]
    faults += [f"the model has no {key!r}" for key in sorted(keys - set(state))]
    for key, value in state.items():
        if key in keys and isinstance(value, Tensor):
            old, new = saved.shape(f"model/{key}"), tuple(value.shape)
            if old != new and not (grow and old[1:] == new[1:] and () < old < new):
                faults.append(f"{key!r} was saved with shape {old}, and now has shape {new}")
            if value.is_meta:
                faults.append(f"{key!r} is on the meta device, which has no memory")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise SerrateError(
            f"{saved.folder} does not fit this model: {'; '.join(faults[:3])}{more}."
            " Build the model as it was when saved."
        )


def _check_optimizers(saved: Index, optimizers: Sequence[Optimizer]) -> None:
    old = [len(groups) for groups in saved.optimizers]
    new = [len(optimizer.param_groups) for optimizer in optimizers]
    if old != new:
        raise SerrateError(
            f"{saved.folder} holds optimizers with {old} parameter groups, and these have {new}."
            " Build the optimizers as they were when saved, or load the model alone."
        )


def _sections(
    optimizers: Sequence[Optimizer], extra: Mapping[str, ParameterState] | None
) -> dict[str, ParameterState]:
    return {f"optimizer.{n}": each.state for n, each in enumerate(optimizers)} | dict(extra or {})


def _split(name: str) -> tuple[str, str, str]:
    """A key may itself hold slashes, since tables are named after users' columns."""
    section, _, rest = name.partition("/")
    key, _, field = rest.rpartition("/")
    return section, key, field


def _collect(
    model: nn.Module, sections: Mapping[str, ParameterState]
) -> tuple[dict[str, TensorShard], dict[str, Any]]:
    entries = {f"model/{key}": value for key, value in model.state_dict().items()}
    keys: dict[Tensor, str] = {parameter: key for key, parameter in model.named_parameters()}
    for section, states in sections.items():
        for parameter, fields in states.items():
            if parameter not in keys:
                raise SerrateError(
                    f"{section} holds a parameter that is not in the model. Make optimizers from"
                    " the parameters of the model that is saved, after sharding it."
                )
            weight = as_shard(entries[f"model/{keys[parameter]}"])
            for field, value in fields.items():
                if isinstance(value, Tensor) and not isinstance(value, TensorShard):
                    value = state_as_shard(value, weight)
                entries[f"{section}/{keys[parameter]}/{field}"] = value
    shards = {name: as_shard(v) for name, v in entries.items() if isinstance(v, Tensor)}
    return shards, {name: value for name, value in entries.items() if name not in shards}


def _zeros(old: object, size: tuple[int, ...], dtype: torch.dtype, parameter: Tensor) -> Tensor:
    if isinstance(old, Tensor) and old.shape == size and old.dtype == dtype:
        return old.zero_()
    # torch.optim counts its steps on the host.
    return torch.zeros(
        size, dtype=dtype, device=parameter.device if size == parameter.shape or size else "cpu"
    )


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value.tolist() if isinstance(value, Tensor) else value
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def _restore(optimizer: Optimizer, group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(group.get(key), Tensor):
            group[key].copy_(torch.tensor(value, dtype=group[key].dtype))
        else:
            group[key] = tuple(value) if isinstance(group.get(key), tuple) else value
    if group.get("capturable") or group.get("fused"):
        for parameter in group["params"]:
            if isinstance(step := optimizer.state.get(parameter, {}).get("step"), Tensor):
                optimizer.state[parameter]["step"] = step.to(parameter.device)


def _require_json(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise SerrateError(
                f"cannot save {name}: {error}. State must be tensors, or values that JSON can hold."
            ) from error
