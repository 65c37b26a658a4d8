"""One kernel that scores a row with any model, from a list of instructions on float32 values.

For a few rows, calling torch's operators costs many times their arithmetic. A row's values lie in
a frame. An instruction with `each` runs for every id of its key's bag, and each id has a further
frame. An operand is a place in the row's frame, or from `FRAME` up one in the id's, or below zero
the negated address of constants.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import register_jitable

from serrate.kernels.caching import cached_jit
from serrate.kernels.cpu import simd
from serrate.kernels.cpu.launcher import record_type
from serrate.kernels.cpu.maps.buckets import MAP, locate
from serrate.kernels.intrinsics import (
    F32,
    I32,
    I64,
    Builder,
    Value,
    call_llvm,
    llvm_function,
    pointer,
    record,
)

FRAME = 1 << 20  # values at most
PANEL = 64  # A product reads and writes so many columns at a time, past its last one too.

ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, EXP = range(7)  # of `size` values of a and b
GATHER = 7  # the values at the int32 places a
PRODUCT = 8  # `depth` values of a, times b: its rows are `stride` apart, and its panels `step`
TOTAL = 9  # of a, over the ids of the bag
COUNT, WEIGHT = 10, 11  # of the bag, and of the id; b holds `depth` factors, from the last place on
ROW, POOL = 12, 13  # of the id, and of the bag, in the table a, whose rows are `stride` bytes apart

INSTRUCTION = record_type(
    "operator key each out size a b depth stride step"
    " rows bits halves id_map mean weighted"  # `halves` holds the value of every 16-bit float
)


@llvm_function()
def _panel(
    builder: Builder, out: Value, x: Value, picks: Value, count: Value, rows: Value, stride: Value
) -> None:
    """`out[:PANEL]` is the sum of `x[k] * rows[k]` over the first `count` of the `picks`."""
    kind = ir.VectorType(F32, PANEL)
    total = cgutils.alloca_once_value(builder, kind(None))
    with cgutils.for_range(builder, count) as loop:
        k = builder.zext(
            simd.load(builder, simd.offset(builder, picks, 4, loop.index), kind=I32), I64
        )
        factor = simd.splat(
            builder, simd.load(builder, simd.offset(builder, x, 4, k), kind=F32), PANEL
        )
        row = simd.load(builder, builder.add(rows, builder.mul(k, stride)), kind=kind)
        operands = factor, row, builder.load(total)
        builder.store(call_llvm(builder, f"llvm.fmuladd.v{PANEL}f32", kind, *operands), total)
    simd.store(builder, builder.load(total), out)


@register_jitable
def _address(operand: int, frame: int, own: int) -> int:
    return -operand if operand < 0 else (own if operand >= FRAME else frame) + operand % FRAME * 4


@register_jitable
def _pointwise(operator: int, size: int, out: Any, a: Any, b: Any) -> None:
    for i in range(size if operator == ADD else 0):
        out[i] = a[i] + b[i]
    for i in range(size if operator == SUBTRACT else 0):
        out[i] = a[i] - b[i]
    for i in range(size if operator == MULTIPLY else 0):
        out[i] = a[i] * b[i]
    for i in range(size if operator == DIVIDE else 0):
        out[i] = np.divide(a[i], b[i])
    for i in range(size if operator == MINIMUM else 0):
        out[i] = np.minimum(a[i], b[i])
    for i in range(size if operator == MAXIMUM else 0):
        out[i] = np.maximum(a[i], b[i])
    for i in range(size if operator == EXP else 0):
        out[i] = np.exp(a[i])


@register_jitable
def _product(op: Any, out: int, a: int, b: int, picks: int) -> None:
    x, picked, count = pointer(a, np.float32), pointer(picks, np.int32), 0
    for k in range(op.depth):  # Constants are finite, so a zero's row need not be read.
        picked[count] = k
        count += (x[k] != 0) | (op.b >= 0)
    for panel in range((op.size + PANEL - 1) // PANEL):
        _panel(out + panel * PANEL * 4, a, picks, count, b + panel * op.step * 4, op.stride * 4)


@register_jitable
def _weight(op: Any, weights: Any, at: int, end: int) -> Any:
    weight = weights[at] if op.weighted and len(weights) else np.float32(1)
    if op.depth:
        weight *= pointer(-op.b, np.float32)[min(end - 1 - at, op.depth - 1)]
    return weight


@register_jitable
def _add_row(op: Any, id: int, weight: Any, out: Any) -> bool:
    """Whether the id is sound. One that a dynamic table does not know adds nothing."""
    number = locate(record(op.id_map, MAP), id) if op.id_map else id
    if not 0 <= number < op.rows:
        return bool(op.id_map) and id >= 0
    row, bits, size = -op.a + number * op.stride, op.bits, op.size
    halves, codes = pointer(-op.halves, np.float32), pointer(row, np.uint8)
    for i in range(size if bits == 32 else 0):
        out[i] += weight * pointer(row, np.float32)[i]
    for i in range(size if bits == 16 else 0):
        out[i] += weight * halves[pointer(row, np.uint16)[i]]
    if bits == 8:
        scale, bias = pointer(row + size, np.float32)[0], pointer(row + size, np.float32)[1]
        for i in range(size):
            out[i] += weight * (np.float32(codes[i]) * scale + bias)
    elif bits < 8:
        end = pointer(row + op.stride - 4, np.uint16)
        for i in range(size):
            code = codes[i * bits >> 3] >> (i * bits & 7) & ((1 << bits) - 1)
            out[i] += weight * (np.float32(code) * halves[end[0]] + halves[end[1]])
    return True


@cached_jit(nogil=True, error_model="numpy")
def interpret(program: Any, dense: Any, ids: Any, lengths: Any, weights: Any, results: Any) -> bool:
    """Fill `results` [B, K] from the last instruction, or give False if the inputs are unsound.

    `program` is the instructions as rows of int64, after one of: the number of keys, the sizes of
    the two frames, the greatest depth, and how many ids of `each` are worth running in all.
    """
    keys, size, own_size, depth, most = program[0, :5]
    rows, first = len(dense), np.int64(program.ctypes.data)
    bounds, longest, looped = np.zeros(len(lengths) + 1, np.int64), 0, 0
    for bag in range(len(lengths)):
        if not 0 <= lengths[bag] <= len(ids):
            return False
        bounds[bag + 1] = bounds[bag] + lengths[bag]
    if len(lengths) != keys * rows or bounds[-1] != len(ids) or len(weights) not in (0, len(ids)):
        return False
    for number in range(1, len(program)):
        op = record(first + number * program.strides[0], INSTRUCTION)
        for row in range(rows * op.each):
            longest = max(longest, lengths[op.key * rows + row])
            looped = max(looped, bounds[(op.key + 1) * rows] - bounds[op.key * rows])
    if looped > most:
        return False
    memory = np.zeros(depth + size + longest * own_size, np.float32)
    picks = np.int64(memory.ctypes.data)
    frame = picks + depth * 4
    for row in range(rows):
        for i in range(dense.shape[1]):
            memory[depth + i] = dense[row, i]
        for number in range(1, len(program)):
            op = record(first + number * program.strides[0], INSTRUCTION)
            start = end = 0
            if op.key >= 0:
                start, end = bounds[op.key * rows + row], bounds[op.key * rows + row + 1]
            for turn in range(end - start if op.each else 1):
                own = frame + (size + turn * own_size) * 4
                target, a = _address(op.out, frame, own), _address(op.a, frame, own)
                out, b, count = pointer(target, np.float32), _address(op.b, frame, own), op.size
                if op.operator <= EXP:
                    _pointwise(
                        op.operator, count, out, pointer(a, np.float32), pointer(b, np.float32)
                    )
                elif op.operator == GATHER:
                    for i in range(count):
                        place = pointer(a, np.int32)[i]
                        out[i] = pointer(own if place >= FRAME else frame, np.float32)[
                            place & (FRAME - 1)
                        ]
                elif op.operator == PRODUCT:
                    _product(op, target, a, b, picks)
                elif op.operator == COUNT:
                    out[0] = end - start
                elif op.operator == WEIGHT:
                    out[0] = _weight(op, weights, start + turn, end)
                else:
                    for i in range(count):
                        out[i] = 0
                    for at in range(start + turn, start + turn + 1 if op.each else end):
                        if op.operator == TOTAL:
                            terms = pointer(a + (at - start) * own_size * 4, np.float32)
                            for i in range(count):
                                out[i] += terms[i]
                        elif not _add_row(op, ids[at], _weight(op, weights, at, end), out):
                            return False
                    for i in range(count if op.mean and end - start > 1 else 0):
                        out[i] /= np.float32(end - start)
        for i in range(results.shape[1]):
            results[row, i] = memory[depth + program[-1, 3] + i]
    return True
