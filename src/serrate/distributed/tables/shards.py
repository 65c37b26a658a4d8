"""One rank's part of a table, and how it gets its first values."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import copy_from_first_rank, group, sum_over_ranks
from serrate.distributed.plan.placement import Placement
from serrate.distributed.tables.data_parallel import after_each_gradient
from serrate.distributed.tables.optimizer_state import watch
from serrate.distributed.tables.regions import Region, TensorShard, as_shard
from serrate.distributed.tables.scoring import ShardHolders
from serrate.distributed.tables.weight import guarded
from serrate.embedding.configs import FLOAT_TYPES, RowCache, TableConfig
from serrate.embedding.gradient import as_row_gradient
from serrate.embedding.table import Table
from serrate.errors import SerrateError

_BLOCK = 1 << 22  # values drawn or sent at a time. Changing it changes every seeded run.
_NOWHERE = Region((0,), (0,))


class Shard(Table):
    """`config` describes the part, and `whole` the table. A rank with no part has no rows."""

    whole: TableConfig
    placement: Placement
    region: Region

    @property
    def holders(self) -> ShardHolders | None:
        return None if self.placement.replicated else ShardHolders(self.placement)

    def reset_parameters(self) -> None:
        if hasattr(self, "whole"):
            draw(self, self.whole, self.region)

    def claim(self, owner: Any) -> None:
        super().claim(owner)
        watch(owner)

    def watch_weight(self) -> None:
        """Keep a part from passing for the whole table, but give its gradient the whole one's norm,
        so that torch's clipping is right on all ranks."""
        if self.shard_sum and ranks.world_size() > 1:
            self.register_parameter("weight", cast(nn.Parameter, guarded(self.weight)))
        if self.shard_sum:
            after_each_gradient(self.weight, _spread)

    def check_weight(self) -> None:
        """`functional_call` and `weight.data` put other values in its place, and run no code."""
        if self.weight.shape != self.region.size:
            raise SerrateError(
                f"table {self.whole.name!r} is sharded, and its part here has shape"
                f" {tuple(self.region.size)}, but the weight has {tuple(self.weight.shape)}. Derive"
                " the weight from this rank's shard, or set whole values with load_state_dict."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        replaces = name == "weight" and hasattr(self, "whole") and value is not self.weight
        if replaces and (hasattr(value, "device_mesh") or value.shape != self.region.size):
            raise SerrateError(
                f"table {self.whole.name!r} is sharded, so its weight can be neither tied nor"
                " sharded again. Give fully_shard the tables' parameters as ignored_params; to set"
                " a table's values, use load_state_dict."
            )
        super().__setattr__(name, value)
        if replaces:
            self.watch_weight()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.watch_weight()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.placement.kind}, from {self.region.start}"

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        if not self.placement.replicated:
            shape = self.whole.num_embeddings, self.whole.embedding_dim
            state[f"{prefix}weight"] = TensorShard(self.weight.detach(), self.region, shape)
        for name, buffer in self.named_buffers():
            # Where a rank has no rows, its id map is idle and must not be saved as the real one.
            idle = TensorShard(buffer.new_empty(0), _NOWHERE, buffer.shape)
            state[prefix + name] = idle if self.region.empty else as_shard(buffer)
        return state


def load_own_part(shard: Shard, state: dict[str, Any], prefix: str, options: Any, *_: Any) -> None:
    """A hook of `load_state_dict`, which cuts this rank's part out of what is loaded."""
    key, shape = f"{prefix}weight", (shard.whole.num_embeddings, shard.whole.embedding_dim)
    if isinstance(given := state.get(key), Tensor):
        if given.shape != shape or getattr(given, "region", shard.region) != shard.region:
            raise SerrateError(
                f"{key} must be the whole table, of shape {shape}, or this rank's shard under"
                " the same plan. To change plans, use serrate.checkpoint.load_state."
            )
        whole = not isinstance(given, TensorShard)
        state[key] = given[shard.region.index_in()] if whole else state[key].local
        if whole and options.get("assign_to_params_buffers"):
            state[key] = state[key].clone(memory_format=torch.contiguous_format)
    for name, buffer in shard.named_buffers():
        if shard.region.empty:
            state[prefix + name] = buffer
        elif isinstance(given := state.get(prefix + name), TensorShard):
            state[prefix + name] = given.local


