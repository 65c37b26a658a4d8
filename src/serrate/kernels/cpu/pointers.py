"""Raw memory for Numba code. Tables are gathered by address, as each is its own allocation."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from serrate.kernels.memory import CACHE_LINE

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`pointer(address, np.int64)[i]`, with no bounds and no test for a negative index."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def record(_: Any, address: Any, dtype: Any) -> Any:
    """The element of a structured array that lies at `address`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype), emit


@register_jitable
def prefetch_distance(size: int) -> int:
    """How many rows of `size` bytes to keep in flight."""
    return min(max(16384 // size, 4), 64)


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Any, size: Any) -> Any:
    """Start fetching `size` bytes, a constant. Any address is harmless.

    They go to the second-level cache, which can have more misses in flight than the first.
    """
    if not isinstance(size, types.IntegerLiteral):
        return None
    # Unless its size keeps it within aligned lines, a row may reach into one more.
    steps = list(range(0, size.literal_value, CACHE_LINE))
    if size.literal_value % CACHE_LINE and CACHE_LINE % size.literal_value:
        steps.append(size.literal_value - 1)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for step in steps:
            line = builder.inttoptr(builder.add(args[0], I64(step)), I8.as_pointer())
            builder.call(hint, [line, I32(0), I32(2), I32(1)])

    return types.void(types.int64, size), emit


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 atomically, and give its old value."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], I64.as_pointer())
        return builder.atomic_rmw("add", counter, args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def call(_: Any, kernel: Any, job: Any, first: Any, second: Any) -> Any:
    """Call the kernel at an address. Code reached this way is compiled once, not in each caller."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(I64, [I64] * 3)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.int64(*[types.int64] * 4), emit
