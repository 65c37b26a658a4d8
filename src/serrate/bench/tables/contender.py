"""Serrate's tables and each peer's, behind one interface."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

import serrate.optim
from serrate.bench.peers import Unable, load_peer
from serrate.bench.tables.cases import Traffic
from serrate.embedding import EmbeddingBagCollection, quantize

RATES = {"lr": 0.01, "eps": 1e-8}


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
        optimizer_from(serrate.optim, optimizer, tables),
        module=tables,
    )


def peer_tables(
    name: str, traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None, bits: int = 32
) -> Contender:
    if name == "torchrec" and bits != 32:
        raise Unable("its quantized collection is FBGEMM's module")
    peer = load_peer(name)
    build, setting = (peer.tables, optimizer) if bits == 32 else (peer.quantized, bits)
    contender: Contender = build(traffic, weights, setting)
    return contender


def optimizer_from(
    package: ModuleType, name: str | None, tables: torch.nn.Module
) -> torch.optim.Optimizer | None:
    rates = {"lr": RATES["lr"]} if name == "SGD" else RATES
    return getattr(package, name)(tables.parameters(), **rates) if name else None


def copied(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> list[Tensor]:
    return [t.detach().copy_(source) for source, t in zip(sources, targets, strict=True)]
