"""Plain torch: `nn.EmbeddingBag(sparse=True)`. It has no row-wise Adagrad, so its own stands in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from serrate.bench.peers import Unable, need_multiples
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import Contender, copied, optimizer_from
from serrate.bench.train.dlrm import DENSE_FEATURES, RATES, Learner, Shape
from serrate.sparse import Batch, KeyedJaggedTensor
from serrate.testing import PlainBags


def tables(traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None) -> Contender:
    with torch.device("meta"):
        plain = PlainBags(traffic.configs, traffic.weighted)
    bags = list(plain.to_empty(device=traffic.device).embedding_bags.values())
    inputs = [_by_table(request) for request in traffic.requests]
    return Contender(
        lambda request: torch.cat([b(*i) for b, i in zip(bags, inputs[request], strict=True)], 1),
        copied(weights, plain.parameters()),
        optimizer_from(torch.optim, optimizer and optimizer.removeprefix("RowWise"), plain),
        same_rule=optimizer != "RowWiseAdagrad",
    )


def quantized(traffic: Traffic, weights: Sequence[Tensor], bits: int) -> Contender:
    """Torch's quantized bags lay a row out as we do."""
    if bits == 16 or traffic.device.type != "cpu":
        raise Unable("its quantized bags are raced at 8, 4 and 2 bits, on the CPU")
    need_multiples(traffic.widths, 8 // bits)
    size = "byte" if bits == 8 else f"{bits}bit"
    pool = getattr(torch.ops.quantized, f"embedding_bag_{size}_rowwise_offsets")
    inputs = [_by_table(request) for request in traffic.requests]

    def lookup(request: int) -> Tensor:
        pooled = [
            pool(rows, ids, offsets, per_sample_weights=factors, include_last_offset=True)
            for rows, (ids, offsets, factors) in zip(weights, inputs[request], strict=True)
        ]
        return torch.cat(pooled, 1)

    return Contender(lookup, weights)


@contextmanager
def learner(
    shape: Shape, weights: Mapping[str, Tensor], batches: Sequence[Batch]
) -> Iterator[Learner]:
    bags = nn.ModuleList(
        nn.EmbeddingBag.from_pretrained(
            torch.empty(c.num_embeddings, c.embedding_dim), False, mode="sum", sparse=True
        )
        for c in shape.workload.configs()
    )
    bottom, top = _mlp(DENSE_FEATURES, *shape.bottom), _mlp(shape.top_input, *shape.top)[:-1]
    first, second = torch.triu_indices(len(bags) + 1, len(bags) + 1, 1)
    features = [
        [(ids, offsets[:-1]) for ids, offsets, _ in _by_table(batch.sparse_features)]
        for batch in batches
    ]

    def logits(number: int) -> Tensor:
        numbers = bottom(batches[number].dense_features)
        pooled = [bag(*ids) for bag, ids in zip(bags, features[number], strict=True)]
        vectors = torch.stack([numbers, *pooled], 1)
        out: Tensor = top(torch.cat([numbers, (vectors @ vectors.mT)[:, first, second]], 1))
        return out

    dense = [*bottom.parameters(), *top.parameters()]
    optimizers = [
        torch.optim.Adagrad(bags.parameters(), **RATES),
        torch.optim.Adagrad(dense, fused=True, **RATES),
    ]
    own = dict(zip(weights, copied(weights.values(), [*bags.parameters(), *dense]), strict=True))
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield Learner(logits, optimizers, own, batches, row_wise=False)


def _by_table(request: KeyedJaggedTensor) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    return [(j.values(), j.offsets(), j.weights_or_none()) for j in request.to_dict().values()]


def _mlp(*sizes: int) -> nn.Sequential:
    layers = [(nn.Linear(*pair), nn.ReLU(inplace=True)) for pair in pairwise(sizes)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))
