"""The optimizers' arithmetic, written once.

A rule takes rows of weights `w`, gradients `g` and moments `m` and `v`, and returns what to
subtract from `w`, and the new moments. The reference runs it on tensors, and Numba compiles the
same text for one row held in registers, so a rule keeps to arithmetic, `sqrt` and `where`.
`mean_square` reduces a row; a ratio of norms is a ratio of its square roots.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor


class Settings(NamedTuple):
    """One step's numbers. Every rule ends with `w = w * shrink - change`, then `max_norm`."""

    lr: float
    eps: float = 0.0
    beta1: float = 0.0  # also LARS's momentum
    beta2: float = 0.0
    correction1: float = 1.0  # 1 - beta1 ** t
    correction2: float = 1.0
    weight_decay: float = 0.0  # the L2 kind
    shrink: float = 1.0  # the decoupled kind: 1 - lr * weight_decay
    eta: float = 0.0
    max_norm: float = 0.0  # an updated row longer than this is scaled down to it; 0 for no limit


Reduce = Callable[[Tensor], Tensor]
Change = tuple[Tensor, Tensor, Tensor]


def sgd(w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce) -> Change:
    return s.lr * (g + s.weight_decay * w), m, v


def adagrad(w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce) -> Change:
    g = g + s.weight_decay * w
    v = v + g * g
    return s.lr * g / (v.sqrt() + s.eps), m, v


def row_wise_adagrad(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce
) -> Change:
    g = g + s.weight_decay * w
    v = v + mean_square(g)
    return g * (s.lr / (v.sqrt() + s.eps)), m, v


def adam_direction(g: Tensor, square: Tensor, m: Tensor, v: Tensor, s: Settings) -> Change:
    m = s.beta1 * m + (1 - s.beta1) * g
    v = s.beta2 * v + (1 - s.beta2) * square
    return m / s.correction1 / ((v / s.correction2).sqrt() + s.eps), m, v


def adam(w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce) -> Change:
    g = g + s.weight_decay * w
    u, m, v = adam_direction(g, g * g, m, v, s)
    return s.lr * u, m, v


def partial_row_wise_adam(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce
) -> Change:
    g = g + s.weight_decay * w
    u, m, v = adam_direction(g, mean_square(g), m, v, s)
    return s.lr * u, m, v


def trusted(u: Tensor, w: Tensor, s: Settings, mean_square: Reduce) -> Tensor:
    u = u + s.weight_decay * w
    w_size, u_size = mean_square(w).sqrt(), mean_square(u).sqrt()
    return u * (s.lr * (w_size / u_size).where((w_size > 0) & (u_size > 0), 1.0))


def lamb(w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce) -> Change:
    u, m, v = adam_direction(g, g * g, m, v, s)
    return trusted(u, w, s, mean_square), m, v


def partial_row_wise_lamb(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce
) -> Change:
    u, m, v = adam_direction(g, mean_square(g), m, v, s)
    return trusted(u, w, s, mean_square), m, v


def lars_sgd(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, s: Settings, mean_square: Reduce
) -> Change:
    w_size, g_size = mean_square(w).sqrt(), mean_square(g).sqrt()
    ratio = (w_size / (g_size + s.weight_decay * w_size)).where((w_size > 0) & (g_size > 0), 1.0)
    m = s.beta1 * m + (s.lr * s.eta * ratio) * (g + s.weight_decay * w)
    return m, m, v


class Rule(NamedTuple):
    change: Callable[[Tensor, Tensor, Tensor, Tensor, Settings, Reduce], Change]
    first: bool  # whether it keeps `m`, which is always as wide as a row
    second: Literal["element", "row"] | None  # how it keeps `v`
    dense: str  # the rule for parameters that are not tables
    norms: bool = False  # whether it scales its step by norms


RULES = {
    "sgd": Rule(sgd, False, None, "sgd"),
    "adagrad": Rule(adagrad, False, "element", "adagrad"),
    "row_wise_adagrad": Rule(row_wise_adagrad, False, "row", "adagrad"),
    "adam": Rule(adam, True, "element", "adam"),
    "partial_row_wise_adam": Rule(partial_row_wise_adam, True, "row", "adam"),
    "lamb": Rule(lamb, True, "element", "lamb", norms=True),
    "partial_row_wise_lamb": Rule(partial_row_wise_lamb, True, "row", "lamb", norms=True),
    "lars_sgd": Rule(lars_sgd, True, None, "lars_sgd", norms=True),
}


class Dense(NamedTuple):
    """A parameter that is not a table. Its norms are those of the whole tensor."""

    weight: Tensor
    gradient: Tensor
    first: Tensor | None
    second: Tensor | None
