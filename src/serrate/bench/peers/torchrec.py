"""TorchRec, always with FBGEMM's optimizer fused into backward."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, cycle
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor
from torchrec.datasets.utils import Batch as TheirBatch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, planner
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules import mc_modules
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from serrate.bench.peers import need_multiples
from serrate.bench.tables import contender
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import Contender, copied
from serrate.bench.train.dlrm import DENSE_FEATURES, RATES, Learner, Shape
from serrate.embedding import EmbeddingBagConfig
from serrate.sparse import Batch, KeyedJaggedTensor

_CPU = torch.device("cpu")


def tables(traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None) -> Contender:
    """The fused collection, its fastest in one process."""
    module = _fused(traffic, optimizer or "SGD")
    inputs = [_features(request, request.offsets()) for request in traffic.requests]
    own = copied(weights, [module.embedding_bags[c.name].weight for c in traffic.configs])
    return Contender(lambda request: module(inputs[request]).values(), own)


def managed_collisions(traffic: Traffic, past: KeyedJaggedTensor, interval: int) -> Contender:
    """LRU maps that hold the ids of `past`, and evict every `interval` steps, before `tables`."""
    maps = {
        config.name: mc_modules.MCHManagedCollisionModule(
            config.num_embeddings, traffic.device, mc_modules.LRU_EvictionPolicy(), interval
        )
        for config in traffic.configs
    }
    managed = mc_modules.ManagedCollisionCollection(maps, _configs(traffic.configs))
    module = _fused(traffic, "RowWiseAdagrad")
    inputs = [_features(request) for request in traffic.requests]
    managed(_features(past))

    def lookup(request: int) -> Tensor:
        output: Tensor = module(managed(inputs[request])).values()
        managed.evict()
        return output

    return Contender(lookup, [])


@contextmanager
def learner(
    shape: Shape, weights: Mapping[str, Tensor], batches: Sequence[Batch]
) -> Iterator[Learner]:
    """DistributedModelParallel on one rank."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        model, optimizer = _shard(_dlrm(shape), shape, weights, ["table_wise"])
        state = model.state_dict()
        own = {
            key: state[key].local_tensor() if hasattr(state[key], "local_shards") else state[key]
            for key in weights
        }
        features = [_features(batch.sparse_features) for batch in batches]
        yield Learner(
            lambda i: model(batches[i].dense_features, features[i]), [optimizer], own, batches
        )
    finally:
        dist.destroy_process_group()


def pipelined_losses(
    shape: Shape, weights: Mapping[str, Tensor], batches: Sequence[Batch]
) -> Iterator[Tensor]:
    """Over the running ranks, by its own plan: each step's loss, going round without end."""
    whole = DLRMTrain(_dlrm(shape))
    model, optimizer = _shard(whole, shape, weights, None, batch_size=len(batches[0]))
    pipeline = TrainPipelineSparseDist(model, optimizer, _CPU)
    converted = []
    for batch in batches:
        assert batch.labels is not None
        features = _features(batch.sparse_features)
        converted.append(TheirBatch(batch.dense_features, features, batch.labels[:, 0]))
    endless = cycle(converted)
    return (pipeline.progress(endless)[0] for _ in count())


def _configs(configs: Sequence[EmbeddingBagConfig]) -> list[Any]:
    return [
        torchrec.EmbeddingBagConfig(
            c.num_embeddings, c.embedding_dim, c.name, feature_names=list(c.feature_names)
        )
        for c in configs
    ]


def _features(ours: KeyedJaggedTensor, offsets: Tensor | None = None) -> Any:
    parts = ours.keys(), ours.values(), ours.weights_or_none(), ours.lengths(), offsets
    return torchrec.KeyedJaggedTensor(*parts).sync()


def _fused(traffic: Traffic, optimizer: str) -> Any:
    need_multiples(traffic.widths, 4)
    rule = getattr(torchrec.optim if optimizer == "RowWiseAdagrad" else torch.optim, optimizer)
    return FusedEmbeddingBagCollection(
        _configs(traffic.configs), rule, {**contender.RATES}, traffic.weighted, traffic.device
    )


def _dlrm(shape: Shape) -> Any:
    configs = _configs(shape.workload.configs())
    bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {**RATES})
    return DLRM(bags, DENSE_FEATURES, list(shape.bottom), list(shape.top))


def _shard(
    whole: Any, shape: Shape, weights: Mapping[str, Tensor], kinds: list[str] | None, **options: int
) -> tuple[Any, torch.optim.Optimizer]:
    """The sharded model, holding `weights`, and the optimizer of its dense layers."""
    for chatty in ("torchrec", "torch.fx"):  # The planner has advice for clusters.
        logging.getLogger(chatty).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="torchrec")
    fused = planner.ParameterConstraints(sharding_types=kinds, compute_kernels=["fused"])
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(world_size=dist.get_world_size(), compute_device="cpu"),
        constraints={config.name: fused for config in shape.workload.configs()},
        **options,
    ).collective_plan(whole, pg=dist.group.WORLD)
    model = DistributedModelParallel(whole, device=_CPU, plan=plan)
    for key, value in model.state_dict().items():
        source = weights[key.removeprefix("model.")]
        if not hasattr(value, "local_shards"):
            value.copy_(source)
            continue
        for part in value.local_shards():
            (row, column), (rows, width) = part.metadata.shard_offsets, part.metadata.shard_sizes
            part.tensor.copy_(source[row : row + rows, column : column + width])
    dense = [weight for key, weight in model.named_parameters() if "sparse_arch" not in key]
    return model, torch.optim.Adagrad(dense, fused=True, **RATES)
