"""The DLRM that the benchmarks train, and one interface to each library's form of it.

Tables take row-wise Adagrad and dense layers Adagrad, in the fastest form that each library has.
"""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.embedding import EmbeddingBagCollection
from serrate.models import DLRM
from serrate.optim import RowWiseAdagrad
from serrate.sparse import Batch
from serrate.testing import Workload

DENSE_FEATURES = 13
RATES: dict[str, Any] = {"lr": 0.001, "eps": 1e-8}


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

    @property
    def operations(self) -> int:
        """The FLOPs of a step's products: one forward and two backward, but none for the data."""
        layers = [*pairwise([DENSE_FEATURES, *self.bottom]), *pairwise([self.top_input, *self.top])]
        pairs = (self.top_input - self.bottom[-1]) * self.bottom[-1]
        products = 3 * (sum(inputs * outputs for inputs, outputs in layers) + pairs)
        return 2 * self.workload.batch * (products - DENSE_FEATURES * self.bottom[0])

    def model(self) -> DLRM:
        tables = EmbeddingBagCollection(self.workload.configs())
        return DLRM(tables, DENSE_FEATURES, self.bottom, self.top)

    def batches(self, count: int) -> list[Batch]:
        rows = self.workload.batch
        return [
            Batch(torch.randn(rows, DENSE_FEATURES), ids, torch.rand(rows, self.top[-1]).round())
            for ids in self.workload.requests(count)
        ]


SHAPES = (
    Shape(Workload(26, 200_000, 16, 2048, alpha=1.15), (512, 256, 64, 16), (512, 256, 1)),
    Shape(Workload(26, 200_000, 64, 2048, alpha=1.15), (128, 64), (256, 128, 1)),
)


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
    model = shape.model()
    return Learner(
        lambda i: model(batches[i].dense_features, batches[i].sparse_features),
        [RowWiseAdagrad(model.parameters(), **RATES)],
        model.state_dict(),
        batches,
    )


def plain_loop(
    model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], batches: Iterable[Batch]
) -> Generator[tuple[Any, Any], None, None]:
    for batch in batches:
        loss, output = model(batch)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        yield loss, output
