"""FBGEMM's fused optimizers: its settings and defaults, on the rules of `serrate.optim`."""

from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum
from typing import Any, NamedTuple
from warnings import warn

import torch
from torch import Tensor

from serrate import optim
from serrate.compat import in_backward
from serrate.compat.keyed import KeyedOptimizer
from serrate.compat.sharded_state import as_sharded
from serrate.embedding.table import Table
from serrate.errors import SerrateError


class EmbOptimType(Enum):
    """Each value names the class in `serrate.optim`."""

    EXACT_SGD = "SGD"
    EXACT_ADAGRAD = "Adagrad"
    EXACT_ROWWISE_ADAGRAD = "RowWiseAdagrad"
    ADAM = "Adam"
    PARTIAL_ROWWISE_ADAM = "PartialRowWiseAdam"
    LAMB = "LAMB"
    PARTIAL_ROWWISE_LAMB = "PartialRowWiseLAMB"
    LARS_SGD = "LarsSGD"


class WeightDecayMode(IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2


_DEFAULTS: dict[str, Any] = {
    "learning_rate": 0.01, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "momentum": 0.9, "eta": 0.001,
    "weight_decay": 0.0, "weight_decay_mode": 0, "max_norm": 0.0,
}  # fmt: skip
_HINTS = ("cache_", "uvm_", "prefetch_pipeline", "enforce_hbm", "use_experimental_tbe")
_NO_CHANGE = ("stochastic_rounding", "bounds_check_mode")
_BY_CLASS: dict[type, EmbOptimType] = {
    **{getattr(in_backward, kind.value): kind for kind in EmbOptimType},
    **{getattr(torch.optim, name): EmbOptimType(name) for name in ("SGD", "Adagrad", "Adam")},
}


class Rule(NamedTuple):
    """An optimizer of `serrate.optim`, with its arguments."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, table: Table, fused_params: Mapping[str, Any] | None) -> "Rule":
        """From a sharder's settings, and over them those that the table's weight is marked with."""
        given, where = dict(fused_params or {}), f"table {table.config.name!r}"
        for number, (chosen, options) in enumerate(in_backward.recipes_of(table.weight)):
            if number or chosen not in _BY_CLASS:
                raise SerrateError(
                    f"{where} cannot be fused with {chosen.__name__}. Give it one of torch's"
                    " SGD, Adagrad or Adam, or one from serrate.compat.optim."
                )
            given["optimizer"] = _BY_CLASS[chosen]
            given |= {"learning_rate" if name == "lr" else name: v for name, v in options.items()}
        kind = _name(given.pop("optimizer", "EXACT_SGD"))
        if kind not in EmbOptimType.__members__:
            raise SerrateError(
                f"{where} cannot be {kind}. Use {', '.join(EmbOptimType.__members__)}."
            )
        if not given.get("gradient_clipping"):
            given = {
                k: v for k, v in given.items() if k not in ("gradient_clipping", "max_gradient")
            }
        for name, value in given.items():
            harmless = name.startswith(_HINTS + _NO_CHANGE) or _name(value) == "FP32"
            if name not in _DEFAULTS and not harmless:
                raise SerrateError(
                    f"{where} has {name}={value!r}, which has no equivalent. Use"
                    f" {', '.join(_DEFAULTS)}; to clip tables' gradients, use serrate.shard and"
                    " serrate.TrainPipeline's clip_norm."
                )
        rule = EmbOptimType[kind].value
        settings = _settings(rule, _DEFAULTS | given)
        for name in ("weight_decay", "momentum", "max_norm"):
            if given.get(name) and name not in settings:
                warn(f"{kind} ignores {name} with these settings, as in FBGEMM.", stacklevel=1)
        return cls(rule, tuple(settings.items()))

    @property
    def by_rows(self) -> bool:
        """Whether a value's step depends on the rest of its row."""
        return self.name not in ("SGD", "Adagrad", "Adam")


def _name(value: object) -> str:
    """FBGEMM's own enumerations are taken too."""
    return str(getattr(value, "name", value))


def _settings(rule: str, given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"lr": given["learning_rate"]}
    decay, mode = given["weight_decay"], given["weight_decay_mode"]
    if rule == "LarsSGD":
        return settings | {name: given[name] for name in ("momentum", "eta", "weight_decay")}
    if rule != "SGD":
        settings["eps"] = given["eps"]
    if rule.endswith(("Adam", "LAMB")):
        settings |= {"betas": (given["beta1"], given["beta2"]), "weight_decay": decay}
        settings["decoupled_weight_decay"] = rule.endswith("Adam")
    if rule == "RowWiseAdagrad":
        if mode not in list(WeightDecayMode):
            raise SerrateError(f"weight_decay_mode is {mode!r}. Use NONE, L2 or DECOUPLE.")
        settings["max_norm"] = given["max_norm"] or None
        if mode:
            decoupled = mode == WeightDecayMode.DECOUPLE
            settings |= {"weight_decay": decay, "decoupled_weight_decay": decoupled}
    return settings


class FusedOptimizer(KeyedOptimizer):
    """Tables that step in backward. Its `step` and `zero_grad` only hand on new learning rates."""

    def __init__(self, tables: Mapping[str, tuple[Table, Rule]], devices: Sequence[str]) -> None:
        weights: dict[Rule, list[Tensor]] = {}
        for table, rule in tables.values():
            weights.setdefault(rule, []).append(table.weight)
        self._rules = {
            rule: getattr(optim, rule.name)(own, **dict(rule.settings))
            for rule, own in weights.items()
        }
        self._tables, self._devices = list(tables.values()), devices
        named = {key: table.weight for key, (table, _) in tables.items()}
        groups = [{"params": own, "lr": dict(rule.settings)["lr"]} for rule, own in weights.items()]
        super().__init__(named, None, groups)
        self._stepper = in_backward.AfterBackward([*self._rules.values()], [*named.values()])

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        """Views, under TorchRec's names: a rule's first tensor is always `momentum1`."""
        state: dict[Tensor, Any] = {}
        for table, rule in self._tables:
            own, state[table.weight] = self._rules[rule].state_of(table.weight), {}
            moments = [name for name, value in own.items() if isinstance(value, Tensor)]
            for theirs, name in zip(["momentum1", "exp_avg_sq"], moments, strict=False):
                view = as_sharded(own[name], table, self._devices)
                state[table.weight][f"{table.config.name}.{theirs}"] = view
        return state

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group, optimizer in zip(self.param_groups, self._rules.values(), strict=True):
            optimizer.param_groups[0]["lr"] = group["lr"]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.zero_grad()

    def set_optimizer_step(self, step: int) -> None:
        """How many steps Adam and LAMB have taken, which TorchRec's state does not hold."""
        for table, rule in self._tables:
            self._rules[rule].state_of(table.weight)["step"] = step
