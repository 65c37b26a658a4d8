"""Sharders: which collections are sharded, how their tables train, and how their rows travel."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from serrate.distributed.plan.placement import KINDS
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection
from serrate.errors import SerrateError

Module = TypeVar("Module")
# The fused ones are all the same here: `shard` caches the rows of a table that does not fit.
KERNELS = ("fused", "fused_uvm", "fused_uvm_caching", "dense")


class CommType(Enum):
    FP32 = "float32"
    FP16 = "float16"
    BF16 = "bfloat16"


@dataclass
class QCommsConfig:
    """In 16 bits, gradients always travel as bfloat16, whose range needs no loss scale."""

    forward_precision: CommType = CommType.FP32
    backward_precision: CommType = CommType.FP32
    forward_loss_scale: float | None = None
    backward_loss_scale: float | None = None


def get_qcomm_codecs_registry(
    qcomms_config: QCommsConfig, comm_ops: None = None, device: object = None
) -> dict[str, torch.dtype]:
    both = {qcomms_config.forward_precision, qcomms_config.backward_precision}
    if comm_ops or (len(both) > 1 and CommType.FP32 in both):
        raise SerrateError("all rows and gradients travel in 32 bits, or all in 16. Choose one.")
    return {"exchange_dtype": getattr(torch, qcomms_config.forward_precision.value)}


class ModuleSharder(Generic[Module]):
    """A subclass may override `fused_params`, `sharding_types` and `compute_kernels`."""

    module_type: type[Collection]

    def __init__(
        self,
        fused_params: Mapping[str, Any] | None = None,
        qcomm_codecs_registry: Mapping[str, torch.dtype] | None = None,
        use_index_dedup: bool = False,  # Lookups decide that for each batch.
    ) -> None:
        self._fused_params, self.qcomm_codecs_registry = fused_params, qcomm_codecs_registry

    @property
    def fused_params(self) -> Mapping[str, Any] | None:
        return getattr(self, "_fused_params", None)  # A subclass may not have called `__init__`.

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return list(KINDS)

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["dense"] if sharding_type == "data_parallel" else list(KERNELS[:-1])

    def shard(self, module: nn.Module, params: Any, env: Any, device: Any = None) -> nn.Module:
        """A sharded copy of one collection, under its part of a plan."""
        from serrate.compat.model_parallel import shard_modules
        from serrate.compat.planning import ShardingPlan

        return shard_modules(module, env, device, ShardingPlan({"": params}), [self])


class EmbeddingBagCollectionSharder(ModuleSharder[EmbeddingBagCollection]):
    module_type = EmbeddingBagCollection


class EmbeddingCollectionSharder(ModuleSharder[EmbeddingCollection]):
    module_type = EmbeddingCollection


def get_default_sharders() -> list[ModuleSharder[Any]]:
    return [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]


def claimed(module: nn.Module, sharders: Any) -> dict[str, tuple[Collection, ModuleSharder[Any]]]:
    """By path, each collection whose very class has a sharder."""
    sharders = get_default_sharders() if sharders is None else sharders
    by_type: dict[type, Any] = {sharder.module_type: sharder for sharder in sharders}
    found = [(path, part) for path, part in module.named_modules() if isinstance(part, Collection)]
    return {path: (part, by_type[type(part)]) for path, part in found if type(part) in by_type}
