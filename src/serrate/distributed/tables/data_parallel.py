"""Parameters that every rank holds whole, and the averaging of their gradients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from serrate.distributed import ranks
from serrate.distributed.comm.collectives import MeanAllReduce
from serrate.distributed.comm.control import ControlChannel, ControlMessage
from serrate.embedding.gradient import RowGradient, as_row_gradient
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.torch_private import after_backward

ATTRIBUTE = "_serrate_replicas"  # of the module that was sharded


class Replicas:
    """Averages gradients in one all-reduce at the end of each backward pass.

    Ranks may use different parameters. One that no rank used keeps a gradient of None, and a table
    keeps untouched the rows that no rank read, as in one process.
    """

    def __init__(self, parameters: Mapping[Tensor, Table | None], control: ControlChannel) -> None:
        self.control = control
        self.parameters = dict(parameters)  # each with its table, if it is one
        self._due = self._deferred = False
        self._pending: tuple[ControlMessage, MeanAllReduce, list[Tensor]] | None = None
        for parameter in self.parameters:
            after_each_gradient(parameter, self.notice)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied parameter has lost its hooks.
        return Replicas, (self.parameters, ControlChannel(self.control.size))

    def notice(self, _: object = None) -> None:
        """Call this during a backward pass, to have the gradients averaged when it ends."""
        self._due = True
        if not self._deferred:
            after_backward(self._average)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Backward passes in this block leave the averaging to `start` and `finish`."""
        self._due, self._deferred = False, True
        try:
            yield
        finally:
            self._deferred = False

    @torch.no_grad()
    def finish(self, needed: Iterable[Tensor] | None = None) -> None:
        """Wait for the averages, unless none of the `needed` parameters has one."""
        if self._pending is None or (
            needed is not None and self.parameters.keys().isdisjoint(needed)
        ):
            return
        (message, mean, parameters), self._pending = self._pending, None
        message.wait()
        parts = mean.wait().split_with_sizes(self._sizes(parameters))
        for parameter, values, used in zip(parameters, parts[::2], parts[1::2], strict=True):
            values, table = values.view(parameter.shape), self.parameters[parameter]
            if parameter.grad is None and not used.any():
                continue
            if table is not None and table.owned:
                rows = torch.arange(len(used), device=used.device).where(used > 0, -1)
                # A view would count an edit of any other gradient as its own.
                parameter.grad = RowGradient.from_rows(parameter, rows, values.clone())
            else:
                parameter.grad = values.to(parameter.dtype)

    def _average(self) -> None:
        if self._due:  # Of a pass's many calls, the first does the work.
            self.start()
            self.finish()

    @torch.no_grad()
    def start(self, number: float = 0) -> ControlMessage | None:
        """Begin the averaging, if any is due. The message takes `number` to all ranks."""
        if not self._due:
            return None
        self._due, self._pending = False, None  # An average begun before an error is of no use.
        message = self.control.send("the end of a backward pass", number)
        parameters = [parameter for parameter in self.parameters if parameter.requires_grad]
        if not parameters:
            message.wait()
            return message
        wide = any(parameter.dtype == torch.float64 for parameter in parameters)
        one = parameters[0].new_ones(1, dtype=torch.float64 if wide else torch.float32)
        flat = torch.cat([part for each in parameters for part in self._marked(each, one)])
        self._pending = message, MeanAllReduce(flat), parameters
        return message

    def _marked(self, parameter: Tensor, one: Tensor) -> Sequence[Tensor]:
        """A parameter's gradient and its marks of use, flat and in the type of `one`."""
        gradient = parameter.grad
        if gradient is not None and self.parameters[parameter] is None:
            return gradient.to_dense().reshape(-1).to(one), one
        if gradient is None:
            refuse_optimizer_in_backward(parameter)
        values, used = map(one.new_zeros, self._sizes([parameter]))
        if gradient is not None:
            rows, sums = as_row_gradient(gradient).summed()
            # Padding is row -1 with zeros, and adds nothing to row 0.
            values.view(parameter.shape).index_add_(0, rows.clamp(min=0), sums.to(one))
            used.index_add_(0, rows.clamp(min=0), (rows >= 0).to(one))
        return values, used

    def _sizes(self, parameters: list[Tensor]) -> list[int]:
        """Each gradient is followed by marks of use: one a row for a table, and else one."""
        marks = [1 if self.parameters[p] is None else len(p) for p in parameters]
        return [n for p, mark in zip(parameters, marks, strict=True) for n in (p.numel(), mark)]


def after_each_gradient(parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
    trains = parameter.requires_grad  # A frozen parameter takes no hook, and may be thawed later.
    parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trains)


def refuse_optimizer_in_backward(parameter: Tensor) -> None:
    """`apply_optimizer_in_backward` leaves a list of optimizers on the parameter."""
    held = [item for value in vars(parameter).values() if type(value) is list for item in value]
    if any(isinstance(item, Optimizer) for item in held):
        raise SerrateError(
            "apply_optimizer_in_backward cannot be used with shard, which replaces the tables and"
            " averages the other gradients after backward. After shard, make an optimizer from"
            " serrate.optim and call its step(), which is as fast."
        )


def replicas_of(model: nn.Module) -> Replicas | None:
    """None unless `model` is, or wraps, a module that was sharded over several ranks."""
    found = [m for m in model.modules() if ATTRIBUTE in vars(m)] if ranks.in_group() else []
    if not found:
        return None
    inside = set(found[0].parameters())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in inside:
            raise SerrateError(
                f"parameter {name!r} lies outside the module that was sharded, so each rank would"
                " train its own. Call shard once, on the whole model."
            )
    replicas: Replicas = getattr(found[0], ATTRIBUTE)
    return replicas
