"""TorchRec's DLRM over the running ranks: its own plan, fused tables and its sparse pipeline."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, cycle

import torch
import torch.distributed as dist
from torch import Tensor

from serrate.bench.tables.contender import needs
from serrate.bench.train.dlrm import DENSE_FEATURES, Shape
from serrate.sparse import Batch


def torchrec_losses(
    shape: Shape, weights: Mapping[str, Tensor], batches: Sequence[Batch], lr: float, eps: float
) -> Iterator[Tensor]:
    """The loss of each step from these `weights`, going round the batches without end."""
    with needs("torchrec"):
        import torchrec
        from torchrec.datasets.utils import Batch as TheirBatch
        from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, planner
        from torchrec.models import dlrm
        from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    logging.getLogger("torchrec").setLevel(logging.ERROR)  # Its planner has advice for clusters.
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="torchrec")
    configs = [
        torchrec.EmbeddingBagConfig(
            c.num_embeddings, c.embedding_dim, c.name, feature_names=list(c.feature_names)
        )
        for c in shape.workload.configs()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    rates = {"lr": lr, "eps": eps}
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, tables.parameters(), rates)
    whole = dlrm.DLRMTrain(dlrm.DLRM(tables, DENSE_FEATURES, list(shape.bottom), list(shape.top)))
    fused = planner.ParameterConstraints(compute_kernels=["fused"])
    plan = planner.EmbeddingShardingPlanner(
        planner.Topology(world_size=dist.get_world_size(), compute_device="cpu"),
        batch_size=len(batches[0]),
        constraints={config.name: fused for config in configs},
    ).collective_plan(whole, pg=dist.group.WORLD)
    cpu = torch.device("cpu")
    model = DistributedModelParallel(whole, device=cpu, plan=plan)
    for key, value in model.state_dict().items():
        source = weights[key.removeprefix("model.")]
        if not hasattr(value, "local_shards"):
            value.copy_(source)
            continue
        for part in value.local_shards():
            (row, column), (rows, width) = part.metadata.shard_offsets, part.metadata.shard_sizes
            part.tensor.copy_(source[row : row + rows, column : column + width])

    dense = [weight for key, weight in model.named_parameters() if "sparse_arch" not in key]
    optimizer = torch.optim.Adagrad(dense, lr=lr, eps=eps, fused=True)
    pipeline = TrainPipelineSparseDist(model, optimizer, cpu)
    converted = []
    for batch in batches:
        ids, labels = batch.sparse_features, batch.labels
        assert labels is not None
        features = torchrec.KeyedJaggedTensor(ids.keys(), ids.values(), lengths=ids.lengths())
        converted.append(TheirBatch(batch.dense_features, features.sync(), labels[:, 0]))
    endless = cycle(converted)
    return (pipeline.progress(endless)[0] for _ in count())
