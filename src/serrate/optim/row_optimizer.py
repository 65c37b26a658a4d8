"""What the optimizers share: owning tables, keeping state, and launching one step for all."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, wraps
from inspect import unwrap
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from serrate.embedding.gradient import RowGradient, as_row_gradient
from serrate.embedding.table import Table, live_tables
from serrate.errors import SerrateError
from serrate.kernels import backend_for
from serrate.kernels.memory import addressable, allocate, is_intercepted, overlap
from serrate.kernels.reference.stepping import update_rows
from serrate.kernels.request import Target
from serrate.kernels.rules import RULES, Dense, Settings
from serrate.kernels.untraced import untraced
from serrate.optim.kept_step import KeptStep, Ready
from serrate.torch_private import has_hooks, is_profiling

Update = TypeVar("Update", Target, Dense)

# torch wraps these so that the first call imports its compiler, which takes seconds.
_add_param_group = unwrap(Optimizer.add_param_group)
_load_state_dict = unwrap(Optimizer.load_state_dict)


class _Plan(NamedTuple):
    """One group's step. Parameters that share a device, a step count and a turn share a launch."""

    tables: dict[tuple[torch.device, int, int], list[tuple[Table, Target]]]
    dense: dict[tuple[torch.device, int], list[Dense]]
    changed: list[tuple[Tensor, dict[str, Any]]]  # each parameter, with its state


_NOTHING = _Plan({}, {}, [])


