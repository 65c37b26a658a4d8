"""One register of float32 values with Python's operators, so that emitted formulas read as such."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.simd import VECTOR, VLEN, WORDS
from serrate.kernels.intrinsics import I32, Builder, Value, call_llvm

LEAST = -60.0  # `exp` gives 0 below this, as products of tinier numbers would be slow subnormals
STEPS = WORDS(list(range(VLEN)))
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.


def _operator(name: str, flipped: bool = False) -> Callable[[Lanes, Value], Lanes]:
    def emit(self: Lanes, other: Value) -> Lanes:
        sides = (self.value, self.like(other))[:: -1 if flipped else 1]
        return Lanes(self.builder, getattr(self.builder, name)(*sides, flags=["contract"]))

    return emit


@dataclass
class Lanes:
    """The other side of an operator may be Lanes, a float32 value or a constant."""

    builder: Builder
    value: Value

    __add__, __sub__, __mul__ = _operator("fadd"), _operator("fsub"), _operator("fmul")
    __truediv__, __rsub__ = _operator("fdiv"), _operator("fsub", True)
    __rtruediv__ = _operator("fdiv", True)

    @staticmethod
    def at(builder: Builder, address: Value, count: Value = None) -> Lanes:
        return Lanes(builder, simd.load(builder, address, count))

    def store(self, address: Value, count: Value = None) -> None:
        simd.store(self.builder, self.value, address, count)

    def like(self, other: Value) -> Value:
        if isinstance(other, Lanes):
            return other.value
        if isinstance(other, int | float):
            return VECTOR([float(other)] * VLEN)
        return simd.splat(self.builder, other)

    def __lt__(self, other: Value) -> Value:
        return self.builder.fcmp_ordered("<", self.value, self.like(other))

    def unless(self, mask: Value, other: Value) -> Lanes:
        return Lanes(self.builder, self.builder.select(mask, self.like(other), self.value))

    def exp(self) -> Lanes:
        """Within 3e-7, for values up to 88. NaN stays NaN."""
        rounded = self * (1 / math.log(2)) + _ROUNDER
        rest = self - (rounded - _ROUNDER) * 0.693359375 + (rounded - _ROUNDER) * 2.12194440e-4
        series = rest * (1 / 720) + 1 / 120
        for power in range(4, -1, -1):
            series = series * rest + 1 / math.factorial(power)
        b = self.builder
        exponent = b.add(b.bitcast(rounded.value, WORDS), words(127))
        power_of_two = Lanes(b, b.bitcast(b.shl(exponent, words(23)), VECTOR))
        return (series * power_of_two).unless(self < LEAST, 0)

    def sigmoid(self) -> Lanes:
        return (1 / ((0 - self).exp() + 1)).unless(self < LEAST, 0)


def words(number: int) -> Value:
    return WORDS([number] * VLEN)


def spread(builder: Builder, number: Value) -> Value:
    """An int64 as WORDS."""
    return simd.splat(builder, builder.trunc(number, I32))


def gather(builder: Builder, start: Value, places: Value, element: Value) -> Value:
    """`start[places]`, where `element` is LLVM's float or double."""
    kind, pointers = ir.VectorType(element, VLEN), _pointers(builder, start, places, element)
    name = f"llvm.masked.gather.v{VLEN}{element.intrinsic_name}.v{VLEN}p0"
    return call_llvm(builder, name, kind, pointers, I32(4), _EVERY, kind(None))


def scatter(builder: Builder, start: Value, places: Value, lanes: Lanes) -> None:
    pointers = _pointers(builder, start, places, VECTOR.element)
    name = f"llvm.masked.scatter.v{VLEN}f32.v{VLEN}p0"
    call_llvm(builder, name, ir.VoidType(), lanes.value, pointers, I32(4), _EVERY)


_EVERY = ir.VectorType(ir.IntType(1), VLEN)([1] * VLEN)


def _pointers(builder: Builder, start: Value, places: Value, element: Value) -> Value:
    base = builder.inttoptr(start, element.as_pointer())
    pointers = builder.gep(base, [places], source_etype=element)
    pointers.type = ir.VectorType(base.type, VLEN)  # llvmlite knows only of scalar indices.
    return pointers
