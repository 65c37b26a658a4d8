"""How much of a slow loader and a slow network each pipeline mode hides. Both are simulated."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import cycle, product
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from serrate.bench.report import Report
from serrate.bench.timing import Timing, measure, take_turns
from serrate.bench.train.dlrm import plain_loop
from serrate.distributed.comm import collectives
from serrate.pipeline import TrainPipeline
from serrate.sparse import Batch
from serrate.training.feed import Stretch

LOADING, NETWORK = 0.030, 0.010  # seconds, for a batch and for a collective
_AVOIDABLE = LOADING + 2 * NETWORK  # Sizes and ids can travel early; rows and gradients cannot.
_MODES, _CALLS = (None, "copy", "ids"), 4


def hide_latency(
    report: Report, model: nn.Module, optimizer: Optimizer, batches: Sequence[Batch], rounds: int
) -> None:
    def timed(ahead: str | None, slow: bool) -> Sequence[float]:
        source = _slowly(cycle(batches)) if slow else cycle(batches)
        run = plain_loop(model, [optimizer], source)
        if ahead:
            run = TrainPipeline(model, optimizer, ahead=ahead).run(Stretch(source, fresh=True))
        # A network lies between hosts, which share no memory.
        apart = patch.object(collectives, "link", lambda: None)
        with apart, _slow_network() if slow else nullcontext(), closing(run):
            return measure(lambda _: next(run), calls=_CALLS, warmup=2).seconds

    # Each turn is a new run, or a pipeline would read ahead in its rivals' time.
    seconds = take_turns(product(_MODES, (False, True)), lambda mode, _: timed(*mode), rounds)
    added = {}
    for ahead in _MODES:
        quick, slow = Timing(seconds[ahead, False]), Timing(seconds[ahead, True])
        added[ahead] = slow.median - quick.median
        figures = {
            "added ms": added[ahead] * 1e3,
            "hidden %": 100 * (added[None] - added[ahead]) / _AVOIDABLE,
        }
        report.add("the same, with latency", ahead or "plain loop", slow, figures)
    report.note(
        f"With latency, a batch takes {LOADING * 1e3:g} ms to load and every collective"
        f" {NETWORK * 1e3:g} ms to arrive. `hidden` is a share of the {_AVOIDABLE * 1e3:g} ms that"
        " loading and the exchanges of sizes and ids add to a plain loop. These runs exchange"
        " through gloo, as hosts do, with the latency and without."
    )


def _slowly(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        time.sleep(LOADING)
        yield batch


class _Late:
    """A collective that ends no sooner than `NETWORK` after it began."""

    def __init__(self, work: Any) -> None:
        self._work, self._due = work, time.perf_counter() + NETWORK

    def wait(self) -> None:
        self._work.wait()
        if (left := self._due - time.perf_counter()) > 0:
            time.sleep(left)


@contextmanager
def _slow_network() -> Iterator[None]:
    def delayed(start: Callable[..., Any]) -> Callable[..., _Late]:
        return lambda *args, **kwargs: _Late(start(*args, **kwargs))

    late: Any = {name: delayed(getattr(dist, name)) for name in ("all_to_all_single", "all_reduce")}
    with patch.multiple(dist, **late):
        yield
