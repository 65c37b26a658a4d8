"""From a recipe and the data's sizes to a model, its optimizers and hooks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from serrate import embedding, optim
from serrate.data.encoder import Encoder
from serrate.distributed import ranks, shard
from serrate.embedding.collections import Collection
from serrate.errors import SerrateError
from serrate.models.base import Spec, TableSpec
from serrate.objectives import Objective
from serrate.recipe import Named, Recipe, Table, check_options, suggest
from serrate.training import Hook, hooks
from serrate.training.hooks.named import make_hook
from serrate.workflow.run_folder import RunFolder

T = TypeVar("T")

_OPTIMIZERS = {name.lower(): name for name in optim.__all__ if name[0].isupper()}


def describe_model(
    objective: Objective, recipe: Recipe, encoder: Encoder, earlier: Spec | None
) -> Spec:
    """The model of a recipe whose defaults are filled in."""
    model, names = recipe.model, [table.name for table in encoder.tables]
    assert model.name and model.width
    make = objective.find_model(model.name)
    check_options(model, make, "model", objective.model_arguments, objective.model_settings)
    for name in recipe.tables:
        if name not in names:
            raise SerrateError(f"[tables.{name}] names no table. {suggest(name, names)}")
    dynamic = {
        v.table: {"eviction": v.eviction, "admit_after": v.min_count}
        for v in encoder.schema.vocabularies
        if v.dynamic
    }
    tables = []
    for table in encoder.tables:
        own = recipe.tables.get(table.name, Table())
        shape = table.name, table.rows, own.width or model.width, table.features
        settings = own.pooling or model.pooling, own.precision or model.precision
        tables.append(TableSpec(*shape, *settings, dynamic.get(table.name)))
    return objective.describe(recipe, encoder, tables, earlier)


def make_model(recipe: Recipe, spec: Spec, encoder: Encoder, device: torch.device) -> nn.Module:
    """This rank's part of the model, whose first weights are the same for any number of ranks."""
    torch.manual_seed(recipe.training.seed)
    model, folder = spec.build("meta"), recipe.training.cache_folder
    # A cache is a way to train, so the stored model knows nothing of it.
    for config in (m.config for m in model.modules() if isinstance(m, embedding.table.Table)):
        if rows := recipe.tables.get(config.name, Table()).cache_rows:
            if device.type == "cpu" and not folder:
                raise SerrateError(
                    f"[tables.{config.name}] has cache_rows, which on a CPU saves no memory unless"
                    " the table is in a file. Add cache_folder under [training]."
                )
            config.cache = embedding.RowCache(rows, folder)
    read = {f for m in model.modules() if isinstance(m, Collection) for f in m.wiring.features}
    # Another plan rounds otherwise, so a run that began without these lengths goes on without.
    measured = encoder.sparse if recipe.data.rules >= 2 else ()
    model = shard(
        model,
        sharding={name: table.sharding for name, table in recipe.tables.items() if table.sharding},
        device=device,
        optimizer=_optimizer_name(recipe.optimizer.tables, "optimizer.tables"),
        average=bool(recipe.training.average) or "movingaverage" in map(_spelling, recipe.hooks),
        batch_size=recipe.training.batch_size,
        bag_lengths={each.name: each.mean_length for each in measured if each.name in read},
        cache_folder=folder,
    )
    torch.manual_seed(recipe.training.seed + ranks.rank())  # Each rank has its own dropout masks.
    return model


def make_optimizers(recipe: Recipe, model: nn.Module) -> list[Optimizer]:
    """One for the tables and one for the rest, even where a rank or a model has none of either."""
    tables, dense = optim.split_parameters(model)
    groups = {"tables": _groups_by_decay(recipe, model, tables), "dense": [{"params": dense}]}
    optimizers = []
    for key, own in groups.items():
        section = getattr(recipe.optimizer, key)
        make = getattr(optim, _optimizer_name(section, f"optimizer.{key}"))
        optimizers.append(_construct(section, make, f"optimizer.{key}", own))
    return optimizers


def _groups_by_decay(
    recipe: Recipe, model: nn.Module, weights: list[nn.Parameter]
) -> list[dict[str, Any]]:
    """The tables with the optimizer's own `weight_decay`, then a group for each other one."""
    names = {
        m.weight: m.config.name for m in model.modules() if isinstance(m, embedding.table.Table)
    }
    decays = sorted({t.weight_decay for t in recipe.tables.values() if t.weight_decay is not None})
    groups: dict[float | None, dict[str, Any]] = {None: {"params": []}}
    groups |= {decay: {"params": [], "weight_decay": decay} for decay in decays}
    for weight in weights:
        groups[recipe.tables.get(names[weight], Table()).weight_decay]["params"].append(weight)
    return list(groups.values())


def make_hooks(
    objective: Objective, recipe: Recipe, run: RunFolder, validating: bool, continuing: bool
) -> list[Hook]:
    """The recipe's hooks come before those that read or record the metrics, so they can add one."""
    training, schedule, named = recipe.training, recipe.schedule, list[Hook]()
    assert training.metric
    if schedule.name == "plateau":
        named.append(_construct(schedule, hooks.Plateau, "schedule"))
    elif schedule.name or schedule.options:
        named.append(_construct(schedule, hooks.Schedule, "schedule", schedule.name or "constant"))
    for hook in recipe.hooks:
        name = _spelling(hook)
        folder = {"folder": run.path / name} if name in ("tensorboard", "profiler") else {}
        named.append(make_hook(hook.name, folder | hook.options))

    usual: list[Hook] = [hooks.MovingAverage(training.average)] if training.average else []
    if training.time_limit:
        usual.append(hooks.TimeLimit(training.time_limit))
    mode = objective.modes.get(training.metric.partition("/")[0].partition("@")[0])
    if validating and training.patience:
        usual.append(hooks.EarlyStopping(training.metric, training.patience, mode=mode))
    if validating and (training.patience or (continuing and training.keep_earlier)):
        ends_only = not training.patience
        usual.append(hooks.BestWeights(training.metric, mode=mode, ends_only=ends_only))
    usual.append(hooks.Progress())
    replaced = {type(hook) for hook in named}
    usual = [hook for hook in usual if type(hook) not in replaced]
    saving = hooks.Checkpoint(run.checkpoints, resume=True, **recipe.checkpoints.model_dump())
    made = [*named, *usual, hooks.JsonLog(run.log), saving]
    # The average goes first, so that the others see the weights that a phase will use.
    return sorted(made, key=lambda hook: not isinstance(hook, hooks.MovingAverage))


def _spelling(section: Named) -> str:
    return str(section.name).lower().replace("_", "")


def _optimizer_name(section: Named, where: str) -> str:
    name = _OPTIMIZERS.get(_spelling(section))
    if name is None:
        hint = suggest(str(section.name), _OPTIMIZERS.values())
        raise SerrateError(f"[{where}] there is no optimizer {section.name!r}. {hint}")
    return name


def _construct(section: Named, make: Callable[..., T], where: str, *arguments: Any) -> T:
    check_options(section, make, where, given=len(arguments))
    try:
        return make(*arguments, **section.options)
    except (TypeError, ValueError) as error:
        raise SerrateError(
            f"[{where}] cannot use the options {section.options}: {error}"
        ) from error
