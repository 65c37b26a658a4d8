"""Serrate's tables and each peer's, behind one interface and starting from the same weights.

Everything that a data loader could prepare (offsets, the peer's own types) is prepared untimed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import serrate.optim
from serrate.bench.tables.cases import Traffic
from serrate.embedding import EmbeddingBagCollection, quantize
from serrate.kernels.reference.rows import scales_and_biases
from serrate.kernels.request import code_bytes
from serrate.sparse import KeyedJaggedTensor
from serrate.testing import PlainBags

_RATES = {"lr": 0.01, "eps": 1e-8}


class Unable(Exception):
    """A peer is not installed, or does not do this work."""


@dataclass
class Contender:
    lookup: Callable[[int], Tensor]  # of the request with this number
    weights: Sequence[Tensor]
    optimizer: torch.optim.Optimizer | None = None  # unless the update is fused into backward
    same_rule: bool = True
    module: torch.nn.Module | None = None  # ours alone, to be saved and loaded

    def step(self, request: int, gradient: Tensor) -> Tensor:
        output = self.lookup(request)
        output.backward(gradient)
        if self.optimizer:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return output


def serrate_tables(traffic: Traffic, optimizer: str | None, bits: int = 32) -> Contender:
    """Our tables, through the public modules, with every check on."""
    tables = EmbeddingBagCollection(traffic.configs, traffic.weighted, traffic.device)
    tables = tables if bits == 32 else quantize(tables, bits)
    state = tables.state_dict()
    return Contender(
        lambda request: tables(traffic.requests[request]).values(),
        [state[f"embedding_bags.{config.name}.weight"] for config in traffic.configs],
        _optimizer(serrate.optim, optimizer, tables),
        module=tables,
    )


def fbgemm_tables(traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None) -> Contender:
    """FBGEMM's training module, with the optimizer fused and its default bounds check."""
    with needs("fbgemm_gpu"):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
    _need_widths_of(4, traffic)
    place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    if traffic.device.type == "cuda":
        place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    rule = {"Adagrad": "ADAGRAD", "RowWiseAdagrad": "ROWWISE_ADAGRAD"}.get(optimizer or "", "SGD")
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weight.shape, *place) for weight in weights],
        optimizer=fbgemm.OptimType[f"EXACT_{rule}"],
        learning_rate=_RATES["lr"],
        eps=_RATES["eps"],
        device=traffic.device,
    )
    inputs = [(r.values(), r.offsets(), r.weights_or_none()) for r in traffic.requests]
    return Contender(
        lambda request: module(*inputs[request]),
        _copied(weights, module.split_embedding_weights()),
    )


def fbgemm_quantized(traffic: Traffic, weights: Sequence[Tensor], bits: int) -> Contender:
    """FBGEMM's inference module, holding our codes, with the int32 ids that it prefers."""
    with needs("fbgemm_gpu"):
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm
    _need_widths_of(32 // bits, traffic)
    kind = fbgemm.SparseType["FP16" if bits == 16 else f"INT{bits}"]
    place = fbgemm.EmbeddingLocation["DEVICE" if traffic.device.type == "cuda" else "HOST"]
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(c.name, c.num_embeddings, c.embedding_dim, kind, place) for c in traffic.configs],
        output_dtype=fbgemm.SparseType.FP32,
        device=traffic.device,
    )
    module.initialize_weights()
    tables = zip(traffic.configs, weights, module.split_embedding_weights(), strict=True)
    for config, rows, (codes, ends) in tables:
        codes.copy_(rows.view(torch.uint8)[:, : code_bytes(config.embedding_dim, bits)])
        if ends is not None:
            ends.copy_(scales_and_biases(rows, config.embedding_dim, bits).half().view(torch.uint8))
    inputs = [(r.values().int(), r.offsets().int(), r.weights_or_none()) for r in traffic.requests]
    return Contender(lambda request: module(*inputs[request]), weights)


def torchrec_tables(
    traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None
) -> Contender:
    """TorchRec's fused collection, its fastest in one process."""
    with needs("torchrec"):
        import torchrec
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
    _need_widths_of(4, traffic)
    configs = [
        torchrec.EmbeddingBagConfig(
            c.num_embeddings, c.embedding_dim, c.name, feature_names=list(c.feature_names)
        )
        for c in traffic.configs
    ]
    rule = getattr(
        torchrec.optim if optimizer == "RowWiseAdagrad" else torch.optim, optimizer or "SGD"
    )
    module = FusedEmbeddingBagCollection(configs, rule, _RATES, traffic.weighted, traffic.device)
    inputs = [
        torchrec.KeyedJaggedTensor(
            r.keys(), r.values(), r.weights_or_none(), r.lengths(), r.offsets()
        ).sync()
        for r in traffic.requests
    ]
    return Contender(
        lambda request: module(inputs[request]).values(),
        _copied(weights, [module.embedding_bags[c.name].weight for c in configs]),
    )


def torch_tables(traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None) -> Contender:
    """`nn.EmbeddingBag(sparse=True)`. Torch has no row-wise Adagrad, so its own stands in."""
    with torch.device("meta"):
        plain = PlainBags(traffic.configs, traffic.weighted)
    bags = list(plain.to_empty(device=traffic.device).embedding_bags.values())
    inputs = [_by_table(request) for request in traffic.requests]
    return Contender(
        lambda request: torch.cat([b(*i) for b, i in zip(bags, inputs[request], strict=True)], 1),
        _copied(weights, list(plain.parameters())),
        _optimizer(torch.optim, optimizer and optimizer.removeprefix("RowWise"), plain),
        same_rule=optimizer != "RowWiseAdagrad",
    )


def torch_quantized(traffic: Traffic, weights: Sequence[Tensor], bits: int) -> Contender:
    """Torch's quantized bags, which lay a row out as we do."""
    if bits == 16 or traffic.device.type != "cpu":
        raise Unable("its quantized bags are raced at 8, 4 and 2 bits, on the CPU")
    _need_widths_of(8 // bits, traffic)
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


TRAINED = {"fbgemm": fbgemm_tables, "torchrec": torchrec_tables, "torch": torch_tables}
QUANTIZED = {"fbgemm": fbgemm_quantized, "torch": torch_quantized}


def peer_tables(
    peer: str, traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None, bits: int = 32
) -> Contender:
    if bits == 32:
        return TRAINED[peer](traffic, weights, optimizer)
    if peer not in QUANTIZED:
        raise Unable("its quantized collection is FBGEMM's module")
    return QUANTIZED[peer](traffic, weights, bits)


def _optimizer(
    package: Any, name: str | None, tables: torch.nn.Module
) -> torch.optim.Optimizer | None:
    rates = {"lr": _RATES["lr"]} if name == "SGD" else _RATES
    return getattr(package, name)(tables.parameters(), **rates) if name else None


def _by_table(request: KeyedJaggedTensor) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    return [(j.values(), j.offsets(), j.weights_or_none()) for j in request.to_dict().values()]


def _copied(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    return [t.detach().copy_(source) for source, t in zip(sources, targets, strict=True)]


def _need_widths_of(multiple: int, traffic: Traffic) -> None:
    if any(config.embedding_dim % multiple for config in traffic.configs):
        raise Unable(f"it takes only widths that are multiples of {multiple}")


@contextmanager
def needs(package: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Unable(f"{error.name or package} is not installed") from error
