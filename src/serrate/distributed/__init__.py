"""Tables split over the ranks of a process group."""

from importlib import import_module
from typing import Any

from serrate.distributed.clipping import clip_grad_norm_
from serrate.distributed.launch import process_group
from serrate.distributed.plan.cluster import Cluster
from serrate.distributed.sharding import plan_of, shard

__all__ = [
    "Cluster",
    "clip_grad_norm_",
    "load_state",
    "plan_of",
    "process_group",
    "save_state",
    "shard",
]


def __getattr__(name: str) -> Any:
    if name in ("load_state", "save_state"):  # They live above this package.
        return getattr(import_module("serrate.checkpoint"), name)
    raise AttributeError(f"module 'serrate.distributed' has no attribute {name!r}")
