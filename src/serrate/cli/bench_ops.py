"""`serrate bench ops`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from serrate.bench.choices import split_names
from serrate.errors import SerrateError

_SUITES = "attention,jagged,softmax,top-k"


def bench_ops(
    suite: Annotated[str, Option(help="Some of these, with commas between.")] = _SUITES,
    small: Annotated[bool, Option("--small", help="A fiftieth of the users and items.")] = False,
    rounds: Annotated[int, Option(min=1, max=100, help="Turns of two calls each.")] = 3,
    device: Annotated[str, Option(help="cpu or cuda; auto takes the GPU if any.")] = "auto",
    out: Annotated[Path | None, Option(help="Write each suite's JSON and plot here.")] = None,
) -> None:
    """Time attention, the jagged operators, the softmax loss and top-k beside their peers."""
    import torch

    from serrate.bench.ops import attention, jagged, scoring
    from serrate.bench.ops.races import Options
    from serrate.distributed.launch import process_group

    races = attention.race_attention, jagged.race_jagged, scoring.race_softmax, scoring.race_top_k
    suites = dict(zip(split_names(_SUITES), races, strict=True))
    if unknown := set(split_names(suite)) - set(suites):
        raise SerrateError(f"there is no suite {min(unknown)!r}. Choose from {', '.join(suites)}.")
    with process_group(device) as chosen:
        for name in split_names(suite):
            torch.manual_seed(0)
            if not small:  # Compiling kernels is not charged to the first call's memory.
                suites[name](Options(1, chosen, small=True))
            suites[name](Options(rounds, chosen, small)).publish(out)
