"""An MLP's forward and backward passes against the same layers in plain torch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from serrate.bench.report import OURS, Report
from serrate.bench.timing import disagreement, race
from serrate.models import MLP

# A batch size, and the widths from the input's on.
SHAPES = (
    (64, (256, 128, 64)),
    (4096, (112, 128, 64)),
    (2048, (367, 512, 256)),
    (256, (1024, 1024, 512)),
    (2048, (1024, 1024)),
    (2048, (479, 1024, 1024, 512, 256)),
    (1024, (2048, 2048, 2048)),
)


def race_layers(shapes: Sequence[tuple[int, Sequence[int]]], rounds: int) -> Report:
    report = Report("train-layers", "Dense layers with ReLU, forward and backward")
    for batch, sizes in shapes:
        _race(report, batch, sizes, rounds)
    return report


def _race(report: Report, batch: int, sizes: Sequence[int], rounds: int) -> None:
    torch.manual_seed(0)
    ours = MLP(sizes[0], sizes[1:])
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(*n), nn.ReLU()) for n in pairwise(sizes)))
    plain.load_state_dict(dict(zip(plain.state_dict(), ours.parameters(), strict=True)))
    x, pull = torch.randn(batch, sizes[0], requires_grad=True), torch.randn(batch, sizes[-1])

    def gradients(model: nn.Module) -> Sequence[Tensor]:
        return torch.autograd.grad(model(x), [x, *model.parameters()], pull)

    # By norm, since rounding can put a value on the other side of a ReLU.
    for found, expected in zip(gradients(ours), gradients(plain), strict=True):
        if not (error := (found - expected).norm() / expected.norm()) < 0.01:
            raise disagreement("torch", OURS, f"a gradient is {error:.1%} away from ours")
    steps = {OURS: lambda _: gradients(ours), "torch": lambda _: gradients(plain)}
    case = f"B={batch}, {'-'.join(map(str, sizes))}"
    report.add_race(case, race(steps, rounds=rounds, calls=2, warmup=1))
