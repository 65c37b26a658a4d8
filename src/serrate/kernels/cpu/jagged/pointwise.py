"""Norms, gates, dropout and SiLU on rows of float32 matrices. No mask or mean is stored."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range_slice
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.jagged.lanes import STEPS, Lanes, spread, words
from serrate.kernels.cpu.launcher import Kernel, compiled, job_type, launch
from serrate.kernels.cpu.simd import VECTOR, VLEN, offset, shuffle
from serrate.kernels.intrinsics import (
    I64,
    Builder,
    Value,
    call_llvm,
    llvm_function,
    record,
)
from serrate.kernels.memory import addressable, addresses, new_floats
from serrate.kernels.reference.pointwise import Norm

ROWS = 256  # in a part
NORM = job_type("x gradient out rows width seed threshold", "centre weight floor scale")


def norm(x: Tensor, how: Norm, seed: int, gradient: Tensor | None = None) -> Tensor:
    """The result; or given its `gradient`, that of `x`."""
    x, out = addressable(x), new_floats(*x.shape)
    gradient = None if gradient is None else addressable(gradient)
    kernel = compiled(_norm_of(fixed_width(x)))
    fields = kernel, math.ceil(len(x) / ROWS), *addresses(x, gradient, out)
    launch(np.array([(*fields, *norm_fields(x, how, seed))], NORM), x.numel())
    return out


def norm_fields(x: Tensor, how: Norm, seed: int) -> tuple[float, ...]:
    """The end of a job that `norm_rows` can read."""
    threshold = int(how.dropout * 2**32)
    scale = how.scale * 2**32 / (2**32 - threshold)
    return *x.shape, seed, threshold, how.centre / x.shape[1], how.weight, how.floor, scale


def fixed_width(x: Tensor) -> int:
    """A width worth a kernel of its own, whose loops along a row are unrolled; or 0."""
    return x.shape[1] if x.shape[1] % VLEN == 0 else 0


@cache
def _norm_of(width: int) -> Kernel:
    def _norm(address: int, part: int, _: int) -> int:
        job = record(address, NORM)
        rows = part * ROWS, min((part + 1) * ROWS, job.rows)
        norm_rows(job, rows, width or job.width, (job.x, job.gradient, job.out), (0, 0))
        return 0

    return _norm


@register_jitable(inline="always")
def norm_rows(
    job: Any, rows: tuple[int, int], width: int, starts: tuple[int, ...], gates: tuple[int, int]
) -> None:
    """The addresses, of row 0, are of x, any gradient and the result; any gate and its gradient."""
    noise = job.seed, job.seed >> 32, job.threshold
    for i in range(*rows):
        span = i * width, width
        _norm_row(starts, gates, span, noise, job.centre, job.weight, job.floor, job.scale)


class _Row:
    """Emits loops along a row. Within one, `load` and `store` reach the current vector."""

    def __init__(self, builder: Builder, start: Value, width: Value) -> None:
        self.builder, self.start, self.width = builder, start, width

    def each(self, step: Callable[[], object]) -> None:
        b = self.builder
        with for_range_slice(b, I64(0), self.width, I64(VLEN)) as (done, _):
            self.column, self.count = b.add(self.start, done), b.sub(self.width, done)
            step()

    def sum(self, term: Callable[[], Lanes]) -> Lanes:
        """In every lane."""
        b = self.builder
        kept = alloca_once_value(b, VECTOR(None))

        def add() -> None:
            past = b.icmp_signed(">=", STEPS, spread(b, self.count))
            b.store((term().unless(past, 0) + Lanes(b, b.load(kept))).value, kept)

        self.each(add)
        total = b.load(kept)
        for power in range(VLEN.bit_length() - 1):
            total = b.fadd(total, shuffle(b, total, (i ^ 1 << power for i in range(VLEN))))
        return Lanes(b, total)

    def load(self, start: Value) -> Lanes:
        return Lanes.at(self.builder, offset(self.builder, start, 4, self.column), self.count)

    def store(self, start: Value, lanes: Lanes) -> None:
        lanes.store(offset(self.builder, start, 4, self.column), self.count)

    def either(
        self, start: Value, given: Callable[[], object], absent: Callable[[], object] = lambda: None
    ) -> None:
        with self.builder.if_else(self.builder.icmp_unsigned("!=", start, I64(0))) as (yes, no):
            with yes:
                given()
            with no:
                absent()


@llvm_function()
def silu_row(builder: Builder, x: Value, chunk: Value, out: Value, width: Value) -> None:
    """Forward into `chunk`; or with an `out`, backward from it."""
    row = _Row(builder, I64(0), width)

    def backward() -> None:
        gate = row.load(x).sigmoid()
        row.store(out, row.load(chunk) * gate * (row.load(x) * (1 - gate) + 1))

    def forward() -> None:
        row.store(chunk, row.load(x) * row.load(x).sigmoid())

    row.either(out, lambda: row.each(backward), lambda: row.each(forward))


@llvm_function()
def _norm_row(
    builder: Builder,
    starts: list[Value],
    gates: list[Value],
    span: list[Value],
    noise: list[Value],
    centre: Value,
    weight: Value,
    floor: Value,
    scale: Value,
) -> None:
    """Forward; or with a gradient, backward. `centre` is 1 / width, or 0."""
    (x, gradient, out), (gate, for_gate), row = starts, gates, _Row(builder, *span)
    mean = row.sum(lambda: row.load(x)) * centre
    square = row.sum(lambda: (row.load(x) - mean) * (row.load(x) - mean)) * weight + floor
    shrink = 1 / Lanes(builder, call_llvm(builder, f"llvm.sqrt.v{VLEN}f32", VECTOR, square.value))

    def normed() -> Value:
        return (row.load(x) - mean) * shrink

    def store_thinned(values: Callable[[], Lanes]) -> None:
        def thinned() -> None:
            row.store(out, (values() * scale).unless(_dropped(builder, row.column, *noise), 0))

        def whole() -> None:
            row.store(out, values() * scale)

        row.either(noise[2], lambda: row.each(thinned), lambda: row.each(whole))

    def times_gate() -> None:
        row.either(gate, lambda: row.each(lambda: row.store(out, row.load(out) * row.load(gate))))

    def forward() -> None:
        store_thinned(normed)
        times_gate()

    def backward() -> None:
        store_thinned(lambda: row.load(gradient))
        row.either(gate, lambda: row.each(lambda: row.store(for_gate, row.load(out) * normed())))
        times_gate()
        shift = row.sum(lambda: row.load(out)) * centre
        along = row.sum(lambda: row.load(out) * normed()) * weight
        row.each(lambda: row.store(out, (row.load(out) - shift - normed() * along) * shrink))

    row.either(gradient, backward, forward)


def _dropped(builder: Builder, column: Value, start: Value, key: Value, threshold: Value) -> Value:
    """MurmurHash3's mixing steps, on each value's position."""
    b = builder
    bits = b.mul(b.add(spread(b, b.add(start, column)), STEPS), words(0x9E3779B1))
    bits = b.xor(bits, spread(b, key))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = b.mul(b.xor(bits, b.lshr(bits, words(shift))), words(factor))
    return b.icmp_unsigned("<", bits, spread(b, threshold))
