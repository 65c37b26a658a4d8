"""Every optimizer's rule as it is written on paper: one row at a time, in float64."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from numpy.linalg import norm
from numpy.typing import NDArray
from torch import Tensor

from serrate.errors import SerrateError

Vector = NDArray[np.float64]


@dataclass
class PlainOptimizer:
    """What `serrate.optim.<name>` must do to tables. It shares no code with them.

    A sparse gradient touches the rows that it lists, even with zeros; a dense one touches all.
    The defaults here are not the optimizers' own, so give both sides the same options.
    """

    tables: Iterable[Tensor]
    name: str
    _: KW_ONLY
    lr: float
    eps: float = 1e-8
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    momentum: float = 0.9
    eta: float = 0.001
    max_norm: float | None = None

    def __post_init__(self) -> None:
        self.tables = list(self.tables)
        self._steps: dict[Tensor, int] = defaultdict(int)
        self._state: dict[tuple[Tensor, int], dict[str, Vector]] = {}

    def zero_grad(self) -> None:
        for table in self.tables:
            table.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for table in self.tables:
            if table.grad is None:
                continue
            self._steps[table] += 1
            for row, g in _summed_rows(table.grad).items():
                w = table[row].double().cpu().numpy()
                state = self._state.setdefault((table, row), defaultdict(lambda: np.zeros(1)))
                w = self._rule(w, g, state, self._steps[table])
                if self.max_norm and norm(w) > self.max_norm:
                    w = w * self.max_norm / norm(w)
                table[row] = torch.from_numpy(w)

    def _rule(self, w: Vector, g: Vector, state: dict[str, Vector], t: int) -> Vector:
        name, lr, wd = self.name, self.lr, self.weight_decay
        if self.decoupled_weight_decay or name == "AdamW":
            kept, wd = w * (1 - lr * wd), 0.0
        else:
            kept = w
        match name:
            case "SGD":
                return kept - lr * (g + wd * w)
            case "Adagrad" | "RowWiseAdagrad":
                g = g + wd * w
                state["s"] = state["s"] + self._square(g)
                return kept - lr * g / (np.sqrt(state["s"]) + self.eps)
            case "Adam" | "AdamW" | "PartialRowWiseAdam":
                return kept - lr * self._adam(g + wd * w, state, t)
            case "LAMB" | "PartialRowWiseLAMB":
                u = self._adam(g, state, t) + wd * w
                return kept - lr * (norm(w) / norm(u) if norm(w) and norm(u) else 1) * u
            case "LarsSGD":
                ratio = norm(w) / (norm(g) + wd * norm(w)) if norm(w) and norm(g) else 1
                state["m"] = self.momentum * state["m"] + lr * self.eta * ratio * (g + wd * w)
                return kept - state["m"]
        raise SerrateError(f"There is no optimizer {name!r}. Use a class name from serrate.optim.")

    def _adam(self, g: Vector, state: dict[str, Vector], t: int) -> Vector:
        b1, b2 = self.betas
        state["m"] = b1 * state["m"] + (1 - b1) * g
        state["v"] = b2 * state["v"] + (1 - b2) * self._square(g)
        return state["m"] / (1 - b1**t) / (np.sqrt(state["v"] / (1 - b2**t)) + self.eps)

    def _square(self, g: Vector) -> Vector:
        return np.mean(g * g, keepdims=True) if "RowWise" in self.name else g * g


def _summed_rows(gradient: Tensor) -> dict[int, Vector]:
    gradient = gradient.cpu().double()
    if not gradient.is_sparse:
        return dict(enumerate(gradient.numpy()))
    summed = gradient.coalesce()
    return dict(zip(summed.indices()[0].tolist(), summed.values().numpy(), strict=True))
