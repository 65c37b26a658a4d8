"""Raw memory for Numba code: pointers, prefetches, atomics and calls by address.

Nothing here checks a bound.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from serrate.kernels import CACHE_LINE

F32, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
Builder = Any  # llvmlite's IRBuilder
Value = Any  # an LLVM value or, while typing, a Numba type
L1, L2 = 3, 2  # LLVM's numbers for the cache that a prefetch fills


def llvm_function(result: Any = types.void) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(builder, *arguments)` a function for Numba code, which is inlined as emitted.

    Integers reach it as int64, floats as float32, and tuples of integers as lists.
    """

    def received(kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return types.UniTuple(types.int64, len(kind))
        if isinstance(kind, types.Integer | types.Boolean):
            return types.int64
        return types.float32 if isinstance(kind, types.Float) else kind

    def define(emit: Callable[..., Value]) -> Any:
        def lower(_: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            arguments = (
                cgutils.unpack_tuple(builder, value) if isinstance(kind, types.UniTuple) else value
                for kind, value in zip(signature.args, values, strict=True)
            )
            return emit(builder, *arguments)

        return intrinsic(wraps(emit)(lambda _, *kinds: (result(*map(received, kinds)), lower)))

    return define


def call_llvm(builder: Builder, name: str, result: Any, *operands: Value) -> Value:
    """Call one of LLVM's own intrinsics."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@intrinsic
def pointer(_: Any, address: Value, element: Value) -> Any:
    """`pointer(address, np.int64)[i]`, with no test for a negative index."""
    return types.CPointer(element.instance_type)(types.int64, element), _emit_pointer


@intrinsic
def record(_: Any, address: Value, dtype: Value) -> Any:
    """The element of a structured array that lies at `address`."""
    return dtype.dtype(types.int64, dtype), _emit_pointer


def _emit_pointer(context: Any, builder: Builder, signature: Any, args: list[Value]) -> Value:
    return builder.inttoptr(args[0], context.get_value_type(signature.return_type))


def emit_prefetch(builder: Builder, address: Value, cache: int) -> None:
    """Start fetching the line at an address. Any address is harmless."""
    line = builder.inttoptr(address, I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(cache), I32(1))


@intrinsic(prefer_literal=True)
def prefetch(_: Any, address: Value, size: Value) -> Any:
    """Start fetching `size` bytes, a constant, into L2: it can have more misses in flight."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    # Unless its size keeps it within aligned lines, a row may reach into one more.
    steps = list(range(0, size.literal_value, CACHE_LINE))
    if size.literal_value % CACHE_LINE and CACHE_LINE % size.literal_value:
        steps.append(size.literal_value - 1)

    def emit(_: Any, builder: Builder, __: Any, args: list[Value]) -> None:
        for step in steps:
            emit_prefetch(builder, builder.add(args[0], I64(step)), L2)

    return types.void(types.int64, size), emit


@intrinsic
def prefetch_item(_: Any, array: Value, index: Value) -> Any:
    """Start fetching the element at this flat index of an array into L1."""

    def emit(context: Any, builder: Builder, _: Any, args: list[Value]) -> None:
        item = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        emit_prefetch(builder, builder.ptrtoint(item, I64), L1)

    return types.void(array, types.int64), emit


@register_jitable
def prefetch_distance(size: int) -> int:
    """How many rows of `size` bytes to keep in flight."""
    return min(max(16384 // size, 4), 64)


@llvm_function(types.int64)
def fetch_add(builder: Builder, address: Value, amount: Value) -> Value:
    """Add to an int64 atomically, and give its old value."""
    counter = builder.inttoptr(address, I64.as_pointer())
    return builder.atomic_rmw("add", counter, amount, "monotonic")


@llvm_function(types.int64)
def call(builder: Builder, kernel: Value, job: Value, part: Value, scratch: Value) -> Value:
    """Call the kernel at an address. Code reached this way is compiled once, not in each caller."""
    function = builder.inttoptr(kernel, ir.FunctionType(I64, [I64] * 3).as_pointer())
    return builder.call(function, [job, part, scratch])
