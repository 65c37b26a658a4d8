"""One DLRM in Serrate, in TorchRec and in plain torch, each starting from the same weights.

Tables take row-wise Adagrad and dense layers Adagrad, in the fastest form that each library has.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.bench.tables.contender import needs
from serrate.embedding import EmbeddingBagCollection
from serrate.models import DLRM
from serrate.optim import RowWiseAdagrad
from serrate.sparse import Batch
from serrate.testing import Workload

DENSE_FEATURES = 13
_RATES: dict[str, Any] = {"lr": 0.001, "eps": 1e-8}


@dataclass(frozen=True)
class Shape:
    workload: Workload
    bottom: Sequence[int]
    top: Sequence[int]

    def __str__(self) -> str:
        mlps = ("-".join(map(str, sizes)) for sizes in (self.bottom, self.top))
        return f"{self.workload}, MLPs {' and '.join(mlps)}"

    @property
    def top_input(self) -> int:
        return self.bottom[-1] + self.workload.tables * (self.workload.tables + 1) // 2


@dataclass(frozen=True)
class Learner:
    logits: Callable[[int], Tensor]  # of the batch with this number
    optimizers: Sequence[torch.optim.Optimizer]
    weights: Mapping[str, Tensor]  # under TorchRec's keys
    batches: Sequence[Batch]
    row_wise: bool = True

    def step(self, call: int, bfloat16: bool = False) -> Tensor:
        number = call % len(self.batches)
        labels = self.batches[number].labels
        assert labels is not None
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            logits = self.logits(number)
            loss = F.binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return logits.detach()


def serrate_learner(shape: Shape, batches: Sequence[Batch]) -> Learner:
    tables = EmbeddingBagCollection(shape.workload.configs())
    model = DLRM(tables, DENSE_FEATURES, shape.bottom, shape.top)
    return Learner(
        lambda i: model(batches[i].dense_features, batches[i].sparse_features),
        [RowWiseAdagrad(model.parameters(), **_RATES)],
        model.state_dict(),
        batches,
    )


@contextmanager
def torchrec_learner(shape: Shape, ours: Learner) -> Iterator[Learner]:
    """DistributedModelParallel on one rank, with FBGEMM's optimizer fused into backward."""
    with needs("torchrec"):
        import torchrec
        from torchrec.distributed import planner
        from torchrec.distributed.model_parallel import DistributedModelParallel
        from torchrec.models import dlrm
        from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    logging.getLogger("torchrec").setLevel(logging.ERROR)  # Its planner has advice for clusters.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torchrec")
    configs = [
        torchrec.EmbeddingBagConfig(
            c.num_embeddings, c.embedding_dim, c.name, feature_names=list(c.feature_names)
        )
        for c in shape.workload.configs()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), {**_RATES})
    whole = dlrm.DLRM(tables, DENSE_FEATURES, list(shape.bottom), list(shape.top))
    fused = planner.ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    plans = planner.EmbeddingShardingPlanner(
        planner.Topology(world_size=1, compute_device="cpu"),
        constraints={config.name: fused for config in configs},
    )
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        plan = plans.collective_plan(whole, pg=dist.group.WORLD)
        model = DistributedModelParallel(whole, device=torch.device("cpu"), plan=plan)
        weights = {
            key: value.local_tensor() if hasattr(value, "local_shards") else value
            for key, value in model.state_dict().items()
        }
        dense = [weight for key, weight in model.named_parameters() if "sparse_arch" not in key]
        features = [
            torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), lengths=ids.lengths()).sync()
            for ids in (batch.sparse_features for batch in ours.batches)
        ]
        yield Learner(
            lambda i: model(ours.batches[i].dense_features, features[i]),
            [torch.optim.Adagrad(dense, fused=True, **_RATES)],
            _copied(ours.weights, [weights[key] for key in ours.weights]),
            ours.batches,
        )
    finally:
        dist.destroy_process_group()


@contextmanager
def torch_learner(shape: Shape, ours: Learner) -> Iterator[Learner]:
    """`nn.EmbeddingBag(sparse=True)`. Torch has no row-wise Adagrad, so its own stands in."""
    bags = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(
            torch.empty(c.num_embeddings, c.embedding_dim), False, mode="sum", sparse=True
        )
        for c in shape.workload.configs()
    )
    bottom, top = _mlp(DENSE_FEATURES, *shape.bottom), _mlp(shape.top_input, *shape.top)[:-1]
    first, second = torch.triu_indices(len(bags) + 1, len(bags) + 1, 1)
    features = [
        [(ids.values(), ids.offsets()[:-1]) for ids in batch.sparse_features.to_dict().values()]
        for batch in ours.batches
    ]

    def logits(number: int) -> Tensor:
        numbers = bottom(ours.batches[number].dense_features)
        pooled = [bag(*ids) for bag, ids in zip(bags, features[number], strict=True)]
        vectors = torch.stack([numbers, *pooled], 1)
        out: Tensor = top(torch.cat([numbers, (vectors @ vectors.mT)[:, first, second]], 1))
        return out

    dense = [*bottom.parameters(), *top.parameters()]
    optimizers = [
        torch.optim.Adagrad(bags.parameters(), **_RATES),
        torch.optim.Adagrad(dense, fused=True, **_RATES),
    ]
    weights = _copied(ours.weights, [*bags.parameters(), *dense])
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield Learner(logits, optimizers, weights, ours.batches, row_wise=False)


PEERS = {"torchrec": torchrec_learner, "torch": torch_learner}


def _mlp(*sizes: int) -> nn.Sequential:
    layers = [(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise(sizes)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def _copied(sources: Mapping[str, Tensor], targets: Sequence[Tensor]) -> dict[str, Tensor]:
    pairs = zip(sources.items(), targets, strict=True)
    return {key: target.detach().copy_(source) for (key, source), target in pairs}
