"""Tables split over the ranks of a process group, and state that loads under any split."""

from serrate.distributed.clipping import clip_grad_norm_
from serrate.distributed.cluster import Cluster
from serrate.distributed.sharding import plan_of, shard
from serrate.distributed.state import load_state, save_state

__all__ = ["Cluster", "clip_grad_norm_", "load_state", "plan_of", "save_state", "shard"]
