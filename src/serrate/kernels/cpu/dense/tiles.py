"""Products of small matrices that lie in the first-level cache, and have no zeros to pass over."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from serrate.kernels.cpu.simd import (
    BYTES,
    VECTOR,
    Value,
    add_product,
    broadcast,
    load,
    moved,
    prefetch_line,
    store,
    unroll,
    variable,
)

TILE_ROWS = 9  # at most; a tile is one vector wide
PACE = BYTES // 2  # bytes prefetched at each step; a burst of prefetches would stall the core

Matrix = tuple[int, int]  # an address, and the bytes from one row to the next


@register_jitable(error_model="numpy")
def multiply(
    left: Matrix, right: Matrix, out: Matrix, shape: tuple[int, int, int], ahead: tuple[int, int]
) -> tuple[int, int]:
    """`out = left @ right`, where `shape` is rows, depth and columns, of which one vector is done.

    Meanwhile memory is prefetched from both addresses of `ahead`; the result says how far.
    """
    (rows, depth, columns), top = shape, 0
    for tiles in range(-(-rows // TILE_ROWS), 0, -1):
        height = (rows - top) // tiles
        lefts, outs = (left[0] + top * left[1], left[1]), (out[0] + top * out[1], out[1])
        _tile(lefts + right + outs + (height, depth, columns) + ahead)
        top, ahead = top + height, (ahead[0] + PACE * depth, ahead[1] + PACE * depth)
    return ahead


@intrinsic
def _tile(_: Any, numbers: Value) -> Any:
    def emit(_: Any, builder: Any, __: Any, arguments: list[Value]) -> None:
        values = cgutils.unpack_tuple(builder, arguments[0])
        left, left_row, right, right_row, out, out_row, rows, depth, columns, *ahead = values

        def multiply(height: int) -> None:
            sums = [variable(builder, VECTOR(None)) for _ in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                for address in ahead:
                    prefetch_line(builder, moved(builder, address, PACE, loop.index))
                line = load(builder, builder.add(right, builder.mul(loop.index, right_row)))
                column = moved(builder, left, 4, loop.index)
                for i, total in enumerate(sums):
                    factor = broadcast(builder, moved(builder, column, i, left_row))
                    add_product(builder, total, factor, line)
            for i, total in enumerate(sums):
                store(builder, builder.load(total), moved(builder, out, i, out_row), columns)

        unroll(builder, rows, range(1, TILE_ROWS + 1), multiply)

    return types.void(numbers), emit
