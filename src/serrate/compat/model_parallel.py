"""`DistributedModelParallel`: `shard`, under a TorchRec plan, with tables that step in backward."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from warnings import warn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from serrate.compat.fused import FusedOptimizer, Rule
from serrate.compat.in_backward import AfterBackward, Recipe, recipes_of
from serrate.compat.planning import (
    EmbeddingShardingPlanner,
    ParameterSharding,
    ShardingPlan,
    topology_for,
)
from serrate.compat.sharded_state import ShardedTensor, as_sharded, copy_into
from serrate.compat.sharders import KERNELS, claimed
from serrate.distributed import ranks, shard
from serrate.embedding.collections import Collection
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.sparse import KeyedTensor


@dataclass
class ShardingEnv:
    world_size: int
    rank: int
    process_group: dist.ProcessGroup | None = None

    @classmethod
    def from_process_group(cls, pg: dist.ProcessGroup) -> Self:
        return cls(dist.get_world_size(pg), dist.get_rank(pg), pg)

    @classmethod
    def from_local(cls, world_size: int, rank: int) -> Self:
        return cls(world_size, rank)


class DefaultDataParallelWrapper:
    """Its settings are not read: dense gradients are averaged in one all-reduce, used or not."""

    def __init__(
        self,
        bucket_cap_mb: int = 25,
        static_graph: bool = True,
        find_unused_parameters: bool = False,
    ) -> None:
        pass


class DistributedModelParallel(nn.Module):
    """Shards the collections in `module` and replicates the rest. Keys are the plain module's.

    A fused table steps in each backward pass: as `apply_optimizer_in_backward`
    or its sharder's `fused_params` say, or else by SGD at a rate of 0.01.
    """

    def __init__(
        self,
        module: nn.Module,
        env: ShardingEnv | None = None,
        device: torch.device | str | None = None,
        plan: ShardingPlan | None = None,
        sharders: Any = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        data_parallel_wrapper: DefaultDataParallelWrapper | None = None,
    ) -> None:
        super().__init__()
        if env and env.world_size != ranks.world_size():
            raise SerrateError(
                f"env has {env.world_size} ranks, but models are sharded over all"
                f" {ranks.world_size()} of the default process group. Leave env out."
            )
        if type(data_parallel_wrapper) not in (DefaultDataParallelWrapper, type(None)):
            raise SerrateError("to wrap dense layers otherwise, use serrate.shard, and then wrap.")
        self.device = torch.empty(0, device=device or "cpu").device  # With its index.
        planner = EmbeddingShardingPlanner(topology_for(self.device.type))
        self.plan = self._plan = plan or planner.plan(module, sharders)
        with ranks.together():
            choices, fused, exchange = _follow(self.plan, module, sharders)
        self.module = _with_own_collections(module, self.plan)
        marked = _take_marks(self.module)
        # The planner makes room for one rule's state: that which keeps most.
        rules = {rule.name for _, rule in fused.values()}
        heaviest = next((name for name in _BY_STATE if name in rules), "SGD")
        shard(self.module, choices, device=self.device, exchange_dtype=exchange, optimizer=heaviest)
        self._devices = ranks.gather(str(self.device))

        tables = {}
        for path, table in self._tables():
            if path in fused:
                tables[f"{path}.weight"] = table, fused[path].rule
                table.row_sum = table.row_sum if fused[path].whole_rows else None
        self.fused_optimizer = FusedOptimizer(tables, self._devices)
        dense = {name: self.module.get_parameter(name) for name in marked}
        made = [kind([dense[name]], **own) for name in marked for kind, own in marked[name]]
        self.dense_in_backward = AfterBackward(made, list(dense.values()))
        for path in self.plan.plan:
            self.module.get_submodule(path).register_forward_hook(_awaitable)
        self.register_load_state_dict_pre_hook(_add_prefix)

    def __getattr__(self, name: str) -> Any:
        """The module's attributes too, so that each key is a path from here."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__"):
                raise
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def init_data_parallel(self) -> None:
        """Dense gradients are averaged from the start."""

    def sparse_grad_parameter_names(self) -> list[str]:
        parts = self.module.named_modules()
        return [f"{path}.weight" for path, part in parts if getattr(part, "sparse", None) is True]

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        return self.module.named_buffers(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, prefix = self.module.state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for path, table in self._tables():
            if hasattr(value := state[key := f"{prefix}{path}.weight"], "local"):
                state[key] = as_sharded(value.local, table, self._devices)
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(self.plain_state(state_dict, ""), *args, **kwargs)

    def plain_state(self, state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        """Load the sharded values under `prefix`, and give what the plain module is to load."""
        plain = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        targets, own = self.state_dict(), self.module.state_dict()
        for key, value in plain.items():
            if isinstance(value, ShardedTensor) and key in targets:
                copy_into(targets[key], value, key)
                plain[key] = own[key]
        return plain

    def _tables(self) -> list[tuple[str, Table]]:
        return [(path, m) for path, m in self.module.named_modules() if isinstance(m, Table)]


def shard_modules(
    module: nn.Module,
    env: ShardingEnv | None = None,
    device: torch.device | str | None = None,
    plan: ShardingPlan | None = None,
    sharders: Any = None,
    init_params: bool = False,
) -> DistributedModelParallel:
    return DistributedModelParallel(module, env, device, plan, sharders)


_BY_STATE = (
    "Adam", "LAMB", "PartialRowWiseAdam", "PartialRowWiseLAMB", "Adagrad", "LarsSGD",
    "RowWiseAdagrad",
)  # fmt: skip


class _Fusing(NamedTuple):
    whole_rows: bool  # or else, as in TorchRec, each column shard's part of a row stands alone
    rule: Rule


def _follow(
    plan: ShardingPlan, module: nn.Module, sharders: Any
) -> tuple[dict[str, str], dict[str, _Fusing], torch.dtype]:
    """What to ask of `shard` for each name, the fused tables by path, and the type of exchanges."""
    collections, fused, exchanges = claimed(module, sharders), {}, set()
    choices: dict[str, str] = {}
    for path, tables in plan.plan.items():
        names = path in collections and {t.config.name for t in collections[path][0].tables()}
        if names != set(tables):
            raise SerrateError(
                f"the plan has the tables {list(tables)} at {path!r}, where no sharder finds just"
                " those. Make the plan for this module, and with these sharders."
            )
        codecs = getattr(collections[path][1], "qcomm_codecs_registry", None) or {}
        exchanges.add(codecs.get("exchange_dtype", torch.float32))
    for path, table in module.named_modules():
        if not isinstance(table, Table):
            continue
        name, owner = table.config.name, ".".join(path.split(".")[:-2])
        planned = plan.plan[owner].get(name) if owner in plan.plan else None
        own = planned or ParameterSharding("data_parallel", "dense")
        choice, held = own.sharding_type, own.ranks or []
        if own.compute_kernel not in KERNELS:
            raise SerrateError(
                f"table {name!r} cannot have the kernel {own.compute_kernel!r}. Use 'fused'; for"
                " a table in files give its config a serrate.RowCache."
            )
        if choice != "data_parallel":
            choice += f":{','.join(map(str, held))}"
        if choice != "data_parallel" and own.compute_kernel != "dense":
            rule = Rule.of(table, collections[owner][1].fused_params)
            fused[path] = _Fusing(len(set(held)) < len(held), rule)
            if fused[path].whole_rows and rule.by_rows:
                warn(
                    f"a rank holds one column shard of table {name!r} at most, so {rule.name} sees"
                    " whole rows, and losses will differ from TorchRec's. For its result, raise"
                    " min_partition until there are no more shards than ranks.",
                    stacklevel=3,
                )
        if choices.setdefault(name, choice) != choice:
            raise SerrateError(f"two tables called {name!r} are placed differently. Rename one.")
    return choices, fused, exchanges.pop() if len(exchanges) == 1 else torch.float32


def _with_own_collections(module: nn.Module, plan: ShardingPlan) -> nn.Module:
    """Put copies in the planned collections' places, on the same memory but with no marks.

    `shard` works in place, while a program may go on to use a collection, or shard it again.
    """
    copies: dict[nn.Module, nn.Module] = {}
    for collection in map(module.get_submodule, plan.plan):
        assert isinstance(collection, Collection)
        weights = [table.weight for table in collection.tables() if table.cache is None]
        memo = {id(weight): _unmarked(weight) for weight in weights}
        copies[collection] = copy.deepcopy(collection, memo)
    for path, part in list(module.named_modules(remove_duplicate=False)):
        if path and part in copies:
            module.set_submodule(path, copies[part])
    return copies.get(module, module)


def _take_marks(module: nn.Module) -> dict[str, list[Recipe]]:
    """Replace other parameters that step in backward, whose hooks would run before the average."""
    marked = {name: recipes_of(p) for name, p in module.named_parameters() if recipes_of(p)}
    fresh = {p: _unmarked(p) for p in map(module.get_parameter, marked)}
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        if parameter in fresh:
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, fresh[parameter])
    return marked


def _unmarked(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.detach(), parameter.requires_grad)


def _add_prefix(
    model: DistributedModelParallel, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A parent's `load_state_dict` walks the modules, and so looks for keys under `module`."""
    plain = model.plain_state(state, prefix)
    for key in plain:
        del state[prefix + key]
    state.update({f"{prefix}module.{key}": value for key, value in plain.items()})


class _Pooled(KeyedTensor):
    def wait(self) -> Self:
        return self


class _Sequences(dict[str, Any]):
    def wait(self) -> dict[str, Any]:
        return dict(self)


def _awaitable(_: nn.Module, __: Any, output: Any) -> Any:
    """TorchRec's sharded collections give a promise, on which programs may call `wait`."""
    if isinstance(output, KeyedTensor):
        return _Pooled(output.keys(), output.length_per_key(), output.values())
    return _Sequences(output)
