"""TorchRec's plans, made by Serrate's planner or by hand."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from warnings import warn

import torch
from torch import nn

from serrate.compat.in_backward import recipes_of
from serrate.compat.sharders import KERNELS, ModuleSharder, claimed
from serrate.distributed import Cluster, ranks
from serrate.distributed.plan.placement import KINDS, Placement, TableShape
from serrate.distributed.plan.planner import plan_tables
from serrate.embedding import EmbeddingBagCollection
from serrate.embedding.collections import Collection
from serrate.errors import SerrateError
from serrate.printing import format_table


class ShardingType(Enum):
    DATA_PARALLEL = "data_parallel"
    TABLE_WISE = "table_wise"
    COLUMN_WISE = "column_wise"
    ROW_WISE = "row_wise"
    TABLE_ROW_WISE = "table_row_wise"
    TABLE_COLUMN_WISE = "table_column_wise"
    GRID_SHARD = "grid_shard"


class EmbeddingComputeKernel(Enum):
    DENSE = "dense"
    FUSED = "fused"
    FUSED_UVM = "fused_uvm"
    FUSED_UVM_CACHING = "fused_uvm_caching"
    KEY_VALUE = "key_value"
    QUANT = "quant"


@dataclass
class ParameterConstraints:
    """The fields after `pooling_factors` only inform TorchRec's estimates, and are not read."""

    sharding_types: Sequence[str] | None = None
    compute_kernels: Sequence[str] | None = None
    min_partition: int | None = None  # the least width of a column shard; by default 128
    pooling_factors: Sequence[float] = field(default_factory=lambda: [1.0])
    num_poolings: Sequence[float] | None = None
    batch_sizes: Sequence[int] | None = None
    is_weighted: bool = False
    enforce_hbm: bool | None = None
    feature_names: Sequence[str] | None = None


@dataclass
class ParameterSharding:
    sharding_type: str
    compute_kernel: str  # A "dense" table is left to the dense optimizer.
    ranks: list[int] | None = None  # one for each shard


class EmbeddingModuleShardingPlan(dict[str, ParameterSharding]):
    def __str__(self) -> str:
        rows = [[name, *map(str, vars(sharding).values())] for name, sharding in self.items()]
        return format_table(["table", "sharding type", "compute kernel", "ranks"], rows)


@dataclass
class ShardingPlan:
    plan: dict[str, EmbeddingModuleShardingPlan]  # by the path of each collection

    def get_plan_for_module(self, module_path: str) -> EmbeddingModuleShardingPlan | None:
        return self.plan.get(module_path)

    def __str__(self) -> str:
        return "\n\n".join(f"module: {path}\n{tables}" for path, tables in self.plan.items())


@dataclass
class Topology:
    """Capacities are in bytes for one rank, and bandwidths in bytes a millisecond."""

    world_size: int
    compute_device: str
    hbm_cap: int | None = None
    ddr_cap: int | None = None
    ssd_cap: int | None = None
    local_world_size: int | None = None
    pod_size: int | None = None
    hbm_mem_bw: float = Cluster.memory_bandwidth / 1000
    ddr_mem_bw: float = Cluster.backing_bandwidth / 1000
    intra_host_bw: float = Cluster.host_bandwidth / 1000
    inter_host_bw: float = Cluster.network_bandwidth / 1000

    def cluster(self) -> Cluster:
        """Unless it is told, it reckons with the card at hand, and 128 GiB of the host's."""
        memory, backing, rate = self.ddr_cap or 128 << 30, 0, self.ddr_mem_bw
        if self.compute_device == "cuda":
            card = torch.cuda.is_available() and torch.cuda.get_device_properties().total_memory
            memory, backing, rate = self.hbm_cap or card or 32 << 30, memory, self.hbm_mem_bw
        rates = 1000 * rate, 1000 * self.intra_host_bw, 1000 * self.inter_host_bw
        per_host = self.local_world_size or self.world_size
        return Cluster(self.world_size, per_host, memory, backing, *rates)


