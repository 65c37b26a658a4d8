"""The steps between a sequence model's products, each in one pass. No mask or mean is stored.

Tensors are float32 matrices. A gate's rows may lie apart.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range_slice
from torch import Tensor

from serrate.kernels.cpu.jagged.lanes import STEPS, Lanes, spread, words
from serrate.kernels.cpu.jagged.panels import with_unit_step
from serrate.kernels.cpu.launcher import Kernel, compiled, job_type, launch
from serrate.kernels.cpu.simd import VECTOR, VLEN, offset, shuffle
from serrate.kernels.intrinsics import I64, Builder, Value, call_llvm, llvm_function, record
from serrate.kernels.memory import addresses, new_floats
from serrate.kernels.reference.pointwise import Norm

ROWS = 256  # in a part
JOB = job_type(
    "x gate gradient out for_gate x_row gate_row gradient_row out_row for_gate_row"
    " rows width seed threshold",
    "centre weight floor scale",
)


def norm(x: Tensor, gate: Tensor | None, how: Norm, seed: int) -> Tensor:
    out = new_floats(*x.shape)
    _run(_norm, [x, gate, None, out, None], how, seed)
    return out


def norm_gradient(
    x: Tensor, gate: Tensor | None, gradient: Tensor, how: Norm, seed: int
) -> tuple[Tensor, Tensor | None]:
    results = new_floats(*x.shape), None if gate is None else new_floats(*x.shape)
    _run(_norm, [x, gate, gradient, *results], how, seed)
    return results


def silu(x: Tensor) -> Tensor:
    out = new_floats(*x.shape)
    _run(_silu, [x, None, None, out, None], Norm())
    return out


def silu_gradient(x: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """From those of the result's equal chunks of columns."""
    out, count = new_floats(*x.shape), len(gradients)
    for chunk, gradient, place in zip(
        x.chunk(count, 1), gradients, out.chunk(count, 1), strict=True
    ):
        _run(_silu, [chunk, None, gradient, place, None], Norm())
    return out


def _run(kernel: Kernel, given: list[Tensor | None], how: Norm, seed: int = 0) -> None:
    tensors = [None if each is None else with_unit_step(each) for each in given]
    strides = [0 if each is None else 4 * each.stride(0) for each in tensors]
    (rows, width), threshold = given[0].shape, int(how.dropout * 2**32)  # type: ignore[union-attr]
    fields = (
        compiled(kernel), math.ceil(rows / ROWS), *addresses(*tensors, strided=True), *strides,
        rows, width, seed, threshold, how.centre / width, how.weight, how.floor,
        how.scale * 2**32 / (2**32 - threshold),
    )  # fmt: skip
    launch(np.array([fields], JOB), rows * width)


def _norm(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    for i in range(part * ROWS, min((part + 1) * ROWS, job.rows)):
        x, out = job.x + i * job.x_row, job.out + i * job.out_row
        gates = job.gate + i * job.gate_row, job.for_gate + i * job.for_gate_row
        noise = job.seed + i * job.width, job.seed >> 32, job.threshold
        starts = x, job.gradient + i * job.gradient_row, out
        _norm_row(starts, gates, job.width, noise, job.centre, job.weight, job.floor, job.scale)
    return 0


def _silu(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    for i in range(part * ROWS, min((part + 1) * ROWS, job.rows)):
        x, gradient = job.x + i * job.x_row, job.gradient + i * job.gradient_row
        _silu_row((x, gradient, job.out + i * job.out_row), job.width)
    return 0


class _Row:
    """Emits loops along a row. Within one, `load` and `store` reach the current vector."""

    def __init__(self, builder: Builder, width: Value) -> None:
        self.builder, self.width = builder, width

    def each(self, step: Callable[[], object]) -> None:
        with for_range_slice(self.builder, I64(0), self.width, I64(VLEN)) as (self.column, _):
            self.count = self.builder.sub(self.width, self.column)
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
def _silu_row(builder: Builder, starts: list[Value], width: Value) -> None:
    (x, gradient, out), row = starts, _Row(builder, width)

    def backward() -> None:
        gate = row.load(x).sigmoid()
        row.store(out, row.load(gradient) * gate * (row.load(x) * (1 - gate) + 1))

    def forward() -> None:
        row.store(out, row.load(x) * row.load(x).sigmoid())

    row.either(gradient, lambda: row.each(backward), lambda: row.each(forward))


@llvm_function()
def _norm_row(
    builder: Builder,
    starts: list[Value],
    gates: list[Value],
    width: Value,
    noise: list[Value],
    centre: Value,
    weight: Value,
    floor: Value,
    scale: Value,
) -> None:
    """Forward; or with a gradient, backward. `centre` is 1 / width, or 0."""
    (x, gradient, out), (gate, for_gate), row = starts, gates, _Row(builder, width)
    mean = row.sum(lambda: row.load(x)) * centre
    square = row.sum(lambda: (row.load(x) - mean) * (row.load(x) - mean)) * weight + floor
    shrink = 1 / Lanes(builder, call_llvm(builder, f"llvm.sqrt.v{VLEN}f32", VECTOR, square.value))

    def normed() -> Lanes:
        return (row.load(x) - mean) * shrink

    def thinned(lanes: Lanes) -> Lanes:
        return (lanes * scale).unless(_dropped(builder, row.column, *noise), 0)

    def times_gate() -> None:
        row.either(gate, lambda: row.each(lambda: row.store(out, row.load(out) * row.load(gate))))

    def forward() -> None:
        row.each(lambda: row.store(out, thinned(normed())))
        times_gate()

    def backward() -> None:
        row.each(lambda: row.store(out, thinned(row.load(gradient))))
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
