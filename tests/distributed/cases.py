"""A model with every sort of table, its batches, and the plain loop that others must equal."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from serrate import (
    Batch,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    TrainPipeline,
    optim,
    shard,
)
from serrate.distributed import Cluster
from serrate.distributed.plan.placement import KINDS
from serrate.distributed.tables.regions import TensorShard
from serrate.testing import assert_same_weights

EXACT = ["copy", "ids", "rows", "lookup"]
# The rows of each feature's table, and the least and most ids in a bag.
FEATURES = {"user": (50, 1, 1), "item": (40, 0, 2), "seen": (40, 0, 9), "flag": (2, 1, 1)}

on_two = pytest.mark.parametrize("world", [2])
on_three = pytest.mark.parametrize("world", [3])
on_two_and_three = pytest.mark.parametrize("world", [2, 3])
every_kind = pytest.mark.parametrize("kind", KINDS)


class Model(nn.Module):
    prepared = staticmethod(list)

    def __init__(self, device=None, **options):
        super().__init__()
        self.bags = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(50, 8, "user", **options),
                EmbeddingBagConfig(40, 8, "item", feature_names=["item", "seen"], pooling="mean"),
                EmbeddingBagConfig(2, 8, "flag"),
            ],
            is_weighted=True,
            device=device,
        )
        history = EmbeddingConfig(40, 8, "history", feature_names=["seen"], **options)
        self.sequences = EmbeddingCollection([history], device=device)
        self.head = nn.Linear(3 + 32 + 8, 1)

    def forward(self, batch):
        return self.score(batch, self.bags(batch.sparse_features).values())

    def score(self, batch, pooled):
        seen = self.sequences(batch.sparse_features)["seen"]
        bag = torch.repeat_interleave(seen.lengths())
        history = torch.zeros(len(batch), 8).index_add(0, bag, seen.values().tanh())
        logits = self.head(torch.cat([batch.dense_features, pooled, history], 1))[:, 0]
        return (logits - batch.labels).square().sum() / max(len(batch), 1), logits.detach()


class Branches(Model):
    def forward(self, batch):
        pooled = self.bags(batch.sparse_features).values()
        return self.score(batch, pooled * 2 if batch.labels.sum() > 0 else pooled.sin())


class Replaces(Model):
    def forward(self, batch):
        features = batch.sparse_features
        if batch.labels.sum() > 0:  # On some ranks and not on others.
            features = features.with_values(features.values() // 2)
        return self.score(batch, self.bags(features).values())


class EditsInPlace(Model):
    def forward(self, batch):
        if batch.labels.sum() > 0:
            batch.sparse_features.values().floor_divide_(2)
        return super().forward(batch)


class CallsTwice(Model):
    def forward(self, batch):
        features = batch.sparse_features
        halved = self.bags(features.with_values(features.values() // 2)).values()
        return self.score(batch, self.bags(features).values() * halved)


class RepairsItsIds(Model):
    @staticmethod
    def prepared(batches):
        for batch in batches:
            batch.sparse_features.values().add_(1000)
        return batches

    def forward(self, batch):
        batch.sparse_features.values().remainder_(2)
        return super().forward(batch)


UNUSUAL = [Branches, Replaces, EditsInPlace, CallsTwice, RepairsItsIds]


class Pooled(Model):
    """All its lookups are in `bags`, where `stale_loop` can make them early."""

    def score(self, batch, pooled):
        logits = self.head(torch.cat([batch.dense_features, pooled, pooled[:, :8]], 1))[:, 0]
        return (logits - batch.labels).square().mean(), logits


def new_model(kind=Model, **options):
    torch.manual_seed(1)
    return kind(**options)


def sharded(model, kind=None, **options):
    """The host-aware kinds get hosts of two ranks, so that three ranks span two hosts."""
    return shard(model, kind, cluster=Cluster(dist.get_world_size(), ranks_per_host=2), **options)


def new_optimizers(model, name="RowWiseAdagrad"):
    """Two, so that `lookup` has a dense step to work beside."""
    rates = {"lr": 0.05} if "SGD" in name else {"lr": 0.05, "eps": 1e-3}
    return [getattr(optim, name)(part, **rates) for part in optim.split_parameters(model)]


def new_batches(count, rows=12, seed=0):
    random = torch.Generator().manual_seed(seed)

    def draw(low, high, size):
        return torch.randint(low, high, (size,), generator=random)

    def batch():
        lengths = {key: draw(least, most + 1, rows) for key, (_, least, most) in FEATURES.items()}
        ids = torch.cat([draw(0, FEATURES[key][0], int(n.sum())) for key, n in lengths.items()])
        weights = torch.rand(len(ids), generator=random)
        features = KeyedJaggedTensor(list(lengths), ids, weights, torch.cat([*lengths.values()]))
        numbers = torch.randn(rows, 4, generator=random)
        return Batch(numbers[:, :3], features, numbers[:, 3])

    return [batch() for _ in range(count)]


def mine(batches, sizes=None):
    """This rank's run of each batch's rows: an equal share, or `sizes[rank]`."""
    rank, world = dist.get_rank(), dist.get_world_size()
    return [
        batch.select_rows(torch.arange(len(batch)).split(sizes or len(batch) // world)[rank])
        for batch in batches
    ]


def plain_loop(model, optimizers, batches):
    losses = []
    for batch in batches:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss, _ = model(batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses


def piped(model, batches, ahead="ids", **options):
    pipeline = TrainPipeline(model, new_optimizers(model), ahead=ahead, **options)
    return pipeline, [loss.item() for loss, _ in pipeline.run(batches)]


def stale_loop(model, batches):
    optimizers = new_optimizers(model)
    pooled = model.bags(batches[0].sparse_features).values()
    for batch, following in zip(batches, [*batches[1:], batches[0]], strict=True):
        loss, _ = model.score(batch, pooled)
        pooled = model.bags(following.sparse_features).values()
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def trained(model, batches, name="RowWiseAdagrad"):
    plain_loop(model, new_optimizers(model, name), batches)
    return model


def whole(model):
    return {
        key: value.full_tensor() if isinstance(value, TensorShard) else value
        for key, value in model.state_dict().items()
    }


def assert_close(model, expected, atol=1e-5):
    assert_same_weights(whole(model), whole(expected), atol=atol)


def assert_identical(model, expected):
    assert_same_weights(whole(model), whole(expected), rtol=0, atol=0)


def bags_of(**features):
    rows = zip(*features.values(), strict=True)
    return KeyedJaggedTensor.from_rows([dict(zip(features, row, strict=True)) for row in rows])
