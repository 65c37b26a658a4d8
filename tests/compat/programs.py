"""Programs for TorchRec. `both.py` runs each as it is, and again with only its imports changed.

Each gives what it computed, to be compared. The library's name stands in the imports alone.
"""

import copy
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor, PoolingType
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import DistributedModelParallel, TrainPipelineBase
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    table_wise,
)
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv, ShardingPlan, ShardingType
from torchrec.inference.modules import quantize_embeddings
from torchrec.inference.state_dict_transform import state_dict_gather
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection, DLRMTrain
from torchrec.modules.crossnet import LowRankCrossNet
from torchrec.modules.embedding_configs import EmbeddingBagConfig, EmbeddingConfig
from torchrec.modules.mlp import MLP
from torchrec.optim import (
    Adagrad,
    GradientClipping,
    GradientClippingOptimizer,
    RowWiseAdagrad,
    WarmupOptimizer,
    WarmupPolicy,
    WarmupStage,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

CPU, META = torch.device("cpu"), torch.device("meta")
KEYS, ROWS = ["a", "b", "c", "d"], [31, 20, 9, 14]


def tables(device=META, scale=200):
    """Unless it is told otherwise, TorchRec's planner makes small tables data-parallel."""
    rows = [scale * count for count in ROWS]
    configs = [
        EmbeddingBagConfig(name=f"t_{key}", embedding_dim=8, num_embeddings=n, feature_names=[key])
        for key, n in zip(KEYS, rows, strict=True)
    ]
    configs[1].pooling = PoolingType.MEAN
    return EmbeddingBagCollection(tables=configs, device=device)


def ranker(device=META, scale=200):
    return DLRMTrain(DLRM(tables(device, scale), 3, [8, 8], [8, 1], dense_device=CPU))


def batches(count, seed=0):
    options = {"ids_per_feature": 3, "min_ids_per_feature": 0, "num_dense": 3, "num_batches": count}
    return RandomRecDataset(KEYS, 6, hash_sizes=ROWS, manual_seed=seed + dist.get_rank(), **options)


def same_weights(model):
    for number, (_, value) in enumerate(sorted(model.state_dict().items())):
        whole = torch.randn(value.size(), generator=torch.Generator().manual_seed(number)) * 0.4
        if not isinstance(value, ShardedTensor):
            value.copy_(whole)
            continue
        for shard in value.local_shards():
            (row, column), (rows, width) = shard.metadata.shard_offsets, shard.tensor.shape
            shard.tensor.copy_(whole[row : row + rows, column : column + width])
    return model


def by_key(pooled):
    return [pooled[key].detach() for key in KEYS]


def dense_optimizer(model, kind=torch.optim.SGD, lr=0.1):
    named = dict(in_backward_optimizer_filter(model.named_parameters()))
    return KeyedOptimizerWrapper(named, lambda parameters: kind(parameters, lr=lr))


def train(model, optimizer, data):
    losses = []
    for batch in data:
        optimizer.zero_grad()
        loss, _ = model(batch.to(CPU))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def drain(pipeline, data):
    outputs, remaining = [], iter(data)
    while True:
        try:
            outputs.append(pipeline.progress(remaining))
        except StopIteration:
            return outputs


def planned(rule=RowWiseAdagrad, cut_columns=True):
    """A table of each kind, under a pipeline's optimizers."""
    model, world = ranker(scale=1), dist.get_world_size()
    apply_optimizer_in_backward(rule, model.model.sparse_arch.parameters(), {"lr": 0.2})
    kinds = ["row_wise", "table_wise", "data_parallel", "column_wise"]
    constraints = {
        f"t_{key}": ParameterConstraints([kind], min_partition=8 // world if cut_columns else None)
        for key, kind in zip(KEYS, kinds, strict=True)
    }

    class Sharder(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return kinds  # On a CPU, TorchRec cuts no rows unasked.

    planner = EmbeddingShardingPlanner(
        topology=Topology(world_size=world, local_world_size=world, compute_device="cpu"),
        batch_size=6,
        storage_reservation=HeuristicalStorageReservation(percentage=0.05),
        constraints=constraints,
    )
    plan = planner.collective_plan(model, [Sharder()], dist.GroupMember.WORLD)
    model = DistributedModelParallel(model, device=CPU, plan=plan, sharders=[Sharder()])
    dense = dense_optimizer(model, torch.optim.Adam, 0.02)
    return same_weights(model), CombinedOptimizer([model.fused_optimizer, dense])


def pipelined_with_constraints(_):
    model, optimizer = planned()
    pipeline, outputs = TrainPipelineSparseDist(model, optimizer, CPU), []
    for epoch in range(2):
        model.train()
        outputs += drain(pipeline, batches(4, seed=10 * epoch))
        pipeline._model.eval()
        with torch.no_grad():
            outputs += drain(pipeline, batches(2, seed=99))
    placed = model.plan.get_plan_for_module("model.sparse_arch.embedding_bag_collection")
    kinds = {name: (own.sharding_type, len(own.ranks)) for name, own in placed.items()}
    plain = ranker(CPU, scale=1)
    state_dict_gather(model.state_dict(), plain.state_dict())
    weights = plain.state_dict() if dist.get_rank() == 0 else {}
    return outputs, weights, dict.fromkeys([*kinds.items(), *dict(model.named_parameters())], 0)


def all_defaults(_):
    model = same_weights(DistributedModelParallel(ranker(), device=CPU))
    return train(model, torch.optim.SGD(model.parameters(), lr=0.3), batches(6))


def fused_params_and_a_scheduler(_):
    found = []
    for settings in (
        {"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 0.01},
        {"optimizer": EmbOptimType.EXACT_SGD, "weight_decay": 0.5},
        {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "weight_decay": 0.3},
    ):
        sharder = EmbeddingBagCollectionSharder(fused_params=settings | {"learning_rate": 0.3})
        model = same_weights(DistributedModelParallel(ranker(), sharders=[sharder]))
        optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer(model)])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for batch in batches(6):
            found += train(model, optimizer, [batch])
            scheduler.step()
    return found


def tables_step_in_every_backward_pass(_):
    """So accumulation and clipping reach the dense layers alone."""
    model = ranker(CPU)
    _apply_optimizer_in_backward(
        torch.optim.Adagrad, model.model.sparse_arch.parameters(), {"lr": 0.1}
    )
    model, losses = same_weights(DistributedModelParallel(model)), []
    optimizer = dense_optimizer(model)
    for number, batch in enumerate(batches(6)):
        losses.append(loss := model(batch)[0])
        loss.backward()
        if number % 2:
            losses.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
            optimizer.step()
            optimizer.zero_grad()
    return [loss.item() for loss in losses]


def dense_layers_step_in_backward_too(_):
    """TorchRec can do that only on a GPU, so there they get the same optimizer after backward."""
    model = ranker()
    marked = model if "serrate" in DLRM.__module__ else model.model.sparse_arch
    apply_optimizer_in_backward(torch.optim.SGD, marked.parameters(), {"lr": 0.2})
    model = same_weights(DistributedModelParallel(model))
    left = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    return train(model, torch.optim.SGD([{"params": left}], lr=0.2), batches(5))


def warmup_and_clipping(_):
    model, optimizer = planned(Adagrad)
    stages = [
        WarmupStage(WarmupPolicy.LINEAR, 2, value=0.1),
        WarmupStage(WarmupPolicy.CONSTANT, 3, value=0.7, lr_scale=0.5),
        WarmupStage(WarmupPolicy.POLY, 5, value=2.0, decay_iters=9),
        WarmupStage(WarmupPolicy.STEP, 7, value=0.8, decay_iters=2),
        WarmupStage(WarmupPolicy.INVSQRT, 8),
        WarmupStage(WarmupPolicy.COSINE_ANNEALING_WARM_RESTARTS, 11, value=0.2, sgdr_period=4),
    ]
    fused, dense = (part for _, part in optimizer.optimizers)
    dense = GradientClippingOptimizer(dense, GradientClipping.NORM, 0.3)
    optimizer = WarmupOptimizer(CombinedOptimizer([fused, dense]), stages, lr=0.05)
    return train(model, optimizer, batches(14))


@dataclass
class Clicks(Pipelineable):
    features: KeyedJaggedTensor
    clicked: torch.Tensor

    def to(self, device, non_blocking=False):
        return Clicks(self.features.to(device), self.clicked.to(device))

    def record_stream(self, stream):
        pass


class Towers(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.bags = tables(device)
        self.items = EmbeddingCollection(
            [EmbeddingConfig(5000, 8, "seen", feature_names=["a"])], device
        )
        self.mix = nn.Sequential(LowRankCrossNet(32, 2, 3), MLP(32, [8, 8], activation="sigmoid"))

    def forward(self, batch):
        seen = self.items(batch.features)["a"].to_padded_dense(3).sum(1)
        pooled = self.bags(batch.features)
        logits = (self.mix(torch.cat([pooled[key] for key in KEYS], 1)) * seen).sum(1)
        losses = nn.functional.binary_cross_entropy_with_logits(
            logits, batch.clicked, reduction="none"
        )
        return losses, logits.detach()


def own_model_and_batches(_):
    """With a sharder for each collection, and then with one left to the dense optimizer."""
    data, outputs = [Clicks(b.sparse_features, b.labels.float()) for b in batches(5)], []
    both = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder({"learning_rate": 0.2})]
    for sharders in (both, both[:1]):
        model = same_weights(DistributedModelParallel(Towers(CPU), sharders=sharders))
        outputs += drain(TrainPipelineBase(model, dense_optimizer(model, lr=0.02), CPU), data)
    return outputs


def a_collection_alone(_):
    collection, world = tables(), dist.get_world_size()
    env, found = ShardingEnv.from_process_group(dist.group.WORLD), []
    by_hand = {
        "t_a": table_wise(rank=world - 1),
        "t_b": table_wise(rank=0, compute_kernel="fused"),
        "t_c": data_parallel(),
        "t_d": column_wise(ranks=[0, world - 1]),
    }
    marked = [collection.embedding_bags["t_d"].weight]  # So it is fused, and t_a is not.
    apply_optimizer_in_backward(Adagrad, marked, {"lr": 0.1})
    own = construct_module_sharding_plan(collection, by_hand, device_type="cpu", local_size=world)
    sharder = EmbeddingBagCollectionSharder({"learning_rate": 0.5})
    for sharded in (
        sharder.shard(collection, own, env, CPU),
        DistributedModelParallel(collection, env, CPU, ShardingPlan({"": own}), [sharder]),
    ):
        optimizer = dense_optimizer(same_weights(sharded), lr=3.0)
        for batch in batches(3):
            optimizer.zero_grad()
            pooled = sharded(batch.sparse_features).wait()
            pooled.values().square().mean().backward()
            optimizer.step()
            found.append(by_key(pooled))
    assert own["t_c"].sharding_type == ShardingType.DATA_PARALLEL.value
    assert len(get_default_sharders()) >= 2
    return found


def not_sharded(_):
    sizes, found = (3, [8, 8], [8, 1]), []
    for make in (partial(DLRM_DCN, dcn_num_layers=2, dcn_low_rank_dim=3), DLRM_Projection):
        branches = ([16], [5, 24]) if make is DLRM_Projection else ()
        model = same_weights(DLRMTrain(make(tables(CPU), *sizes, *branches)))
        options = {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.01, "eps": 0.01}
        apply_optimizer_in_backward(RowWiseAdagrad, model.model.sparse_arch.parameters(), options)
        found += train(model, dense_optimizer(model, lr=0.001), batches(4))
    return found


def quantized(_):
    collection, found = same_weights(nn.Sequential(tables(CPU))), []
    features = next(iter(batches(1))).sparse_features
    for dtype in (torch.qint8, torch.quint4x2, torch.float16):
        found.append(by_key(quantize_embeddings(collection, dtype, inplace=False)(features)))
    quantize_embeddings(twin := copy.deepcopy(collection), dtype=torch.int8, inplace=True)
    return [*found, by_key(twin(features)), by_key(collection(features))]


def random_batches(_):
    found = []
    for options in (
        {},
        {"ids_per_feature": 3, "hash_size": 7, "num_generated_batches": 2},
        {"ids_per_features": [1, 4], "min_ids_per_features": [1, 2], "num_generated_batches": -1},
    ):
        data = RandomRecDataset(["x", "y"], 3, manual_seed=5, num_batches=3, **options)
        for batch in [*data, *data]:
            ids = batch.sparse_features
            found.append([batch.dense_features, ids.values(), ids.lengths(), batch.labels])
    return found


def resumed(folder):
    """Whichever library runs first writes the checkpoints, and both go on from them."""
    return [resume(folder / name, name == "cut") for name in ("cut", "whole")]


def resume(folder, cut_columns):
    model, optimizer = planned(cut_columns=cut_columns)
    if not folder.exists():
        dist.barrier()
        train(model, optimizer, batches(4))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 4}
        dcp.save(state, checkpoint_id=folder)
        return train(model, optimizer, batches(4, seed=50))
    optimizer.init_state()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return train(model, optimizer, batches(4, seed=50))


def restored_from_copies(_):
    model, optimizer = planned(Adagrad)
    optimizer.save_param_groups(True)
    train(model, optimizer, batches(2))
    other, fresh = planned(Adagrad)
    fresh.save_param_groups(True)
    fresh.init_state()
    for group in optimizer.param_groups:
        group["lr"] /= 2
    other.load_state_dict(model.state_dict())
    fresh.load_state_dict(optimizer.state_dict())
    return train(other, fresh, batches(3, seed=7))


PROGRAMS = [
    pipelined_with_constraints,
    all_defaults,
    fused_params_and_a_scheduler,
    tables_step_in_every_backward_pass,
    dense_layers_step_in_backward_too,
    warmup_and_clipping,
    own_model_and_batches,
    a_collection_alone,
    not_sharded,
    quantized,
    random_batches,
    resumed,
    restored_from_copies,
]
