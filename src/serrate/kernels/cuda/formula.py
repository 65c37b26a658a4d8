"""Run an optimizer's rule inside a kernel, so that its arithmetic is written only in `rules.py`.

The rule is called on stand-ins, which list its operations. A kernel takes the list as a constant
and unrolls it while compiling. What involves settings alone is worked out by Python, in float64,
and reaches the kernel as an argument, so a new learning rate compiles nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from serrate.kernels.rules import Rule, Settings


class Formula:
    """A rule's whole step, as lines such as `* 1 1 0`.

    A line has a name, and the positions of three operands among the values so far. Values 0 to 4
    are the row's weights, gradient, two moments and width; each line adds one. The last three are
    the new weights and moments.
    """

    def __init__(self, rule: Rule, settings: Settings) -> None:
        self.lines: list[str] = []
        self.numbers: list[float] = []
        w, g, m, v, width = (Value(self, position) for position in range(5))
        traced: Callable[..., Any] = rule.change
        change, m, v = traced(w, g, m, v, settings, lambda x: self.add("square_sum", x) / width)
        w = w * settings.shrink - change
        if settings.max_norm:
            norm = self.add("square_sum", w).sqrt()
            w = w * (settings.max_norm / norm).where(norm > settings.max_norm, 1.0)
        for result in (w, m, v):
            self.add("result", result)

    def add(self, name: str, *operands: Value | float) -> Value:
        a, b, c = [*map(self._position, operands), 0, 0][:3]
        return self._append(f"{name} {a} {b} {c}")

    def _position(self, operand: Value | float) -> int:
        if isinstance(operand, Value):
            return operand.position
        self.numbers.append(float(operand))
        return self._append(f"number {len(self.numbers) - 1} 0 0").position

    def _append(self, line: str) -> Value:
        self.lines.append(line)
        return Value(self, 4 + len(self.lines))


def _operator(name: str, swapped: bool = False) -> Callable[..., Value]:
    def record(value: Value, *others: Value | float) -> Value:
        operands = (value, *others)
        return value.formula.add(name, *(operands[::-1] if swapped else operands))

    return record


class Value:
    """A stand-in for a tensor."""

    def __init__(self, formula: Formula, position: int) -> None:
        self.formula, self.position = formula, position

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __gt__, __and__ = _operator(">"), _operator("&")
    sqrt, where = _operator("sqrt"), _operator("where")


# The lines reach a kernel as one text: Triton 3.6 cannot pass a tuple of strings along.
@triton.constexpr_function
def _line_count(text: str) -> int:
    return len(text.splitlines())


@triton.constexpr_function
def _word(text: str, line: int, word: int) -> str | int:
    found = text.splitlines()[line].split()[word]
    return int(found) if word else found


@triton.jit
def evaluate(TEXT: tl.constexpr, numbers: tl.tuple, values: tl.tuple, mask: tl.tensor) -> tl.tuple:
    for line in tl.static_range(_line_count(TEXT)):
        values = values + (_operate(TEXT, line, numbers, values, mask),)  # noqa: RUF005
    return values[len(values) - 3], values[len(values) - 2], values[len(values) - 1]


@triton.jit
def _operate(
    TEXT: tl.constexpr, LINE: tl.constexpr, numbers: tl.tuple, values: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    NAME: tl.constexpr = _word(TEXT, LINE, 0)
    a, b = values[_word(TEXT, LINE, 1)], values[_word(TEXT, LINE, 2)]
    if NAME == "number":
        result = tl.full((1, 1), numbers[_word(TEXT, LINE, 1)], tl.float32)
    elif NAME == "+":
        result = a + b
    elif NAME == "-":
        result = a - b
    elif NAME == "*":
        result = a * b
    elif NAME == "/":  # Triton's own division and root are approximate.
        result = tl.div_rn(a, b)
    elif NAME == "sqrt":
        result = tl.sqrt_rn(a)
    elif NAME == ">":
        result = a > b
    elif NAME == "&":
        result = a & b
    elif NAME == "where":
        result = tl.where(b, a, values[_word(TEXT, LINE, 3)])
    elif NAME == "square_sum":  # Columns beyond a row may hold 0 / 0.
        result = tl.sum(tl.where(mask, a * a, 0.0), 1, keep_dims=True)
    else:
        result = a
    return result
