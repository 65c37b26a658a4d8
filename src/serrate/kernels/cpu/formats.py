"""Moving rows between memory and registers, in each form that a table may be stored in."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.simd import shuffle, splat
from serrate.kernels.cpu.vectors import BLOCK, FUSED, Row, blocks_of, pack, unpack
from serrate.kernels.intrinsics import F32, I8, I16, I32, I64, Builder, Value, llvm_function
from serrate.kernels.request import code_bytes

# A form is a number, for Numba to specialise on. Quantized forms are their bits: 8, 4 and 2.
FP32, FP16, BF16 = 32, 16, 17
FORMS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
_ODD = 0x9E3779B9  # sets the columns' seeds far apart


def float_bytes(form: int) -> int:
    return 4 if form == FP32 else 2


class _Vectors:
    """Shorthand for building integer and float vectors of one length."""

    def __init__(self, builder: Builder, count: int) -> None:
        self.builder, self.count = builder, count
        self.ints, self.floats = ir.VectorType(I32, count), ir.VectorType(F32, count)

    def load(self, address: Any, element: Any) -> Any:
        return simd.load(self.builder, address, kind=ir.VectorType(element, self.count))

    def int(self, value: int) -> Any:
        return self.ints([value] * self.count)

    def float(self, value: Any) -> Any:
        return self.floats([value] * self.count)


def _from_half(context: Any, vec: _Vectors, halves: Any) -> Any:
    b = vec.builder
    triple, _, features = context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), vec.count)), vec.floats)
    # Without the instruction LLVM would call a library that Numba does not link.
    bits = b.zext(halves, vec.ints)
    size = b.shl(b.and_(bits, vec.int(0x7FFF)), vec.int(13))
    scaled = b.bitcast(b.fmul(b.bitcast(size, vec.floats), vec.float(2.0**112)), vec.ints)
    special = b.icmp_unsigned(">=", size, vec.int(0x7C00 << 13))
    size = b.select(special, b.or_(size, vec.int(0x7F800000)), scaled)
    sign = b.shl(b.and_(bits, vec.int(0x8000)), vec.int(16))
    return b.bitcast(b.or_(size, sign), vec.floats)


def _load_floats(context: Any, builder: Builder, address: Any, count: int, form: int) -> Any:
    vec = _Vectors(builder, count)
    if form == FP32:
        return vec.load(address, F32)
    if form == FP16:
        return _from_half(context, vec, vec.load(address, I16))
    wide = builder.zext(vec.load(address, I16), vec.ints)
    return builder.bitcast(builder.shl(wide, vec.int(16)), vec.floats)


def _load_row(context: Any, builder: Builder, address: Any, width: int, form: int) -> Any:
    places = [(builder.add(address, I64(at * float_bytes(form))), n) for at, n in blocks_of(width)]
    return pack(builder, [_load_floats(context, builder, *place, form) for place in places])


def _store_blocks(builder: Builder, address: Any, vectors: list[Any], form: int) -> None:
    for index, vector in enumerate(vectors):
        simd.store(builder, vector, builder.add(address, I64(index * BLOCK * float_bytes(form))))


@intrinsic(prefer_literal=True)
def load(_: Any, address: Any, width: Any) -> Any:
    """Read a float32 row."""

    def emit(context: Any, builder: Builder, _: Any, args: Any) -> Any:
        return _load_row(context, builder, args[0], width.literal_value, FP32)

    return Row.of(width.literal_value)(types.int64, width), emit


@llvm_function()
def store(builder: Builder, address: Value, row: Value) -> None:
    _store_blocks(builder, address, unpack(builder, row), FP32)


@llvm_function()
def stream(builder: Builder, address: Value, row: Value) -> None:
    """Write whole cache lines past the caches, without first reading them. `drain` must follow."""
    for index, vector in enumerate(unpack(builder, row)):
        place = builder.inttoptr(builder.add(address, I64(index * 64)), vector.type.as_pointer())
        stored = builder.store(vector, place, 64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@llvm_function()
def drain(builder: Builder) -> None:
    """Make streamed lines visible to other cores."""
    builder.fence("seq_cst")


def _row_as(width: int, form: int) -> Row:
    """Quantized rows are held in planes: a block of bytes' first codes, then their second ones.

    That needs no shuffle for each id, but only one for each bag, in `in_order`.
    """
    if form > 8:
        return Row.of(width)
    return Row(size for _, size in blocks_of(code_bytes(width, form)) for _ in range(8 // form))


@intrinsic(prefer_literal=True)
def zeros_as(_: Any, width: Any, form: Any) -> Any:
    row = _row_as(width.literal_value, form.literal_value)
    return row(width, form), lambda *_: row.llvm(None)


@intrinsic(prefer_literal=True)
def load_as(_: Any, address: Any, width: Any, form: Any) -> Any:
    """Read a row in any form. Of a quantized one this gives the codes, for `in_order`."""
    count, bits = width.literal_value, form.literal_value

    def emit(context: Any, builder: Builder, _: Any, args: Any) -> Any:
        if bits > 8:
            return _load_row(context, builder, args[0], count, bits)
        planes = []
        for start, size in blocks_of(code_bytes(count, bits)):
            vec = _Vectors(builder, size)
            packed = builder.zext(vec.load(builder.add(args[0], I64(start)), I8), vec.ints)
            # A code is masked where it lies, and `in_order` divides its place value out.
            masks = [vec.int((2**bits - 1) << shift) for shift in range(0, 8, bits)]
            planes += [builder.sitofp(builder.and_(packed, mask), vec.floats) for mask in masks]
        return pack(builder, planes)

    return _row_as(count, bits)(types.int64, width, form), emit


@intrinsic(prefer_literal=True)
def in_order(_: Any, row: Any, width: Any, form: Any) -> Any:
    """Turn a sum of rows from `load_as` into columns."""
    count, bits = width.literal_value, form.literal_value

    def emit(context: Any, builder: Builder, _: Any, args: Any) -> Any:
        if bits >= 8:
            return args[0]
        planes, share, vectors = unpack(builder, args[0]), 8 // bits, []
        for start, size in blocks_of(count):
            block, first = divmod(start, BLOCK * share)
            joined = planes[block * share : (block + 1) * share]
            length = joined[0].type.count
            if share == 4:
                joined = [
                    shuffle(builder, joined[i], range(2 * length), joined[i + 1]) for i in (0, 2)
                ]
            columns = range(first, first + size)
            order = (column % share * length + column // share for column in columns)
            vector = shuffle(builder, joined[0], order, joined[1])
            places = vector.type([0.5 ** (column % share * bits) for column in columns])
            vectors.append(builder.fmul(vector, places, flags=FUSED))
        return pack(builder, vectors)

    return Row.of(count)(row, width, form), emit


@intrinsic(prefer_literal=True)
def scale_and_bias(_: Any, address: Any, width: Any, form: Any) -> Any:
    """A quantized row's two numbers."""
    pair = types.UniTuple(types.float32, 2)

    def emit(context: Any, builder: Builder, _: Any, args: Any) -> Any:
        bits = form.literal_value
        end = builder.add(args[0], I64(code_bytes(width.literal_value, min(bits, 8))))
        both = _load_floats(context, builder, end, 2, FP32 if bits == 8 else FP16)
        numbers = [builder.extract_element(both, I32(i)) for i in (0, 1)]
        return context.make_tuple(builder, pair, numbers)

    return pair(types.int64, width, form), emit


