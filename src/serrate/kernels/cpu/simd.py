"""Emitting LLVM's SIMD instructions, on vectors as long as this processor's registers.

Addresses and strides are in bytes. Nothing here checks a bound.
"""

from collections.abc import Callable, Iterable

from llvmlite import ir

from serrate.kernels.dispatch import processor_features
from serrate.kernels.intrinsics import F32, I32, I64, Builder, Value, call_llvm

VLEN = 16 if "avx512f" in processor_features() else 8  # float32 values in a register
VECTOR, WORDS, VECTOR_BYTES = ir.VectorType(F32, VLEN), ir.VectorType(I32, VLEN), 4 * VLEN
HAS_BF16_DOT = "avx512bf16" in processor_features()  # multiplies and adds pairs of bf16 values
_NEXT_VECTOR = I64(VECTOR_BYTES)


def load(builder: Builder, address: Value, count: Value = None, kind: Value = VECTOR) -> Value:
    """With a `count`, the elements from there on are zeros and their memory is not touched."""
    pointer = builder.inttoptr(address, kind.as_pointer())
    if count is None:
        return builder.load(pointer, align=1)
    operands = pointer, I32(4), _mask(builder, count), kind(None)
    return call_llvm(builder, f"llvm.masked.load.v{VLEN}f32.p0", kind, *operands)


def store(builder: Builder, value: Value, address: Value, count: Value = None) -> None:
    """With a `count`, only so many elements are written."""
    pointer = builder.inttoptr(address, value.type.as_pointer())
    if count is None:
        builder.store(value, pointer, align=1)
        return
    # Before AVX-512, a masked store is many times slower than a whole one.
    with builder.if_else(builder.icmp_signed(">=", count, I64(VLEN))) as (whole, cut):
        with whole:
            builder.store(value, pointer, align=1)
        with cut:
            operands = value, pointer, I32(4), _mask(builder, count)
            call_llvm(builder, f"llvm.masked.store.v{VLEN}f32.p0", ir.VoidType(), *operands)


def shuffle(builder: Builder, first: Value, picks: Iterable[int], second: Value = None) -> Value:
    """Pick elements of `first`, and past its end of `second`, which is zeros by default."""
    picks, second = list(picks), first.type(None) if second is None else second
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))


def splat(builder: Builder, value: Value, length: int = VLEN) -> Value:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, one, [0] * length)


def broadcast(builder: Builder, address: Value) -> Value:
    return splat(builder, load(builder, address, kind=F32))


def fma(builder: Builder, total: Value, first: Value, second: Value) -> None:
    """`*total += first * second`, where `total` is from `cgutils.alloca_once_value`."""
    operands = first, second, builder.load(total)
    builder.store(call_llvm(builder, f"llvm.fma.v{VLEN}f32", VECTOR, *operands), total)


def fma_bf16(builder: Builder, total: Value, first: Value, second: Value) -> None:
    """The same, where each word of the two is a pair of bf16 values. Needs HAS_BF16_DOT."""
    operands = builder.load(total), builder.bitcast(first, WORDS), builder.bitcast(second, WORDS)
    builder.store(call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, *operands), total)


def at_least(builder: Builder, vector: Value, floor: Value) -> Value:
    """NaN stays NaN."""
    least = splat(builder, floor)
    return builder.select(builder.fcmp_ordered("<", vector, least), least, vector)


def transpose(builder: Builder, vectors: list[Value]) -> list[Value]:
    """Of a square: each round swaps the off-diagonal corners of all squares of side `2 * bit`."""
    for bit in (1 << power for power in range(VLEN.bit_length() - 1)):
        upper = [VLEN + j - bit if j & bit else j for j in range(VLEN)]
        lower = [VLEN + j if j & bit else j + bit for j in range(VLEN)]
        vectors = [
            shuffle(builder, vectors[i & ~bit], lower if i & bit else upper, vectors[i | bit])
            for i in range(VLEN)
        ]
    return vectors


def offset(builder: Builder, address: Value, steps: int, stride: Value = _NEXT_VECTOR) -> Value:
    return builder.add(address, builder.mul(I64(steps), stride))


def switch(builder: Builder, on: Value, cases: Iterable[int], emit: Callable[[int], None]) -> None:
    """Emit code for each of the `cases` that `on` can be, in which it is a constant."""
    end = builder.append_basic_block()
    branches = builder.switch(on, end)
    for case in cases:
        block = builder.append_basic_block()
        branches.add_case(on.type(case), block)
        builder.position_at_end(block)
        emit(case)
        builder.branch(end)
    builder.position_at_end(end)


def _mask(builder: Builder, count: Value) -> Value:
    count = builder.select(builder.icmp_signed("<", count, I64(VLEN)), count, I64(VLEN))
    limit = splat(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", WORDS(list(range(VLEN))), limit)
