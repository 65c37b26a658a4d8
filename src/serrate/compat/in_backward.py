"""Marking parameters for an optimizer that steps in backward.

The marks are those of torch's own `_apply_optimizer_in_backward`, which many programs call instead.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from serrate.errors import SerrateError
from serrate.torch_private import after_backward

Recipe = tuple[type[Optimizer], dict[str, Any]]
_OPTIMIZERS, _CLASSES, _KWARGS = (
    "_in_backward_optimizers",
    "_optimizer_classes",
    "_optimizer_kwargs",
)


def apply_optimizer_in_backward(
    optimizer_class: type[Optimizer], params: Iterable[Tensor], optimizer_kwargs: dict[str, Any]
) -> None:
    """Step these parameters in each backward pass. Sharding makes it a table's fused optimizer."""
    for parameter in params:
        optimizer = optimizer_class([parameter], **optimizer_kwargs)
        if parameter.requires_grad and not hasattr(parameter, _OPTIMIZERS):
            parameter.register_post_accumulate_grad_hook(_step_alone)
        marks = {_OPTIMIZERS: optimizer, _CLASSES: optimizer_class, _KWARGS: optimizer_kwargs}
        for name, mark in marks.items():
            vars(parameter).setdefault(name, []).append(mark)


def in_backward_optimizer_filter(
    named_parameters: Iterable[tuple[str, Tensor]], include: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """The parameters that no optimizer steps in backward; or, with `include`, the others."""
    return (pair for pair in named_parameters if hasattr(pair[1], _OPTIMIZERS) == include)


def recipes_of(parameter: Tensor) -> list[Recipe]:
    return list(zip(getattr(parameter, _CLASSES, ()), getattr(parameter, _KWARGS, ()), strict=True))


def _step_alone(parameter: Tensor) -> None:
    for optimizer in getattr(parameter, _OPTIMIZERS):
        optimizer.step()
    parameter.grad = None


class AfterBackward:
    """Steps optimizers together at the end of each backward pass, once gradients are averaged."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> None:
        self.optimizers, self._stepped, self._due = optimizers, parameters, False
        for parameter in parameters:
            setattr(parameter, _OPTIMIZERS, [])
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._notice)

    def __reduce__(self) -> tuple[Any, ...]:
        return AfterBackward, (self.optimizers, self._stepped)  # A copy has lost its hooks.

    def _notice(self, _: Tensor) -> None:
        self._due = True
        after_backward(self._step)

    def _step(self) -> None:
        if self._due:  # Of a pass's many calls, the first does the work.
            self._due = False
            for optimizer in self.optimizers:
                optimizer.step()
            for parameter in self._stepped:
                parameter.grad = None


class _Fused(Optimizer):
    """The name of a fused optimizer, for `apply_optimizer_in_backward`. It cannot step alone."""

    def __init__(self, params: Iterable[Tensor], **settings: Any) -> None:
        pass

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        raise SerrateError(
            f"this {(name := type(self).__name__)} serves only the tables of a"
            f" DistributedModelParallel. Elsewhere, use serrate.optim.{name}."
        )


class SGD(_Fused): ...


class Adagrad(_Fused): ...


class Adam(_Fused): ...


class PartialRowWiseAdam(_Fused): ...


class LAMB(_Fused): ...


class PartialRowWiseLAMB(_Fused): ...


class LarsSGD(_Fused): ...


class RowWiseAdagrad(Optimizer):
    """Also a name for the fused optimizer. Alone it steps any matrix, and all of its rows."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **fused: Any,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, settings | {"maximize": maximize})
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            if weight.dim() != 2:
                raise SerrateError(
                    "RowWiseAdagrad takes matrices. Use torch's Adagrad for the rest."
                )
            total = weight.new_full((len(weight), 1), initial_accumulator_value)
            self.state[weight] = {"step": torch.zeros(()), "sum": total}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, sign = self.state[weight], -1 if group["maximize"] else 1
                gradient = sign * weight.grad + group["weight_decay"] * weight
                rate = group["lr"] / (1 + float(state["step"]) * group["lr_decay"])
                state["step"] += 1
                state["sum"] += gradient.square().mean(1, keepdim=True)
                weight -= rate * gradient / (state["sum"].sqrt() + group["eps"])
        return loss