@dataclass
class HeuristicalStorageReservation:
    """Accepted, and not read: the planner keeps a share of memory free by itself."""

    percentage: float
    parameter_multiplier: float = 6.0
    dense_tensor_estimate: int | None = None


FixedPercentageStorageReservation = HeuristicalStorageReservation


class EmbeddingShardingPlanner:
    """Copying a table or cutting its columns changes how it trains, so neither is done unasked.

    `batch_size` is one rank's.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        *,
        storage_reservation: HeuristicalStorageReservation | None = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        debug: bool = True,
    ) -> None:
        self._topology = topology or topology_for("cuda" if torch.cuda.is_available() else "cpu")
        self._batch_size, self._constraints = batch_size or 512, constraints or {}

    def collective_plan(
        self, module: nn.Module, sharders: Any = None, pg: object = None
    ) -> ShardingPlan:
        return self.plan(module, sharders)  # A plan repeats, so the ranks need not talk.

    def plan(self, module: nn.Module, sharders: Any = None) -> ShardingPlan:
        collections, cluster = claimed(module, sharders), self._topology.cluster()
        shapes, allowed = [], dict[str, dict[str, str]]()
        for collection, sharder in collections.values():
            shapes += (own := self._shapes(collection))
            allowed |= {shape.name: self._kinds(shape.name, sharder) for shape in own}

        def place(choices: Mapping[str, str]) -> Sequence[Placement]:
            size = self._batch_size * cluster.ranks
            return plan_tables(shapes, cluster, choices, batch_size=size).placements

        small = [shape.name for shape in shapes if shape.rows < self._batch_size]
        if doubtful := [name for name in small if {"data_parallel"} < set(allowed[name])]:
            warn(
                f"the small tables {doubtful} are fused. TorchRec may make them data-parallel, and"
                " so leave them to the dense optimizer. To choose, give them sharding_types.",
                stacklevel=2,
            )
        allowed = {name: _least_surprising(kinds) for name, kinds in allowed.items()}
        choices = {name: next(iter(kinds)) for name, kinds in allowed.items() if len(kinds) == 1}
        for placement in place(choices):
            name, kind = placement.table.name, placement.kind
            wishes = [kind, "table_wise" if placement.replicated else "row_wise", *allowed[name]]
            choices.setdefault(name, next(wish for wish in wishes if wish in allowed[name]))
        for shape in shapes:
            if KINDS[choices[shape.name]].cut == "columns" and self._columns(shape) == 1:
                choices[shape.name] = "table_wise"
        found = {p.table.name: self._sharding(p, allowed[p.table.name]) for p in place(choices)}
        return ShardingPlan({
            path: EmbeddingModuleShardingPlan({name: found[name] for name in _names(collection)})
            for path, (collection, _) in collections.items()
        })  # fmt: skip

    def _limits(self, name: str) -> ParameterConstraints:
        return self._constraints.get(name) or ParameterConstraints()

    def _shapes(self, collection: Collection) -> list[TableShape]:
        shapes, pooled = [], isinstance(collection, EmbeddingBagCollection)
        for table in collection.tables():
            config, lengths = table.config, self._limits(table.config.name).pooling_factors
            lengths = tuple(lengths) * (config.num_features() if len(lengths) == 1 else 1)
            size = config.num_embeddings, config.embedding_dim, lengths, table.weight.element_size()
            shapes.append(TableShape(config.name, *size, pooled, config.dynamic is not None))
        return shapes

    def _kinds(self, name: str, sharder: ModuleSharder[Any]) -> dict[str, str]:
        """Each type of sharding that the table may have, with its kernel."""
        limits, device, kinds = self._limits(name), self._topology.compute_device, {}
        for kind in sharder.sharding_types(device):
            offered = sharder.compute_kernels(kind, device)
            kernels = [
                k for k in KERNELS if k in offered and k in (limits.compute_kernels or KERNELS)
            ]
            if kernels and kind in KINDS and kind in (limits.sharding_types or KINDS):
                kinds[kind] = kernels[0]
        if not kinds:
            raise SerrateError(
                f"table {name!r} cannot be sharded as {limits.sharding_types or 'any type'} with"
                f" {limits.compute_kernels or 'any kernel'}. The types are {', '.join(KINDS)}:"
                " data_parallel is dense, and the others fused. For a table in files, give its"
                " config a serrate.RowCache."
            )
        return kinds

    def _columns(self, table: TableShape) -> int:
        """How many column shards TorchRec makes: equal ones, whose width is a multiple of 4."""
        least = self._limits(table.name).min_partition or 128
        widths = (w for w in range(least, table.width) if w % 4 == 0 and table.width % w == 0)
        return table.width // next(widths, table.width)

    def _sharding(self, placement: Placement, allowed: dict[str, str]) -> ParameterSharding:
        kind, held = placement.kind, list(placement.ranks)
        if placement.cut == "columns":
            held = [held[shard % len(held)] for shard in range(self._columns(placement.table))]
        kind = kind if kind in allowed else next(iter(allowed))  # One column shard is table-wise.
        return ParameterSharding(kind, allowed[kind], held)


def topology_for(device: str) -> Topology:
    return Topology(ranks.world_size(), device, local_world_size=get_local_size())


def get_local_size(world_size: int | None = None) -> int:
    world_size = world_size or ranks.world_size()
    size = int(os.environ.get("LOCAL_WORLD_SIZE", 8))
    return world_size if world_size % size else size


def get_local_rank(world_size: int | None = None, rank: int | None = None) -> int:
    own = (ranks.rank() if rank is None else rank) % get_local_size(world_size)
    return int(os.environ.get("LOCAL_RANK", own))


# Each of these gives a function of the ranks on a host and in all. It may leave the kernel open.
Choice = Callable[[int, int], ParameterSharding]


def data_parallel() -> Choice:
    return lambda _, world: ParameterSharding("data_parallel", "dense", list(range(world)))


def table_wise(rank: int, device: str | None = None, compute_kernel: str | None = None) -> Choice:
    return lambda *_: ParameterSharding("table_wise", compute_kernel or "", [rank])


def row_wise(*, compute_kernel: str | None = None) -> Choice:
    return lambda _, world: ParameterSharding("row_wise", compute_kernel or "", [*range(world)])


def column_wise(ranks: Sequence[int], *, compute_kernel: str | None = None) -> Choice:
    return lambda *_: ParameterSharding("column_wise", compute_kernel or "", list(ranks))


def table_row_wise(host_index: int) -> Choice:
    def choose(local: int, _: int) -> ParameterSharding:
        first = host_index * local
        return ParameterSharding("table_row_wise", "", list(range(first, first + local)))

    return choose


def apply_to_all(module: Collection, choice: Choice, sharder: object = None) -> dict[str, Choice]:
    return dict.fromkeys(_names(module), choice)


def construct_module_sharding_plan(
    module: Collection,
    per_param_sharding: Mapping[str, Choice],
    sharder: object = None,
    local_size: int | None = None,
    world_size: int | None = None,
    device_type: str | None = None,
) -> EmbeddingModuleShardingPlan:
    sizes = local_size or get_local_size(world_size), world_size or ranks.world_size()
    plan = EmbeddingModuleShardingPlan({n: make(*sizes) for n, make in per_param_sharding.items()})
    for table in module.tables():
        if (own := plan.get(table.config.name)) and not own.compute_kernel:
            own.compute_kernel = "fused" if recipes_of(table.weight) else "dense"
    return plan


def _least_surprising(kinds: dict[str, str]) -> dict[str, str]:
    spread = {kind: kernel for kind, kernel in kinds.items() if kind != "data_parallel"}
    return (
        {k: kernel for k, kernel in spread.items() if KINDS[k].cut != "columns"} or spread or kinds
    )


def _names(collection: Collection) -> list[str]:
    return [table.config.name for table in collection.tables()]
