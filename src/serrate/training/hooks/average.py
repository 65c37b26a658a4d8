"""A moving average of the weights, whose cost for a table is in the rows that a step touches."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from serrate.distributed.tables.optimizer_state import parameters_of
from serrate.embedding.gradient import as_row_gradient
from serrate.embedding.table import Table
from serrate.kernels import host_kernels
from serrate.kernels.devices import has_triton
from serrate.kernels.memory import addresses, allocate
from serrate.kernels.request import Average
from serrate.training.settings import require_number
from serrate.training.task import Hook, Task

_BLOCK = 1 << 20  # Elements handled at once, so that no temporary is the size of a table.


class MovingAverage(Hook):
    """Evaluates, and ends the run, with `average = decay * average + (1 - decay) * weight`.

    With `warmup`, step t uses a decay of at most (1 + t) / (10 + t), so that a short run is not
    held back by its initial weights. Buffers are not averaged.

    A table row that stays unchanged for n steps needs just one update, with the product of their
    decays, and gets it when it is about to change or be evaluated. `clock` is the logarithm of the
    product so far, and each row has the clock of its last update. Saving updates nothing, so a
    run's result does not depend on when it was saved.
    """

    def __init__(self, decay: float = 0.999, warmup: bool = True) -> None:
        require_number("decay", decay, most=1)
        self.decay, self.warmup = decay, warmup
        self.clock = 0.0
        self._now = torch.zeros((), dtype=torch.float64, device="cpu")  # the clock, for kernels
        self.swapped = False  # The model holds the averages, and `_state` the weights.
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._listening: list[Callable[[], None]] = []  # Each removes a listener.

    def on_start(self, task: Task) -> None:
        self.clock, self.swapped = 0.0, False
        self._state.clear()

    def on_phase_start(self, task: Task) -> None:
        if self.swapped == task.training:
            self._swap()
        self._stop_listening()
        if task.training:
            self._follow(task)

    def on_step(self, task: Task) -> None:
        if not task.training:
            return
        decay = min(self.decay, (1 + task.step) / (10 + task.step)) if self.warmup else self.decay
        self.clock += math.log(max(decay, 1e-30))
        self._now.fill_(self.clock)
        if self._dense:
            weights = [weight.to(average.dtype) for weight, average in self._dense]
            get_ema_multi_avg_fn(decay)([average for _, average in self._dense], weights, None)

    def on_end(self, task: Task) -> None:
        if not self.swapped:
            self._swap()
        self.on_error(task)

    def on_error(self, task: Task) -> None:
        self._stop_listening()

    def state_dict(self) -> dict[str, Any]:
        return {"clock": self.clock, "swapped": self.swapped}

    def parameter_state(self) -> dict[Tensor, dict[str, Tensor]]:
        return self._state

    def _follow(self, task: Task) -> None:
        """Take on the parameters that train. Only an owned table tells which rows change."""
        model, on_cards = task.model, set[Table]()
        sharers = defaultdict(list)
        for module in model.modules():
            if isinstance(module, Table) and module.owned:
                sharers[module.weight].append(module)
        tables = {weight: own[0] for weight, own in sharers.items()}
        self._dense: list[tuple[Tensor, Tensor]] = []
        self._now.fill_(self.clock)
        for weight in model.parameters():
            if weight not in self._state and weight.requires_grad:
                dtype = torch.promote_types(weight.dtype, torch.float32)
                average = allocate(weight.shape, dtype, weight.device).copy_(weight.detach())
                self._state[weight] = {"average": average}
                if weight in tables:
                    clocks = allocate(weight.shape[:1], torch.float64, weight.device)
                    self._state[weight]["clock"] = clocks.fill_(self.clock)
            state = self._state.get(weight, {})
            if "clock" in state and weight.is_cuda and not tables[weight].maps and has_triton():
                on_cards.add(tables[weight])
            elif "clock" in state:
                for table in sharers[weight]:  # The optimizer knows any one of them.
                    self._attach(table, state)
            elif state:
                self._dense.append((weight, state["average"]))
        for optimizer in task.optimizers if on_cards else ():
            own = [tables[w] for w in parameters_of(optimizer) if tables.get(w) in on_cards]
            hook = optimizer.register_step_pre_hook(partial(self._catch_up_on_cards, own))
            self._listening.append(hook.remove)

    def _attach(self, table: Table, state: dict[str, Tensor]) -> None:
        self._listen(table.reset_listeners, self._restart, table)
        if table.weight.dtype == torch.float32 and not table.cache and host_kernels(table.weight):
            table.average = Average(state["average"], state["clock"], self._now)
            self._listening.append(partial(setattr, table, "average", None))
        else:
            self._listen(table.listeners, self._catch_up, table)

    def _listen(self, listeners: list[Any], method: Callable[..., None], table: Table) -> None:
        listeners.append(listener := partial(method, table, **self._state[table.weight]))
        self._listening.append(partial(listeners.remove, listener))

    def _stop_listening(self) -> None:
        while self._listening:
            self._listening.pop()()

    def _catch_up_on_cards(self, tables: list[Table], *_: object) -> None:
        """A listener is told the rows, for which the host would have to wait."""
        from serrate.kernels.cuda.averaging import Averaged, catch_up

        by_card = defaultdict(list)
        for weight in (table.weight for table in tables):
            if weight.grad is not None:
                state, pieces = self._state[weight], as_row_gradient(weight.grad).pieces()
                entry = Averaged(weight, pieces, state["average"], state["clock"])
                by_card[weight.device].append(entry)
        for owed in by_card.values():
            catch_up(owed, self.clock)

    def _catch_up(self, table: Table, rows: Tensor, average: Tensor, clock: Tensor) -> None:
        weight = table.weight
        if table.device.type == "cpu" and weight.dtype == torch.float32:
            from serrate.kernels.cpu.averaging import catch_up

            # A step's own arithmetic, so that a cache changes no rounding.
            tensors = table.read_rows(rows), average, clock, rows
            addresses(*tensors, of=[torch.float32, torch.float64, torch.int64])  # checks them
            catch_up(*[tensor.numpy() for tensor in tensors], self.clock)
        else:
            rows = rows.to(average.device)
            weights = table.read_rows(rows).to(average)
            average[rows] = _blend(weights, average[rows], self.clock - clock[rows])
            clock[rows] = self.clock

    def _restart(self, table: Table, rows: Tensor, average: Tensor, clock: Tensor) -> None:
        """These rows were given to new ids, which must not inherit the old ones' averages."""
        rows = rows.to(average.device)
        average[rows] = table.read_rows(rows).to(average)
        clock[rows] = self.clock

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, state in self._state.items():
            weight, held = torch.atleast_1d(parameter, state["average"])
            step = max(1, _BLOCK // max(1, math.prod(weight.shape[1:])))
            for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
                leaving, arriving = weight[rows].to(held.dtype, copy=True), held[rows]
                if "clock" in state and not self.swapped:
                    arriving = _blend(leaving, arriving, self.clock - state["clock"][rows])
                    state["clock"][rows] = self.clock
                weight[rows] = arriving
                held[rows] = leaving
        self.swapped = not self.swapped


def _blend(weights: Tensor, averages: Tensor, elapsed: Tensor) -> Tensor:
    return weights.lerp(averages, elapsed.exp().to(weights.dtype).unsqueeze(1))
