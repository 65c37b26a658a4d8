"""The steps between a sequence model's products, each in one pass. No mask or mean is stored.

Tensors are float32 matrices.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numba.core.cgutils import alloca_once_value, for_range_slice
from torch import Tensor

from serrate.kernels.cpu.jagged.lanes import STEPS, Lanes, spread, words
from serrate.kernels.cpu.launcher import address, compiled, job, job_type, launch, run
from serrate.kernels.cpu.simd import VECTOR, VLEN, offset, shuffle
from serrate.kernels.intrinsics import (
    I64,
    Builder,
    Value,
    call_llvm,
    llvm_function,
    pointer,
    record,
)
from serrate.kernels.memory import addressable, addresses, new_floats
from serrate.kernels.reference.pointwise import Norm

ROWS = 256  # in a part
NORM = job_type(
    "x gate gradient out for_gate rows width seed threshold", "centre weight floor scale"
)
SILU = job_type("x out chunks count rows width")


def norm(x: Tensor, gate: Tensor | None, how: Norm, seed: int) -> Tensor:
    out = new_floats(*x.shape)
    _run_norm(x, [gate, None, out, None], how, seed)
    return out


def norm_gradient(
    x: Tensor, gate: Tensor | None, gradient: Tensor, how: Norm, seed: int
) -> tuple[Tensor, Tensor | None]:
    results = new_floats(*x.shape), None if gate is None else new_floats(*x.shape)
    _run_norm(x, [gate, gradient, *results], how, seed)
    return results


def silu_chunks(x: Tensor, count: int) -> list[Tensor]:
    chunks = [new_floats(len(x), x.shape[1] // count) for _ in range(count)]
    _run_silu(x, chunks, None)
    return chunks


def silu_gradient(x: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    _run_silu(x, gradients, out := new_floats(*x.shape))
    return out


def _run_silu(x: Tensor, chunks: Sequence[Tensor], out: Tensor | None) -> None:
    x, *chunks = map(addressable, (x, *chunks))
    table = np.array(addresses(*chunks), np.int64)
    fields = *addresses(x, out), address(table), len(chunks), *chunks[0].shape
    run([job(_silu, math.ceil(len(x) / ROWS), *fields)])


def _run_norm(x: Tensor, rest: list[Tensor | None], how: Norm, seed: int) -> None:
    tensors = [None if each is None else addressable(each) for each in (x, *rest)]
    (rows, width), threshold = x.shape, int(how.dropout * 2**32)
    fields = (
        compiled(_norm), math.ceil(rows / ROWS), *addresses(*tensors), rows, width, seed, threshold,
        how.centre / width, how.weight, how.floor, how.scale * 2**32 / (2**32 - threshold),
    )  # fmt: skip
    launch(np.array([fields], NORM), rows * width)


def _norm(address: int, part: int, _: int) -> int:
    job = record(address, NORM)
    starts, gates = (job.x, job.gradient, job.out), (job.gate, job.for_gate)
    noise = job.seed, job.seed >> 32, job.threshold
    for i in range(part * ROWS, min((part + 1) * ROWS, job.rows)):
        span = i * job.width, (i + 1) * job.width
        _norm_row(starts, gates, span, noise, job.centre, job.weight, job.floor, job.scale)
    return 0


def _silu(address: int, part: int, _: int) -> int:
    job = record(address, SILU)
    for i in range(part * ROWS, min((part + 1) * ROWS, job.rows)):
        for chunk in range(job.count):
            whole = 4 * (i * job.count + chunk) * job.width
            own = pointer(job.chunks, np.int64)[chunk] + 4 * i * job.width
            _silu_row(job.x + whole, own, job.out + whole if job.out else 0, job.width)
    return 0


class _Row:
    """Emits loops along a row. Within one, `load` and `store` reach the current vector."""

    def __init__(self, builder: Builder, start: Value, end: Value) -> None:
        self.builder, self.start, self.end = builder, start, end

    def each(self, step: Callable[[], object]) -> None:
        with for_range_slice(self.builder, self.start, self.end, I64(VLEN)) as (self.column, _):
            self.count = self.builder.sub(self.end, self.column)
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
def _silu_row(builder: Builder, x: Value, chunk: Value, out: Value, width: Value) -> None:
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