def _scramble(b: Builder, seed: Any) -> Any:
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        seed = b.mul(b.xor(seed, b.lshr(seed, I64(31))), I64(factor))
    return b.trunc(b.lshr(seed, I64(32)), I32)


def _noise(vec: _Vectors, seed: Any) -> Any:
    """32 random bits an element."""
    b, steps = vec.builder, [i * _ODD % 2**32 for i in range(vec.count)]
    state = b.add(splat(b, seed, vec.count), vec.ints(steps))
    for factor in (0x7FEB352D, 0x846CA68B):
        state = b.mul(b.xor(state, b.lshr(state, vec.int(16))), vec.int(factor))
    return state


def _round(vec: _Vectors, row: Any, form: int, seed: Any) -> Any:
    """Add noise below the bits that are kept, and cut: the mean error is zero."""
    b, cut = vec.builder, 16 if form == BF16 else 13
    noise = b.lshr(_noise(vec, seed), vec.int(32 - cut))
    bits = b.bitcast(row, vec.ints)
    size = b.and_(bits, vec.int(0x7FFFFFFF))
    if form == BF16:
        short = b.lshr(b.add(size, noise), vec.int(cut))
    else:
        # Adding the least normal fp16 lifts a subnormal one into a range of the same spacing.
        tiny = b.icmp_unsigned("<", size, vec.int(113 << 23))
        lifted = b.bitcast(b.fadd(b.bitcast(size, vec.floats), vec.float(2.0**-14)), vec.ints)
        short = b.lshr(b.add(b.select(tiny, lifted, size), noise), vec.int(cut))
        short = b.sub(short, b.select(tiny, vec.int(113 << 10), vec.int(112 << 10)))
        short = b.select(b.icmp_signed(">", short, vec.int(0x7C00)), vec.int(0x7C00), short)
    is_nan = b.icmp_signed(">", size, vec.int(0x7F800000))
    short = b.select(is_nan, vec.int(0x7FFF), short)
    sign = b.and_(b.lshr(bits, vec.int(16)), vec.int(0x8000))
    return b.trunc(b.or_(short, sign), ir.VectorType(I16, vec.count))


@intrinsic(prefer_literal=True)
def store_as(_: Any, address: Any, row: Any, form: Any, seed: Any) -> Any:
    """Write a row in a float form, rounding stochastically from `seed` if that has 16 bits."""

    def emit(context: Any, builder: Builder, _: Any, args: Any) -> None:
        vectors, kind = unpack(builder, args[1]), form.literal_value
        if kind != FP32:
            seed = _scramble(builder, args[3])
            for i, (at, size) in enumerate(blocks_of(row.width)):
                own_seed = builder.add(seed, I32(at * _ODD % 2**32))
                vectors[i] = _round(_Vectors(builder, size), vectors[i], kind, own_seed)
        _store_blocks(builder, args[0], vectors, kind)

    return types.void(types.int64, row, form, types.int64), emit
