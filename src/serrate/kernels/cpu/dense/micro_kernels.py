"""The innermost step of a matrix product: two rows times a panel, passing over their zeros."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serrate.kernels.cpu.simd import (
    BYTES,
    HAS_PAIRS,
    I64,
    LANES,
    VECTOR,
    WORDS,
    Value,
    add_product,
    broadcast,
    call,
    load,
    moved,
    store,
    unroll,
    variable,
)
from serrate.kernels.cpu.vectors import splat

# A panel stays in the first-level cache, and the sums of two rows in AVX2's sixteen registers.
DEPTH, VECTORS = 64, 6
ROW, PANEL_ROW = 4 * DEPTH, VECTORS * BYTES


@intrinsic
def nonzero_words(_: Any, row: Value) -> Any:
    """A bit for each of the row's DEPTH words."""

    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> Value:
        bits = I64(0)
        for vector in range(DEPTH // LANES):
            words = load(builder, moved(builder, arguments[0], vector), kind=WORDS)
            found = builder.icmp_unsigned("!=", words, WORDS(None))
            found = builder.zext(builder.bitcast(found, ir.IntType(LANES)), I64)
            bits = builder.or_(bits, builder.shl(found, I64(vector * LANES)))
        return bits

    return types.int64(types.int64), emit


@intrinsic
def multiply_rows(
    _: Any,
    bits: Value,
    row: Value,
    panel: Value,
    narrow: Value,
    starts: Value,
    outs: Value,
    columns: Value,
    floor: Value,
) -> Any:
    """For two rows, `out = max(start + the sum over set bits k of row[k] * panel[k], floor)`.

    `bits`, `starts` and `outs` are pairs. A start is read in whole vectors, and may be its out.
    With `narrow`, words are pairs of bf16.
    """

    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        bits, row, panel, narrow, starts, outs, columns, floor = arguments
        bits, starts, outs = (cgutils.unpack_tuple(builder, pair) for pair in (bits, starts, outs))
        rows, both = (row, builder.add(row, I64(ROW))), builder.and_(*bits)

        def accumulate(sums: list[list[Value]], pairs: int) -> None:
            add = _add_pairs if pairs else add_product
            # Where both rows need a line of the panel, it is loaded once.
            for chosen, which in (
                (both, (0, 1)),
                *((builder.xor(bits[i], both), [i]) for i in (0, 1)),
            ):
                with _set_bits(builder, chosen) as k:
                    factors = {i: broadcast(builder, moved(builder, rows[i], 4, k)) for i in which}
                    line = moved(builder, panel, PANEL_ROW, k)
                    for vector in range(len(sums[0])):
                        part = load(builder, moved(builder, line, vector))
                        for i in which:
                            add(builder, sums[i][vector], factors[i], part)

        def multiply(vectors: int) -> None:
            sums = [
                [variable(builder, load(builder, moved(builder, start, v))) for v in range(vectors)]
                for start in starts
            ]
            unroll(builder, narrow, range(1 + HAS_PAIRS), lambda pairs: accumulate(sums, pairs))
            least, rest = (
                splat(builder, floor, LANES),
                moved(builder, columns, 1 - vectors, I64(LANES)),
            )
            for out, totals in zip(outs, sums, strict=True):
                for vector, total in enumerate(totals):
                    value = builder.load(total)
                    value = builder.select(builder.fcmp_ordered("<", value, least), least, value)
                    store(
                        builder,
                        value,
                        moved(builder, out, vector),
                        rest if total is totals[-1] else None,
                    )

        vectors = builder.udiv(builder.add(columns, I64(LANES - 1)), I64(LANES))
        unroll(builder, vectors, range(1, VECTORS + 1), multiply)

    one, two = types.int64, types.UniTuple(types.int64, 2)
    return types.void(two, one, one, one, two, two, one, types.float32), emit


@contextmanager
def _set_bits(builder: Any, bits: Value) -> Iterator[Value]:
    """A loop over the positions of the set bits, lowest first."""
    rest = variable(builder, bits)
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    bits = builder.load(rest)
    builder.cbranch(builder.icmp_unsigned("!=", bits, I64(0)), body, end)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, I64(1))), rest)
    yield builder.cttz(bits, ir.IntType(1)(1))
    builder.branch(test)
    builder.position_at_end(end)


def _add_pairs(builder: Any, total: Value, first: Value, second: Value) -> None:
    operands = builder.load(total), builder.bitcast(first, WORDS), builder.bitcast(second, WORDS)
    builder.store(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, *operands), total)
