"""`shard`: from a plain model to this rank's part of it."""

import gc
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import copy_from_first_rank, group, link
from serrate.distributed.comm.control import ControlChannel
from serrate.distributed.plan.cluster import Cluster
from serrate.distributed.plan.placement import TableShape
from serrate.distributed.plan.planner import plan_tables
from serrate.distributed.plan.sharding_plan import Plan
from serrate.distributed.tables.collections import ShardedLookup
from serrate.distributed.tables.data_parallel import (
    ATTRIBUTE,
    Replicas,
    refuse_optimizer_in_backward,
)
from serrate.distributed.tables.input_dist import SPLITS_A_BUCKET
from serrate.distributed.tables.optimizer_state import replaced, watch_every_optimizer
from serrate.distributed.tables.shards import Shard, build_part
from serrate.embedding import EmbeddingBagCollection
from serrate.embedding.collections import WRAPPERS, Collection
from serrate.embedding.quantized import QuantizedTable
from serrate.embedding.table import Table
from serrate.errors import SerrateError

Model = TypeVar("Model", bound=nn.Module)
_PLAN = "_serrate_plan"


def shard(
    model: Model,
    sharding: Mapping[str, str] | str | None = None,
    *,
    device: torch.device | str | None = None,
    exchange_dtype: torch.dtype = torch.float32,
    batch_size: int | None = None,
    bag_lengths: Mapping[str, float] | None = None,
    optimizer: str = "RowWiseAdagrad",
    average: bool = False,
    cluster: Cluster | None = None,
    cache_folder: str | Path | None = None,
) -> Model:
    """Spread the model's tables over the process group, in place, and replicate the rest.

    Call it on every rank, before making the optimizer. The weights are rank 0's, and tables on the
    meta device are only ever built as shards. With no process group, it builds whole tables.

    `sharding` gives a kind for some tables, by name, or one for all; a planner places the others.
    It reckons with the global `batch_size`, each feature's mean `bag_lengths`, the state that the
    named `optimizer` keeps, a moving `average` if one will be kept, the dense parameters, and the
    `cluster`. A table that cannot fit goes behind a row cache: in `cache_folder`, or with a GPU and
    no folder in host memory. With a 16-bit `exchange_dtype`, rows and their gradients travel in
    half the bytes.
    """
    collections = {name: m for name, m in model.named_modules() if isinstance(m, Collection)}
    folder = None if cache_folder is None else Path(cache_folder)
    with ranks.together():
        _check(model, exchange_dtype)
        _check_wrappers(model)
        device = _device_for(model, device)
        shapes = _shapes(list(collections.values()), bag_lengths or {})
    cluster = cluster or Cluster.of_this_group(device, folder)
    with ranks.together():
        if cluster.ranks != ranks.world_size():
            raise SerrateError(
                f"the cluster has {cluster.ranks} ranks and the process group {ranks.world_size()}."
                " Describe the cluster that is running."
            )
        size = 1024 * cluster.ranks if batch_size is None else batch_size
        options: Any = {"optimizer": optimizer, "exchange_bytes": exchange_dtype.itemsize}
        options |= {"average": average, "dense_parameters": _count_dense(model)}
        plan = plan_tables(shapes, cluster, sharding, batch_size=size, **options)
    _check_agreement(model, plan, exchange_dtype)

    placements = iter(plan.placements)
    for number, collection in enumerate(collections.values()):
        holder = getattr(collection, collection._holder)
        for name, table in list(holder.items()):
            placement = next(placements)
            stays = not (ranks.in_group() or table.weight.is_meta or placement.cache_rows)
            if not stays:
                _refuse_hooks(f"table {name!r}", table.weight)
                watch_every_optimizer()
                replaced[table.weight] = name
                holder[name] = build_part(table, placement, device, folder, str(number))
    _place_dense(model, device)
    if ranks.in_group():
        _connect(model, list(collections.values()), exchange_dtype, len(cluster.hosts) > 1)
    setattr(model, _PLAN, plan)
    return model