def build_part(
    table: Table, placement: Placement, device: torch.device, folder: Path | None, salt: str
) -> Table:
    """This rank's shard of rank 0's table; or, outside a process group, the whole table.

    `salt` tells apart the first values of tables that have the same name.
    """
    whole, region = table.config, placement.region(ranks.rank())
    cache = None
    if placement.cache_rows and not region.empty:
        cache = RowCache(placement.cache_rows, whole.cache.folder if whole.cache else folder)
    rows, width = region.size
    config = replace(whole, num_embeddings=rows, embedding_dim=width, cache=cache)
    part = (Shard if ranks.in_group() else Table).build(replace(config, init_fn=_leave), device)
    part.config = config
    part.train(table.training).weight.requires_grad_(table.weight.requires_grad)

    maps_ids = bool(table.id_map and table.id_map.clock)
    seed, is_meta, maps_ids = ranks.gather([table.seed, table.weight.is_meta, maps_ids])[0]
    part.seed = zlib.crc32(salt.encode(), seed) if is_meta else seed
    if id_map := table.id_map:
        part.id_map, part.origin = id_map, (region.start[0], region.start[1])
        for buffer in id_map.buffers() if maps_ids else [id_map.seed]:
            copy_from_first_rank(buffer)
    if is_meta:
        draw(part, whole, region)
    else:
        _fill(part, region, _rows_of_first_rank(table))

    if isinstance(part, Shard):
        part.whole, part.placement, part.region = whole, placement, region
        part.shard_sum = None if placement.replicated else sum_over_ranks
        part.watch_weight()
        part.register_load_state_dict_pre_hook(load_own_part)
        if placement.cut == "columns" and len(placement.ranks) > 1:
            group(placement.ranks)
            if not region.empty:
                part.row_sum = partial(sum_over_ranks, channel=placement.ranks)
                part.row_width = whole.embedding_dim
    return part


def draw(part: Table, whole: TableConfig, region: Region) -> None:
    """Each block of rows has its own seed, so the values do not depend on who holds which."""

    def blocks() -> Iterator[tuple[Region, Tensor]]:
        device = part.device
        for number, block in enumerate(_blocks(whole)):
            if (block & region).empty:
                continue
            values = torch.empty(block.size, dtype=torch.float32, device=device)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                seed = zlib.crc32(str(number).encode(), part.seed)
                torch.default_generator.manual_seed(seed)
                if device.type == "cuda":
                    torch.cuda.default_generators[values.device.index].manual_seed(seed)
                if whole.init_fn is None:
                    values.uniform_(whole.get_weight_init_min(), whole.get_weight_init_max())
                else:
                    whole.init_fn(values)
            yield block, values

    _fill(part, region, blocks())


def _rows_of_first_rank(table: Table) -> Iterator[tuple[Region, Tensor]]:
    for block in _blocks(table.config):
        values = torch.empty(block.size, dtype=FLOAT_TYPES[table.config.data_type], device="cpu")
        if ranks.rank() == 0:
            values.copy_(table.weight.detach()[block.index_in()])
        yield block, copy_from_first_rank(values)


def _blocks(config: TableConfig) -> list[Region]:
    shape = config.num_embeddings, config.embedding_dim
    return Region.whole(shape).split_rows(max(1, _BLOCK // config.embedding_dim))


@torch.no_grad()
def _fill(part: Table, region: Region, blocks: Iterator[tuple[Region, Tensor]]) -> None:
    for block, values in blocks:
        if not (overlap := block & region).empty:
            part.weight[overlap.index_in(region)] = values[overlap.index_in(block)]


def _spread(weight: Tensor) -> None:
    if weight.grad is not None:
        weight.grad = as_row_gradient(weight.grad, sum_over_ranks)


def _leave(weight: Tensor) -> None:
    """An `init_fn` for a weight that is about to be filled."""
