"""Optimizers whose state is keyed by parameters' names, and is loaded in place."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from serrate.compat.sharded_state import ShardedTensor, copy_into
from serrate.distributed.tables.optimizer_state import state_as_shard
from serrate.embedding.table import live_tables
from serrate.errors import SerrateError


class KeyedOptimizer(Optimizer):
    def __init__(self, params: Mapping[str, Tensor], state: Any, param_groups: Any) -> None:
        self.params = dict(params)
        # torch's constructor would make groups and state of its own, where these are another's.
        self.__setstate__({"defaults": {}, "state": state, "param_groups": param_groups})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise SerrateError(
            "keyed optimizers take no more groups. Join them in a CombinedOptimizer."
        )

    def save_param_groups(self, save: bool) -> None:
        """Whether `state_dict` holds the settings too, such as learning rates."""
        self.defaults["save_param_groups"] = save

    def init_state(self, sparse_grad_parameter_names: Collection[str] | None = None) -> None:
        """Take a step with gradients of zero, so that there is state to load into."""
        for key, parameter in self.params.items():
            if parameter.requires_grad and not hasattr(parameter, "_in_backward_optimizers"):
                zeros, sparse = torch.zeros_like(parameter), sparse_grad_parameter_names or ()
                parameter.grad = zeros.to_sparse() if key in sparse else zeros
        self.step()

    def state_dict(self) -> dict[str, Any]:
        keys = {parameter: key for key, parameter in self.params.items()}
        saved: dict[str, Any] = {"state": {keys[p]: dict(own) for p, own in self.state.items()}}
        for table in live_tables():  # State of a shard that is not fused must not pass for a copy.
            if table.shard_sum and (own := saved["state"].get(keys.get(table.weight))):
                weight = table.state_dict()["weight"]
                plain = [
                    n
                    for n, v in own.items()
                    if not isinstance(v, ShardedTensor) and getattr(v, "ndim", 0) > 0
                ]
                own.update({name: state_as_shard(own[name], weight) for name in plain})
        if self.defaults.get("save_param_groups"):
            saved["param_groups"] = [
                group | {"params": sorted(map(keys.__getitem__, group["params"]))}
                for group in self.param_groups
            ]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own, saved, live = self.state_dict(), state_dict["state"], self.state
        for key in [*own["state"], *saved]:
            here, there = (sorted(state.get(key, ())) for state in (own["state"], saved))
            # TorchRec leaves a table's state out on the ranks that hold none of it.
            if here != there and (there or self.params[key].numel()):
                raise SerrateError(
                    f"{key} has the optimizer state {here}, and what is loaded {there}. Load what"
                    " the same optimizer saved, after init_state() if this one has taken no step."
                )
        for key, fields in saved.items():
            for name, value in fields.items():
                if isinstance(target := own["state"][key][name], Tensor):
                    copy_into(target, value, f"{name} of {key}")
                else:
                    live[self.params[key]][name] = value
        for group, listed in zip(self.param_groups, own.get("param_groups", ()), strict=False):
            # Fused tables are grouped otherwise in TorchRec, but each has one learning rate.
            for settings in state_dict["param_groups"]:
                if set(settings["params"]) & set(listed["params"]):
                    group.update(settings | {"params": group["params"]})
        self.post_load_state_dict()

    def post_load_state_dict(self) -> None:
        pass


class _Delegating(KeyedOptimizer):
    """Hands its steps on to `parts`."""

    parts: Sequence[Optimizer]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad()

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step(closure)

    def post_load_state_dict(self) -> None:
        for part in self.parts:
            if isinstance(part, KeyedOptimizer):
                part.post_load_state_dict()

    def set_optimizer_step(self, step: int) -> None:
        for part in self.parts:
            if hasattr(part, "set_optimizer_step"):
                part.set_optimizer_step(step)


class KeyedOptimizerWrapper(_Delegating):
    """Any of torch's optimizers, which `optim_factory` makes from a list of parameters."""

    def __init__(
        self,
        params: Mapping[str, Tensor],
        optim_factory: Callable[[Any], Optimizer],
        pass_params_dict: bool = False,
    ) -> None:
        self._optimizer = optim_factory(params if pass_params_dict else list(params.values()))
        self.parts = [self._optimizer]
        super().__init__(params, self._optimizer.state, self._optimizer.param_groups)


class CombinedOptimizer(_Delegating):
    """Keyed optimizers as one. Each may come in a pair, after a prefix for its keys."""

    parts: Sequence[KeyedOptimizer]

    def __init__(self, optims: Sequence[KeyedOptimizer | tuple[str, KeyedOptimizer]]) -> None:
        self.optimizers = [each if isinstance(each, tuple) else ("", each) for each in optims]
        self.parts = [part for _, part in self.optimizers]
        if not all(isinstance(part, KeyedOptimizer) for part in self.parts):
            raise SerrateError("put each of torch's optimizers in a KeyedOptimizerWrapper first.")
        named = [
            (f"{prefix}.{key}".strip("."), parameter)
            for prefix, part in self.optimizers
            for key, parameter in part.params.items()
        ]
        for key, count in Counter(key for key, _ in named).items():
            if count > 1:
                raise SerrateError(
                    f"{count} optimizers hold {key}. Leave fused tables out of the dense optimizer,"
                    " with in_backward_optimizer_filter(model.named_parameters())."
                )
        groups = [group for part in self.parts for group in part.param_groups]
        super().__init__(dict(named), None, groups)
        self.save_param_groups(any(part.defaults.get("save_param_groups") for part in self.parts))

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {parameter: own for part in self.parts for parameter, own in part.state.items()}


class OptimizerWrapper(CombinedOptimizer):
    """A base for what is done around another optimizer's step."""

    def __init__(self, optimizer: KeyedOptimizer) -> None:
        super().__init__([optimizer])
        self._optimizer = optimizer
