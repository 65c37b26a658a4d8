"""Shards as torch's ShardedTensor, which is what TorchRec's state dictionaries hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.tables.regions import Region, as_shard
from serrate.errors import SerrateError
from serrate.torch_private import sharded_tensors

_types, _make = sharded_tensors()
Shard, ShardMetadata, ShardedTensor = _types.Shard, _types.ShardMetadata, _types.ShardedTensor


def as_sharded(local: Tensor, table: Any, devices: Sequence[str]) -> Tensor:
    """A table's weight or state on this rank, of the ranks' `devices`, as a view of the whole.

    Column shards' state of one number a row lies end to end, a shard after a shard.
    """
    placement = getattr(table, "placement", None)
    if placement is None or placement.replicated:
        return local
    shape, places = [placement.table.rows, placement.table.width][: local.dim()], {}
    stacked = placement.cut == "columns" and local.dim() == 1
    for number, rank in enumerate(placement.ranks):
        start, size = (list(corner[: local.dim()]) for corner in placement.region(rank))
        start[0] += stacked * number * size[0]
        device = "cpu" if placement.cache_rows else devices[rank]
        places[rank] = ShardMetadata(start, size, f"rank:{rank}/{device}")
    shape[0] *= len(places) if stacked else 1
    properties = _types.TensorProperties.create_from_tensor(local)
    whole = _types.ShardedTensorMetadata(list(places.values()), torch.Size(shape), properties)
    own = [Shard(local, places[ranks.rank()])] if ranks.rank() in places else []
    sharded: Tensor = _make(own, whole)
    return sharded


def copy_into(target: Any, source: Any, name: str) -> None:
    """Either may be sharded, if this rank has all of the source that its target needs."""
    if target.size() != source.size():
        raise SerrateError(
            f"{name} has shape {tuple(target.size())}, and what is loaded {tuple(source.size())}."
            " Load what the same model and optimizer saved."
        )
    for region, tensor in _local_parts(target):
        found = [(held, part) for held, part in _local_parts(source) if held & region == region]
        if not found:
            raise SerrateError(
                f"{name} was saved under another plan, and this rank lacks its part. Save and load"
                " with torch.distributed.checkpoint, which changes plans."
            )
        tensor.detach().copy_(found[0][1][region.index_in(found[0][0])])


def state_dict_gather(src: Mapping[str, Any], dst: Mapping[str, Any]) -> None:
    """Every rank calls this, to fill rank 0's `dst`, a plain model's state, from sharded state."""
    for key, target in dst.items():
        if isinstance(src[key], ShardedTensor):
            src[key].gather(out=target if ranks.rank() == 0 else None, dtype=target.dtype)
        else:
            target.copy_(src[key])


def _local_parts(value: Any) -> list[tuple[Region, Tensor]]:
    if not isinstance(value, ShardedTensor):
        return [] if (part := as_shard(value)).region.empty else [(part.region, part.local)]
    places = [(shard.metadata, shard.tensor) for shard in value.local_shards()]
    return [(Region(tuple(at.shard_offsets), tuple(at.shard_sizes)), part) for at, part in places]
