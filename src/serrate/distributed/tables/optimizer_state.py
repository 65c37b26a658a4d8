"""Making any optimizer's `state_dict` say which part of a table its state belongs to.

Plain tensors under the same key on every rank would pass for copies, and
`torch.distributed.checkpoint` would silently keep only one of them.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from serrate.distributed.tables.regions import Region, TensorShard
from serrate.embedding.table import live_tables
from serrate.errors import SerrateError

_watched: "WeakSet[Optimizer]" = WeakSet()
replaced = WeakIdKeyDictionary()  # the weights that `shard` took out of models, to tables' names


@cache
def watch_every_optimizer() -> None:
    """From its first step: nothing tells a table that one of torch's optimizers has taken it."""
    register_optimizer_step_pre_hook(lambda optimizer, *_: watch(optimizer))


def watch(optimizer: Optimizer) -> None:
    if optimizer not in _watched:
        for parameter in parameters_of(optimizer):
            if parameter in replaced:
                raise SerrateError(
                    f"this optimizer holds the weight of table {replaced[parameter]!r} that shard"
                    " replaced, so the table would never learn. Make the optimizer after shard, and"
                    " tie no other layer to a table that is sharded."
                )
        _watched.add(optimizer)
        with suppress(AttributeError):  # TorchRec's skip the constructor that makes room for hooks.
            optimizer.register_state_dict_post_hook(_mark_shards)
            optimizer.register_load_state_dict_post_hook(_keep_local_parts)
        _keep_local_parts(optimizer)


def state_as_shard(value: Tensor, weight: TensorShard) -> TensorShard:
    """State of the weight's shape, or with one value for each of its rows, is cut as it is."""
    follows = value.shape in (weight.local.shape, weight.local.shape[:1])
    shape = weight.shape[: value.dim()] if follows else value.shape
    return TensorShard(value.detach(), state_region(value.shape, weight.local.shape, weight), shape)


def state_region(shape: Sequence[int], weight_shape: Sequence[int], weight: TensorShard) -> Region:
    """This rank's part of a state tensor, given the shape that its weight has or had."""
    if shape == weight_shape:
        return weight.region
    if shape == weight_shape[:1]:
        return Region(weight.region.start[:1], weight.region.size[:1])
    return Region.whole(shape)


def _mark_shards(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    shards = {t.weight: t.state_dict()["weight"] for t in live_tables() if t.shard_sum}
    parameters = parameters_of(optimizer)
    for index, fields in state_dict["state"].items():
        if (weight := shards.get(parameters[index])) is not None:
            state_dict["state"][index] = {
                name: state_as_shard(value, weight) if getattr(value, "ndim", 0) else value
                for name, value in fields.items()
            }


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _keep_local_parts(optimizer: Optimizer) -> None:
    for fields in optimizer.state.values():
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if isinstance(value, TensorShard):
                fields[name] = value.local
