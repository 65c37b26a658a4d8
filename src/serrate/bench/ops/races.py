"""What the operators' benchmarks share: users' lengths, and a race that is checked first."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from serrate.bench.report import Report
from serrate.bench.tables.memory import watch_memory
from serrate.bench.timing import check_agreement, race

Work = Callable[[], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Options:
    rounds: int
    device: torch.device
    small: bool  # a fiftieth of the users, queries and items

    def count(self, full: int) -> int:
        return max(full // 50, 4) if self.small else full

    def lengths(self, users: int, longest: int) -> Tensor:
        """Spread as in MovieLens: at least 20, a median near 96, and a long tail."""
        ranks = (torch.arange(self.count(users)) + 0.5) / self.count(users)
        lengths: Tensor = (20 + 76 * (1.2 * torch.special.ndtri(ranks)).exp()).clamp(max=longest)
        return lengths[torch.randperm(len(ranks))].long().to(self.device)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, requires_grad=True)


def with_gradients(forward: Callable[[], Tensor], inputs: Sequence[Tensor], pull: Tensor) -> Work:
    def work() -> dict[str, Tensor]:
        gradients = torch.autograd.grad(out := forward(), inputs, pull, allow_unused=True)
        named = {f"gradient {n}": each for n, each in enumerate(gradients) if each is not None}
        return {"result": out.detach(), **named}

    return work


def add_race(
    report: Report,
    case: str,
    works: Mapping[str, Work],
    options: Options,
    comparable: Callable[[Tensor], Tensor] = lambda result: result,
    memory: bool = False,
) -> None:
    """Memory is that of the first call, since later ones find freed blocks to use again."""
    results, figures = {}, {}
    for name, work in works.items():
        peak = watch_memory(options.device) if memory and sys.platform == "linux" else None
        found = work()
        figures[name] = {"peak MB": peak() / 1e6} if peak else {}
        results[name] = {key: comparable(each) for key, each in found.items()}
    check_agreement(results, rtol=1e-3, atol=1e-3)
    del results
    steps = {name: partial(lambda work, _: work(), work) for name, work in works.items()}
    timings = race(steps, rounds=options.rounds, calls=2, warmup=0, device=options.device)
    report.add_race(case, timings, figures)
