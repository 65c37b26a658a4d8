"""Each optimizer's settings. Their arithmetic is in `kernels/rules.py`.

All take `weight_decay`, which is added to the gradient (L2) unless `decoupled_weight_decay` is set,
and `max_norm`, to which any longer row of a table is scaled down after its update.
"""

from torch.optim.optimizer import ParamsT

from serrate.optim.row_optimizer import RowOptimizer


class SGD(RowOptimizer):
    """`w -= lr g`."""

    rule = "sgd"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, decoupled_weight_decay, max_norm)


class Adagrad(RowOptimizer):
    """`s += g^2; w -= lr g / (sqrt(s) + eps)`."""

    rule = "adagrad"
    second_name = "sum"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, weight_decay, decoupled_weight_decay, max_norm, eps=eps)


class RowWiseAdagrad(Adagrad):
    """Adagrad with one number of state for each row of a table: `s += mean(g^2)`."""

    rule = "row_wise_adagrad"


class Adam(RowOptimizer):
    """Adam, in which the moments of a row that is not touched stay as they are."""

    rule = "adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(
            params, lr, weight_decay, decoupled_weight_decay, max_norm, betas=betas, eps=eps
        )


class AdamW(Adam):
    """Adam with decoupled weight decay: `w *= 1 - lr weight_decay`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, decoupled_weight_decay=True, max_norm=max_norm
        )


class PartialRowWiseAdam(Adam):
    """Adam with one second moment for each row of a table, fed `mean(g^2)`."""

    rule = "partial_row_wise_adam"


class LAMB(Adam):
    """Adam's direction `u`, plus weight decay, scaled by `norm(w) / norm(u)` for each row."""

    rule = "lamb"


class PartialRowWiseLAMB(Adam):
    """LAMB with one second moment for each row of a table."""

    rule = "partial_row_wise_lamb"


class LarsSGD(RowOptimizer):
    """Momentum SGD at a rate of `lr eta norm(w) / (norm(g) + weight_decay norm(w))` a row."""

    rule = "lars_sgd"
    first_name = "momentum_buffer"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        momentum: float = 0.9,
        *,
        eta: float = 1e-3,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(
            params, lr, weight_decay, decoupled_weight_decay, max_norm, momentum=momentum, eta=eta
        )
