"""Clipping and schedules of the learning rate, as wrappers of a keyed optimizer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from serrate.compat.keyed import CombinedOptimizer, KeyedOptimizer, OptimizerWrapper


class GradientClipping(Enum):
    NORM = "norm"
    VALUE = "value"
    NONE = "none"


class GradientClippingOptimizer(OptimizerWrapper):
    """Fused tables are not clipped: they have already stepped, in backward."""

    def __init__(
        self,
        optimizer: KeyedOptimizer,
        clipping: GradientClipping = GradientClipping.NONE,
        max_gradient: float = 0.1,
        norm_type: float | str = 2.0,
    ) -> None:
        super().__init__(optimizer)
        self._clipping, self._limit, self._norm = clipping, max_gradient, float(norm_type)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        due = [parameter for parameter in self.params.values() if parameter.grad is not None]
        if due and self._clipping is GradientClipping.NORM:
            nn.utils.clip_grad_norm_(due, self._limit, self._norm)
        if due and self._clipping is GradientClipping.VALUE:
            nn.utils.clip_grad_value_(due, self._limit)
        super().step(closure)


class WarmupPolicy(Enum):
    NONE = "none"
    LINEAR = "linear"
    CONSTANT = "constant"
    POLY = "poly"
    STEP = "step"
    INVSQRT = "inv_sqrt"
    COSINE_ANNEALING_WARM_RESTARTS = "cosine_annealing_warm_restarts"


@dataclass
class WarmupStage:
    """A rule for the rate, up to step `max_iters`. Steps count from the first stage's start."""

    policy: WarmupPolicy = WarmupPolicy.LINEAR
    max_iters: int = 1
    value: float = 1.0
    lr_scale: float = 1.0
    decay_iters: int = -1
    sgdr_period: int = 1

    def factor(self, step: int) -> float:
        value, span = self.value, max(self.decay_iters, 0)
        match self.policy:
            case WarmupPolicy.LINEAR:
                return value + (1 - value) * step / self.max_iters
            case WarmupPolicy.CONSTANT:
                return value
            case WarmupPolicy.POLY:
                return math.pow(1 - step / (span or self.max_iters), value)
            case WarmupPolicy.STEP:
                return value ** (step // (span or 1))
            case WarmupPolicy.INVSQRT:
                return 1 / math.sqrt(step)
            case WarmupPolicy.COSINE_ANNEALING_WARM_RESTARTS:
                angle = math.pi * (step / self.sgdr_period % 1)
                return value + (1 - value) * math.cos(angle / 2) ** 2
        return 1.0


class WarmupOptimizer(OptimizerWrapper):
    """Sets every group's rate to `lr`, times the factor of the stage that it is in."""

    def __init__(
        self,
        optimizer: KeyedOptimizer,
        stages: Sequence[WarmupStage],
        lr: float = 0.1,
        lr_param: str = "lr",
        param_name: str = "__warmup",
    ) -> None:
        super().__init__(optimizer)
        self._stages = [*stages, WarmupStage(WarmupPolicy.NONE, 2**63)]
        self._lr, self._setting = lr, lr_param
        self._progress = self.params[param_name] = torch.zeros(2, dtype=torch.int64)  # step, stage
        self._set_rate()

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        inner = self._optimizer
        while isinstance(inner, OptimizerWrapper):
            inner = inner.parts[0]
        if isinstance(inner, CombinedOptimizer):  # TorchRec's checkpoints then lack the progress.
            return super().state
        return super().state | {self._progress: {"warmup": self._progress}}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        super().step(closure)
        self._progress[0] += 1
        self._set_rate()

    def post_load_state_dict(self) -> None:
        super().post_load_state_dict()
        self._set_rate()

    def _set_rate(self) -> None:
        step = int(self._progress[0])
        self._progress[1] = number = sum(step > stage.max_iters for stage in self._stages)
        stage = self._stages[number]
        for group in self.param_groups:
            group[self._setting] = self._lr * stage.factor(step) * stage.lr_scale