def plan_of(model: nn.Module) -> Plan:
    """The plan that `shard` followed for this model, or for a module in it. Print it."""
    for module in model.modules():
        if _PLAN in vars(module):
            return cast(Plan, getattr(module, _PLAN))
    raise SerrateError("this model has no plan, because it was never passed to shard.")


def device_of(model: nn.Module) -> torch.device:
    """A table behind a row cache stays on the host, so any other device takes precedence."""
    for module in model.modules():
        own = [module.device] if isinstance(module, Table) else []
        for device in (*own, *(tensor.device for tensor in _own_tensors(module))):
            if device.type not in ("cpu", "meta"):
                return device
    return torch.device("cpu")


def _check(model: nn.Module, exchange_dtype: torch.dtype) -> None:
    if not ranks.in_group() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SerrateError("call torch.distributed.init_process_group before shard.")
    if exchange_dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise SerrateError(f"exchange_dtype is {exchange_dtype}. Use float32, float16 or bfloat16.")
    holders = Counter(id(tensor) for module in model.modules() for tensor in _own_tensors(module))
    for name, module in model.named_modules():
        if ATTRIBUTE in vars(module) or isinstance(module, Shard):
            raise SerrateError("this model is already sharded. Call shard once, on a plain model.")
        if isinstance(module, QuantizedTable):
            raise SerrateError(
                f"{name} is quantized, and cannot be sharded. Shard the float model."
            )
        if isinstance(module, Table) and module.owned:
            raise SerrateError(
                f"an optimizer holds {name}, whose weight shard replaces. Make it after shard."
            )
        if isinstance(module, Table) and holders[id(module.weight)] > 1:
            raise SerrateError(
                f"{name} shares its weight with another module, which could not use a shard of it."
                " Untie them; to share a table, list several feature_names on it."
            )


def _check_wrappers(model: nn.Module) -> None:
    """What has a hold on the parameters as they are now would not follow them into shards."""
    for name, parameter in model.named_parameters():
        if ranks.in_group() or parameter.is_meta:
            refuse_optimizer_in_backward(parameter)
        if parameter.is_meta:
            _refuse_hooks(name, parameter)
        if hasattr(parameter, "device_mesh"):
            raise SerrateError(
                f"{name} is already sharded, as by fully_shard. Call shard first, and then give"
                " fully_shard the tables' parameters as ignored_params."
            )
    tables = {module for module in model.modules() if isinstance(module, Table)}
    for table in tables:
        if not (ranks.in_group() or table.weight.is_meta):
            continue
        if is_parametrized(table) or not isinstance(table.weight, nn.Parameter):
            raise SerrateError(
                f"table {table.config.name!r} has a parametrization or pruning, which its shards"
                " would lose. Remove it, and apply the function to the rows that are looked up."
            )
        _refuse_hooks(f"table {table.config.name!r}", table.weight)

    def wrapped() -> bool:
        return any(not tables.isdisjoint(wrapper.modules()) for wrapper in WRAPPERS)

    if wrapped():
        gc.collect()  # The wrapper may have been dropped.
    if wrapped():
        raise SerrateError(
            "DistributedDataParallel already wraps these tables. Call shard first. On the whole"
            " model it averages all gradients, so that no wrapper is needed."
        )


def _refuse_hooks(name: str, parameter: torch.Tensor) -> None:
    """Of a parameter that is about to be replaced. A new hook's handle shows the others."""
    refuse_optimizer_in_backward(parameter)
    if not parameter.requires_grad:
        return
    register: Any
    for register in (parameter.register_hook, parameter.register_post_accumulate_grad_hook):
        with register(lambda _: None) as handle:
            hooked = len(handle.hooks_dict_ref()) > 1
        if hooked:
            raise SerrateError(
                f"{name} has a gradient hook, which would be lost as shard replaces the parameter."
                " Register it after shard; on a table, it then sees this rank's part."
            )


