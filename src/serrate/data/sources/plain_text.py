"""A kernel that splits the plainest text, which is nearly all of a large log.

It does only what it is sure of, and leaves the rest to Arrow's CSV reader. It points into the text
instead of copying it, and is several times as fast as Arrow.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from serrate.data.sources.textfiles import Block, as_bytes
from serrate.data.values.compiling import inlined, kernel
from serrate.data.values.keys import Bytes, Cells

_WIDTH = 64


def split_plain(block: Block, width: int, delimiter: str) -> list[Cells] | None:
    """The columns of a block that holds no quotes.

    None if a line is blank, ends in a bare CR, or has another number of cells.
    """
    if block.lines * width > len(block.data):
        return None
    data, starts = as_bytes(block.data), np.empty((width + 1, block.lines), np.int32)
    if not _find_cells(data, ord(delimiter), starts):
        return None
    return [Cells(data, starts[at], starts[at + 1], gap=1) for at in range(width)]


@intrinsic
def _compare_bytes(_: Any, data: Any, first: Any, byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _WIDTH)
        start = builder.gep(context.make_array(data)(context, builder, args[0]).data, [args[1]])
        found = builder.load(builder.bitcast(start, vector.as_pointer()), align=1)
        wanted = builder.insert_element(vector(0), args[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(wanted, wanted, ir.VectorType(ir.IntType(32), _WIDTH)(0))
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), ir.IntType(_WIDTH))

    return types.uint64(data, types.int64, types.uint8), emit


@inlined
def _matches(data: Bytes, first: int, byte: int) -> Any:
    """A word in which bit i says whether `data[first + i]` is `byte`."""
    if first + _WIDTH <= len(data):
        return _compare_bytes(data, first, byte)
    bits = np.uint64(0)
    for at in range(first, len(data)):
        bits |= np.uint64(data[at] == byte) << np.uint64(at - first)
    return bits


@kernel
def _find_cells(data: Bytes, delimiter: int, starts: NDArray[np.int32]) -> bool:
    """Fill in where each cell starts, and last where one more cell would."""
    width, lines = starts.shape[0] - 1, starts.shape[1]
    line, column, begun = 0, 0, np.int64(0)
    for first in range(0, len(data), _WIDTH):
        feeds = _matches(data, first, 0x0A)
        ends = feeds | _matches(data, first, delimiter)
        while ends:
            bit = trailing_zeros(ends)
            ends &= ends - np.uint64(1)
            at, column = first + np.int64(bit), column + 1
            if column > width or line == lines:
                return False
            starts[np.uint64(column), np.uint64(line)] = at + 1
            if feeds >> bit & np.uint64(1):
                filled = begun
                while filled < at and (data[filled] <= 0x20 or data[filled] == delimiter):
                    filled += 1
                if column < width or filled == at:
                    return False
                starts[0, line] = begun
                starts[width, line] -= data[at - 1] == 0x0D
                line, column, begun = line + 1, 0, at + 1
    return bool(line == lines)
