"""LLVM vector code that the dense kernels share.

Matrices are given as an address and strides, all in bytes. Nothing here checks a bound.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from serrate.kernels.cpu.vectors import splat
from serrate.kernels.dispatch import processor_features

LANES = 16 if "avx512f" in processor_features() else 8
BYTES = 4 * LANES
HAS_PAIRS = "avx512bf16" in processor_features()  # products of two bf16 values in each lane

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
Value = Any  # an LLVM value, or a Numba type
_NEXT_VECTOR = I64(BYTES)


def load(builder: Any, address: Value, count: Value = None, kind: Any = VECTOR) -> Value:
    """With a `count`, the lanes from there on are zeros and their memory is not touched."""
    pointer = builder.inttoptr(address, kind.as_pointer())
    if count is None:
        return builder.load(pointer, align=4)
    mask = _first_lanes(builder, count)
    return call(
        builder, f"llvm.masked.load.v{LANES}f32.p0", kind, pointer, I32(4), mask, kind(None)
    )


def store(builder: Any, value: Value, address: Value, count: Value = None) -> None:
    pointer = builder.inttoptr(address, VECTOR.as_pointer())
    if count is None:
        builder.store(value, pointer, align=4)
        return
    # Before AVX-512, a masked store is many times slower than a whole one.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES))) as (whole, cut):
        with whole:
            builder.store(value, pointer, align=4)
        with cut:
            operands = value, pointer, I32(4), _first_lanes(builder, count)
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)


def broadcast(builder: Any, address: Value) -> Value:
    return splat(builder, load(builder, address, kind=F32), LANES)


def add_product(builder: Any, total: Value, first: Value, second: Value) -> None:
    """`*total += first * second`, where `total` is from `variable`."""
    operands = first, second, builder.load(total)
    builder.store(call(builder, f"llvm.fma.v{LANES}f32", VECTOR, *operands), total)


def prefetch_line(builder: Any, address: Value) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def variable(builder: Any, value: Value) -> Value:
    return cgutils.alloca_once_value(builder, value)


def moved(builder: Any, address: Value, steps: int, stride: Value = _NEXT_VECTOR) -> Value:
    return builder.add(address, builder.mul(I64(steps), stride))


def unroll(builder: Any, value: Value, cases: Iterable[int], emit: Callable[[int], None]) -> None:
    """Emit code for each of the `cases` that `value` can be, in which it is a constant."""
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for case in cases:
        block = builder.append_basic_block()
        switch.add_case(value.type(case), block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(end)
    builder.position_at_end(end)


def call(builder: Any, name: str, result: Any, *operands: Value) -> Value:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _first_lanes(builder: Any, count: Value) -> Value:
    count = builder.select(builder.icmp_signed("<", count, I64(LANES)), count, I64(LANES))
    limit = splat(builder, builder.trunc(count, I32), LANES)
    return builder.icmp_signed("<", WORDS(list(range(LANES))), limit)