def _device_for(model: nn.Module, device: torch.device | str | None) -> torch.device:
    if device is None and ranks.in_group() and "cuda:nccl" in dist.get_backend_config():
        device = "cuda"
    device = device_of(model) if device is None else device
    return torch.empty(0, device=device).device  # With its index.


def _shapes(collections: list[Collection], bag_lengths: Mapping[str, float]) -> list[TableShape]:
    features = [feature for collection in collections for feature in collection.wiring.features]
    if unknown := [name for name in bag_lengths if name not in features]:
        raise SerrateError(f"bag_lengths names {unknown[0]!r}. The features are {features}.")
    return [
        TableShape(
            config.name,
            config.num_embeddings,
            config.embedding_dim,
            tuple(float(bag_lengths.get(feature, 1)) for feature in config.feature_names),
            table.weight.element_size(),
            pooled=isinstance(collection, EmbeddingBagCollection),
            dynamic=config.dynamic is not None,
            trained=table.weight.requires_grad,
            cache_rows=config.cache.rows if config.cache else 0,
        )
        for collection in collections
        for table in collection.tables()
        for config in [table.config]
    ]


def _count_dense(model: nn.Module) -> int:
    tables = {m.weight for m in model.modules() if isinstance(m, Table)}
    dense = (p for p in model.parameters() if p not in tables and not nn.parameter.is_lazy(p))
    return sum(parameter.numel() for parameter in dense)


def _check_agreement(model: nn.Module, plan: Plan, exchange_dtype: torch.dtype) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    facts = [f"{key} of shape {tuple(tensor.shape)}" for key, tensor in tensors]
    facts += [f"table {p.table.name!r} {p.kind} on ranks {p.ranks}" for p in plan.placements]
    first, *others = ranks.gather([*facts, f"exchanges in {exchange_dtype}"])
    for rank, other in enumerate(others, 1):
        for mine, theirs in zip(first, other, strict=False):
            if mine != theirs:
                raise SerrateError(
                    f"rank 0 has {mine}, where rank {rank} has {theirs}. Give shard the same model"
                    " and arguments on every rank."
                )


@torch.no_grad()
def _place_dense(model: nn.Module, device: torch.device) -> None:
    tables = {part for m in model.modules() if isinstance(m, Table) for part in m.modules()}
    dense = [module for module in model.modules() if module not in tables]
    with ranks.together():
        for module in [m for m in dense if any(tensor.is_meta for tensor in _own_tensors(m))]:
            if not callable(reset := getattr(module, "reset_parameters", None)):
                raise SerrateError(
                    f"{type(module).__name__} is on the meta device and has no reset_parameters to"
                    " fill it. Build only the tables on the meta device."
                )
            module.to_empty(device=device, recurse=False)
            reset()
    model.to(device)
    for module in dense:
        for tensor in _own_tensors(module):
            copy_from_first_rank(tensor)


def _own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _connect(
    model: nn.Module, collections: list[Collection], dtype: torch.dtype, several_hosts: bool
) -> None:
    group("control")
    group("ids")
    link()
    watch_every_optimizer()
    tables: dict[Any, Shard] = {m.weight: m for m in model.modules() if isinstance(m, Shard)}
    copied = [p for p in model.parameters() if p not in tables or tables[p].placement.replicated]
    buckets = sum(len(collection.wiring.features) for collection in collections)
    control = ControlChannel(1 + len(collections) + SPLITS_A_BUCKET * buckets)
    replicas = Replicas({parameter: tables.get(parameter) for parameter in copied}, control)
    setattr(model, ATTRIBUTE, replicas)
    for number, plain in enumerate(collections):
        plain.sharded_lookup = ShardedLookup(plain, number, replicas, dtype, several_hosts)
