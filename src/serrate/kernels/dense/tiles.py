"""The register-level steps of a matrix product, written as LLVM vector code.

Matrices are float32, given as an address and strides, all in bytes. Nothing here checks a bound.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from serrate.kernels.cpu.vectors import shuffle, splat
from serrate.kernels.dense.route import processor_features

# A tile's sums, one row of the right matrix and one broadcast must all fit in the registers.
LANES, TILE_ROWS = (16, 8) if "avx512f" in processor_features() else (8, 6)
TILE_COLUMNS = 2 * LANES
BLOCK = 8  # side of the square that `transpose_block` turns

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
Value = Any  # an LLVM value, or a Numba type


@intrinsic
def multiply_tile(
    _: Any,
    left: Value,
    left_row: Value,
    left_step: Value,
    right: Value,
    right_step: Value,
    depth: Value,
    start: Value,
    start_row: Value,
    out: Value,
    out_row: Value,
    rows: Value,
    columns: Value,
    floor: Value,
) -> Any:
    """`out = max(start + left @ right, floor)`, for up to TILE_ROWS x TILE_COLUMNS outputs.

    `left[i, k]` is at `left + i * left_row + k * left_step`. `right[k]` is at
    `right + k * right_step`, and must have TILE_COLUMNS readable values. `start` may be `out`.
    """

    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        left, left_row, left_step, right, right_step, depth = arguments[:6]
        start, start_row, out, out_row, rows, columns, floor = arguments[6:]
        vector = ir.VectorType(F32, LANES)
        fma = _declare(builder, f"llvm.fma.v{LANES}f32", vector, [vector] * 3)
        halves = I64(0), I64(4 * LANES)
        lefts = _row_addresses(builder, left, left_row, rows, TILE_ROWS)
        starts = _row_addresses(builder, start, start_row, rows, TILE_ROWS)
        outs = _row_addresses(builder, out, out_row, rows, TILE_ROWS)
        for address in outs:
            for byte in range(0, 4 * TILE_COLUMNS, 64):
                _prefetch(builder, builder.add(address, I64(byte)))
        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in halves] for _ in lefts]

        def accumulate(k: Value) -> None:
            row = builder.add(right, builder.mul(k, right_step))
            parts = [_load(builder, builder.add(row, half), vector) for half in halves]
            offset = builder.mul(k, left_step)
            for address, totals in zip(lefts, sums, strict=True):
                factor = splat(builder, _load(builder, builder.add(address, offset), F32), LANES)
                for part, total in zip(parts, totals, strict=True):
                    builder.store(builder.call(fma, [factor, part, builder.load(total)]), total)

        with cgutils.for_range(builder, depth) as loop:
            accumulate(loop.index)

        def finish(counts: list[Value]) -> None:
            # Rows past the last repeat it, so every start is read before any result is written.
            results, least = [], splat(builder, floor, LANES)
            for source, target, totals in zip(starts, outs, sums, strict=True):
                for half, count, total in zip(halves, counts, totals, strict=True):
                    before = _load(builder, builder.add(source, half), vector, count)
                    value = builder.fadd(before, builder.load(total))
                    value = builder.select(builder.fcmp_ordered("<", value, least), least, value)
                    results.append((value, builder.add(target, half), count))
            for result in results:
                _store(builder, *result)

        with builder.if_else(builder.icmp_signed(">=", columns, I64(TILE_COLUMNS))) as (whole, cut):
            with whole:
                finish([None, None])
            with cut:
                finish([columns, builder.sub(columns, I64(LANES))])

    return types.void(*[types.int64] * 12, types.float32), emit


@intrinsic(prefer_literal=True)
def copy_padded(_: Any, source: Value, target: Value, count: Value, width: Value) -> Any:
    """Write `width` values (a constant): the first `count` of `source`, then zeros."""

    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        source, target, count, _width = arguments
        vector = ir.VectorType(F32, width.literal_value)
        _store(builder, _load(builder, source, vector, count), target)

    return types.void(types.int64, types.int64, types.int64, width), emit


@intrinsic
def transpose_block(
    _: Any,
    source: Value,
    source_row: Value,
    rows: Value,
    columns: Value,
    target: Value,
    target_row: Value,
) -> Any:
    """Write a whole BLOCK x BLOCK square: the transpose of up to that much of `source`."""

    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        source, source_row, rows, columns, target, target_row = arguments
        vector = ir.VectorType(F32, BLOCK)
        addresses = _row_addresses(builder, source, source_row, rows, BLOCK)
        lines = [_load(builder, address, vector, columns) for address in addresses]
        # Each round swaps the off-diagonal corners of all squares of side 2 * bit.
        for bit in 1, 2, 4:
            upper = [BLOCK + j - bit if j & bit else j for j in range(BLOCK)]
            lower = [BLOCK + j if j & bit else j + bit for j in range(BLOCK)]
            lines = [
                shuffle(builder, lines[i & ~bit], lower if i & bit else upper, lines[i | bit])
                for i in range(BLOCK)
            ]
        for i, line in enumerate(lines):
            _store(builder, line, builder.add(target, builder.mul(I64(i), target_row)))

    return types.void(*[types.int64] * 6), emit


def _row_addresses(builder: Any, first: Value, stride: Value, rows: Value, most: int) -> list[Any]:
    """The addresses of `most` rows, of which those past `rows` repeat the last."""
    addresses = [first]
    for row in range(1, most):
        step = builder.select(builder.icmp_signed(">", rows, I64(row)), stride, I64(0))
        addresses.append(builder.add(addresses[-1], step))
    return addresses


def _load(builder: Any, address: Value, kind: Any, count: Value = None) -> Value:
    """With a `count`, the lanes from there on are zeros and their memory is not touched."""
    pointer = builder.inttoptr(address, kind.as_pointer())
    if count is None:
        return builder.load(pointer, align=4)
    operands = [pointer, I32(4), _first_lanes(builder, count, kind.count), kind(None)]
    name = f"llvm.masked.load.v{kind.count}f32.p0"
    return builder.call(_declare(builder, name, kind, [o.type for o in operands]), operands)


def _store(builder: Any, value: Value, address: Value, count: Value = None) -> None:
    pointer = builder.inttoptr(address, value.type.as_pointer())
    if count is None:
        builder.store(value, pointer, align=4)
        return
    operands = [value, pointer, I32(4), _first_lanes(builder, count, value.type.count)]
    name = f"llvm.masked.store.v{value.type.count}f32.p0"
    builder.call(_declare(builder, name, ir.VoidType(), [o.type for o in operands]), operands)


def _prefetch(builder: Any, address: Value) -> None:
    operands = [builder.inttoptr(address, ir.IntType(8).as_pointer()), I32(0), I32(3), I32(1)]
    hint = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), [o.type for o in operands])
    builder.call(hint, operands)


def _first_lanes(builder: Any, count: Value, lanes: int) -> Value:
    count = builder.select(builder.icmp_signed("<", count, I64(lanes)), count, I64(lanes))
    limit = splat(builder, builder.trunc(count, I32), lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


def _declare(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    return cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, arguments), name)
