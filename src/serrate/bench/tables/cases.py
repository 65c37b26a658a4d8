"""The shapes that `serrate bench tables` runs, and the requests for one of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from serrate.embedding import EmbeddingBagConfig
from serrate.errors import SerrateError
from serrate.sparse import KeyedJaggedTensor
from serrate.testing import Workload

_CPU = torch.device("cpu")
STANDARD = (
    Workload(26, 200_000, 16, 4096, 1, alpha=1.15),
    Workload(26, 200_000, 64, 2048, 1, alpha=1.15),
    Workload(8, 1_000_000, 128, 2048, 20, alpha=1.15),
    Workload(8, 1_000_000, 64, 2048, 20),
)
MANY = (
    Workload(26, 100_000, 16, 64, 1, alpha=1.15),
    Workload(120, 20_000, 16, 128, 2, alpha=1.15, poisson=True),
    Workload(400, 10_000, 16, 512, 1, alpha=1.15),
)
VARIED = (
    Workload(1, 10_000_000, 32, 8192, 20, alpha=1.05),
    Workload(60, 50_000, 32, 256, 2, alpha=1.15, poisson=True),
    Workload(16, 200_000, 24, 2048, 5, alpha=1.15, poisson=True),
    Workload(4, 200_000, 260, 1024, 10, alpha=1.15, poisson=True),
    Workload(6, 200_000, (8, 16, 32, 64, 96, 128), 2048, 8, sigma=4, weighted=True),
    Workload.mlperf(alpha=1.05),
)


@dataclass(frozen=True)
class Case:
    """A training step on a workload, or with `lookup_bits` a lookup alone."""

    workload: Workload
    lookup_bits: int | None = None


def suite_cases(suite: str, device: torch.device) -> list[Case]:
    match suite:
        case "standard":
            return [Case(replace(w, poisson=vary)) for vary in (False, True) for w in STANDARD]
        case "many":
            return [Case(workload) for workload in MANY]
        case "varied":
            return [Case(workload) for workload in VARIED]
        case "quantized":
            return [Case(workload, bits) for bits in (8, 4) for workload in STANDARD]
    # Three copies of these tables, ours and torch's with its state, fill half of a card of 80 GB.
    mlperf = Workload.mlperf(4_000_000, 8192) if device.type == "cuda" else Workload.mlperf()
    return [Case(mlperf, 32), Case(mlperf)]


@dataclass(frozen=True)
class Traffic:
    """Summed tables, each read by one feature, and requests whose keys are in the tables' order."""

    name: str
    configs: list[EmbeddingBagConfig]
    requests: list[KeyedJaggedTensor]
    device: torch.device

    @staticmethod
    def of(
        name: str,
        configs: Sequence[EmbeddingBagConfig],
        requests: Sequence[KeyedJaggedTensor],
        device: torch.device = _CPU,
    ) -> "Traffic":
        ready = [
            KeyedJaggedTensor(
                r.keys(), r.values(), r.weights_or_none(), r.lengths(), r.offsets()
            ).to(device)
            for r in requests
        ]
        return Traffic(name, [replace(c, init_fn=_tile) for c in configs], ready, device)

    @staticmethod
    def generate(workload: Workload, count: int, device: torch.device) -> "Traffic":
        configs = workload.configs()
        check_room(configs, device)
        return Traffic.of(str(workload), configs, workload.requests(count), device)

    @property
    def weighted(self) -> bool:
        return self.requests[0].weights_or_none() is not None

    @property
    def widths(self) -> list[int]:
        return [config.embedding_dim for config in self.configs]

    def gradient(self) -> Tensor:
        """Positive, so that no row's sum cancels to a sign that Adagrad would blow up."""
        shape = self.requests[0].stride(), sum(self.widths)
        return torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(self.device)

    def ids(self, request: int) -> list[Tensor]:
        """One tensor a table."""
        return [jagged.values() for jagged in self.requests[request].to_dict().values()]


def _tile(weight: Tensor) -> Tensor:
    """Repeat a block of random rows: drawing them all would take longer than the benchmark."""
    block = torch.empty(4093, weight.shape[1], device=weight.device).uniform_(-0.1, 0.1)
    for part in weight.detach().split(len(block)):
        part.copy_(block[: len(part)])
    return weight


def check_room(configs: Sequence[EmbeddingBagConfig], device: torch.device) -> None:
    needed = 3 * 4 * sum(config.num_embeddings * config.embedding_dim for config in configs)
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[1]
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > room:
        raise SerrateError(
            f"Our tables, a peer's and its optimizer state need {needed / 1e9:.1f} GB, and"
            f" {device} has {room / 1e9:.1f} GB. Pick a smaller case with --case, or lower --rows."
        )