class RowOptimizer(Optimizer):
    """Applies a rule to each touched row of a table, and its dense form to other parameters.

    State is float32 (float64 for such parameters), and is made at a parameter's first step.
    """

    rule: ClassVar[str]
    first_name: ClassVar[str] = "exp_avg"
    second_name: ClassVar[str] = "exp_avg_sq"

    state_dict = unwrap(Optimizer.state_dict)

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float,
        decoupled_weight_decay: bool,
        max_norm: float | None,
        **own: Any,
    ) -> None:
        self._tables: dict[Tensor, Table] = {}
        self._kept: dict[int, KeptStep] = {}  # by the group's number
        decay = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {"lr": lr, **decay, "max_norm": max_norm, **own})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_settings(self.defaults | param_group)
        _add_param_group(self, param_group)
        self._claim(param_group["params"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """torch wraps each class's `step`, so hooks would run again in a `super().step()`."""
        watched = Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            # Its range for the profiler alone costs as much as a small step.
            seen = type(self).step is step and (is_profiling() or has_hooks(self))
            return (watched if seen else func)(self, *args, **kwargs)

        return step

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        """`self.state[parameter]`, starting it at zero if need be."""
        state: dict[str, Any] = self.state[parameter]
        if not state:
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            table = self._tables.get(parameter)
            moments = {  # All or none, as a cached table's may find the disk full.
                name: _zeros_like(parameter, dtype)
                if table is None
                else table.zero_state(shape, dtype)
                for name, shape in self._moment_shapes(parameter).items()
            }
            state.update(moments, step=0)
            if table is not None and parameter.dtype != torch.float32:
                state["seed"] = table.seed
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the moments of a 16-bit table to 16 bits, so they are loaded apart.
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        mine = [parameter for group in self.param_groups for parameter in group["params"]]
        states = [  # A sharded table gives its state as shards, of which this rank's is `local`.
            (parameter, {name: getattr(value, "local", value) for name, value in state.items()})
            for index, parameter in zip(saved, mine, strict=False)
            if (state := state_dict["state"].get(index))
        ]
        for parameter, state in states:
            self._check_state(parameter, state)
        _load_state_dict(self, state_dict | {"state": {}})
        for group in self.param_groups:
            group.update(self.defaults | group)
        for parameter, state in states:
            target = self.state_of(parameter)
            for name, value in state.items():
                if isinstance(target.get(name), Tensor):
                    target[name].copy_(value)
                else:
                    target[name] = int(value) if name in ("step", "seed") else value

    def __getstate__(self) -> dict[str, Any]:
        # The tables come along, so that a copy finds them even if its model is copied after it.
        return {"_held": list(self._tables.values()), **super().__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_held"})
        if "_tables" not in self.__dict__:  # a copy
            self._tables, self._kept = {}, {}
            self._claim([parameter for group in self.param_groups for parameter in group["params"]])

    def _claim(self, parameters: Sequence[Tensor]) -> None:
        wanted = set(parameters)
        for table in live_tables():
            if table.weight not in wanted:
                continue
            if not is_intercepted(table.weight):
                table.claim(self)
                self._tables[table.weight] = table
            elif any(_needs_whole_rows(self.rule, g["max_norm"]) for g in self.param_groups):
                raise SerrateError(
                    f"table {table.config.name!r} is a {type(table.weight).__name__}, as after"
                    f" fully_shard, and this {type(self).__name__} needs its rows. Shard tables"
                    " with serrate.shard, or use SGD, Adagrad or Adam without max_norm."
                )

    @untraced
    def _step(self) -> None:
        with torch.set_grad_enabled(False):
            # Nothing changes until all is checked, so a refused step can be taken again.
            plans = [(g, *self._prepare(n, g)) for n, g in enumerate(self.param_groups)]
            for group, kept, (tables, dense, changed) in plans:
                if kept:
                    kept.run(_settings(group, kept.step))
                for (device, step, _), pairs in tables.items():
                    _step_tables(device, pairs, self.rule, _settings(group, step))
                for (device, step), entries in dense.items():
                    rule = RULES[self.rule].dense
                    for launch in _launches(entries):
                        backend_for(device).update_dense(launch, rule, _settings(group, step))
                if changed:
                    torch.autograd.graph.increment_version([parameter for parameter, _ in changed])
                for _, state in changed:
                    state["step"] += 1

    def _prepare(self, number: int, group: dict[str, Any]) -> tuple[Ready | None, _Plan]:
        """The step of the group's plain tables, which is kept, and that of all else."""
        parameters, whole_rows = group["params"], _needs_whole_rows(self.rule, group["max_norm"])
        kept = self._kept.get(number)
        if kept and (ready := kept.prepare(parameters, self.state, whole_rows)):
            return ready, self._plan(kept.others) if kept.others else _NOTHING
        own = [p for p in parameters if p in self._tables and not self._tables[p].cache]
        plan = self._plan(parameters, shared := overlap(own))
        pairs = max(plan.tables.values(), key=len, default=[])
        pairs = [pair for pair in pairs if KeptStep.suits(*pair, whole_rows)]
        if not pairs or shared:
            self._kept.pop(number, None)
            return None, plan
        names = [name for name, _ in self._moments(True)]
        kept = self._kept[number] = KeptStep(parameters, pairs, self.state, self.rule, names)
        ready = kept.prepare(parameters, self.state, whole_rows)
        return (ready, self._plan(kept.others)) if ready else (None, plan)

    def _plan(self, parameters: Sequence[Tensor], in_turns: bool = False) -> _Plan:
        """Check these parameters' step. Kernels trust the shapes to agree."""
        tables, dense, changed = plan = _Plan(defaultdict(list), defaultdict(list), [])
        of_tables, of_others = self._moments(True), self._moments(False)
        counts: dict[int, int] = {}  # A parameter that is listed twice takes two steps.
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None or (not parameter.requires_grad and parameter in self._tables):
                continue
            state = self.state[parameter] or self.state_of(parameter)
            table, shape, device = self._tables.get(parameter), parameter.shape, parameter.device
            weight, runs_on = parameter, device
            for row_map in () if table is None else table.maps:
                weight = row_map.begin_step(weight, state)
                runs_on = weight.device
            if gradient.shape != shape:
                raise _misfit(parameter, "a gradient", gradient)
            for name, dimensions in of_others if table is None else of_tables:
                moment = state[name]
                fits = moment.shape == ((shape[0],) if dimensions else shape)
                if table is not None:
                    fits = fits and moment.dtype is torch.float32 and moment.is_contiguous()
                if not fits or moment.device != device:
                    raise _misfit(parameter, "optimizer state", moment)
            first, second = state.get(self.first_name), state.get(self.second_name)
            step = counts[id(state)] = counts.get(id(state), state["step"]) + 1
            changed.append((parameter, state))
            if table is None:
                dense[device, step].append(
                    Dense(parameter, addressable(gradient.to_dense()), first, second)
                )
                continue
            if type(gradient) is not RowGradient:  # Once zeroed, it again costs only its rows.
                gradient = parameter.grad = as_row_gradient(gradient, table.shard_sum)
            seed = (state.get("seed", table.seed) << 31) + step
            target = Target(weight, gradient.pieces(), first, second, seed, None, table.average)
            tables[runs_on, step, in_turns * len(changed)].append((table, target))
        return plan

    @classmethod
    @cache
    def _moments(cls, of_table: bool) -> list[tuple[str, int | None]]:
        """Each one's name, and how many of the parameter's dimensions it has, if not all."""
        rule = RULES[cls.rule if of_table else RULES[cls.rule].dense]
        moments: list[tuple[str, int | None]] = [(cls.first_name, None)] if rule.first else []
        if rule.second:
            moments.append((cls.second_name, 1 if rule.second == "row" else None))
        return moments

    def _moment_shapes(self, parameter: Tensor) -> dict[str, Sequence[int]]:
        moments = self._moments(parameter in self._tables)
        return {name: parameter.shape[:dimensions] for name, dimensions in moments}

    def _check_state(self, parameter: Tensor, state: dict[str, Any]) -> None:
        for name, shape in self._moment_shapes(parameter).items():
            if getattr(state.get(name), "shape", None) != shape:
                raise SerrateError(
                    f"{type(self).__name__} needs {name!r} of shape {tuple(shape)} for a parameter"
                    f" of shape {tuple(parameter.shape)}, and the saved state has none. Load state"
                    " that the same kind of optimizer saved for the same model."
                )


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The model's tables, and its other parameters, so that each can have its own optimizer."""
    tables = {module.weight for module in model.modules() if isinstance(module, Table)}
    parameters = list(model.parameters())
    return [p for p in parameters if p in tables], [p for p in parameters if p not in tables]


def _step_tables(
    device: torch.device, pairs: list[tuple[Table, Target]], rule: str, settings: Settings
) -> None:
    backend = backend_for(device)
    watched = [(table, target) for table, target in pairs if table.listeners]
    if watched:
        touched = backend.touched_rows([target for _, target in watched])
        for (table, _), rows in zip(watched, touched, strict=True):
            for listener in table.listeners:
                listener(rows)

    whole_rows = _needs_whole_rows(rule, settings.max_norm)
    together = []
    for table, target in pairs:
        for row_map in table.maps:
            target = row_map.localize(target)
        if table.row_sum is None or not whole_rows:
            together.append(target)
        else:  # A column shard has to hear from the other ranks in the middle of the rule.
            ((rows, values),) = backend.sum_rows([target])
            rows, values = rows[rows >= 0], values[rows >= 0]
            update_rows(target, rows, values, rule, settings, table.row_sum, table.row_width)
    for launch in _launches(together):
        backend.update(launch, rule, settings)


def _launches(updates: list[Update]) -> list[list[Update]]:
    """Parameters on the same memory are stepped one after another, as torch steps them."""
    shared = overlap([update.weight for update in updates])
    return [[update] for update in updates] if shared else [updates]


def _needs_whole_rows(rule: str, max_norm: float | None) -> bool:
    return bool(RULES[rule].second == "row" or RULES[rule].norms or max_norm)


def _zeros_like(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    if is_intercepted(parameter):  # A distributed parameter's state is distributed like it.
        return torch.zeros_like(parameter, dtype=dtype)
    return allocate(parameter.shape, dtype, parameter.device).zero_()


def _misfit(parameter: Tensor, what: str, found: Tensor) -> SerrateError:
    return SerrateError(
        f"a parameter of shape {tuple(parameter.shape)} on {parameter.device} has {what} of shape"
        f" {tuple(found.shape)} on {found.device}, as {found.dtype}. The two must match, and a"
        " table's state be contiguous float32. After moving or resizing a model, zero its gradients"
        " and make a new optimizer."
    )


def _settings(group: dict[str, Any], step: int) -> Settings:
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group.get("betas", (group.get("momentum", 0), 0)))
    decoupled = group["decoupled_weight_decay"]
    return Settings(
        lr=lr,
        eps=float(group.get("eps", 0)),
        beta1=beta1,
        beta2=beta2,
        correction1=1 - beta1**step,
        correction2=1 - beta2**step,
        weight_decay=0.0 if decoupled else decay,
        shrink=1 - lr * decay if decoupled else 1.0,
        eta=float(group.get("eta", 0)),
        max_norm=float(group["max_norm"] or 0),
    )


def _check_settings(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum", "eta", "max_norm"):
        if not (group.get(name) or 0) >= 0:
            raise SerrateError(f"{name} is {group[name]}. Give a number, 0 or more.")
    if not all(0 <= beta < 1 for beta in group.get("betas", ())):
        raise SerrateError(f"betas are {group['betas']}. Give two numbers from 0 to below 1.")
