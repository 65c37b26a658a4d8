"""Moving rows between memory and registers, in each form that a table may be stored in."""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from serrate.kernels.cpu.vectors import (
    BLOCK,
    F32,
    FUSED,
    I32,
    Row,
    blocks_of,
    pack,
    shuffle,
    splat,
    unpack,
)
from serrate.kernels.request import code_bytes

# A form is a number, for Numba to specialise on. Quantized forms are their bits: 8, 4 and 2.
FP32, FP16, BF16 = 32, 16, 17
FORMS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}
I8, I16, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(64)
_ODD = 0x9E3779B9  # sets the columns' seeds far apart


def float_bytes(form: int) -> int:
    return 4 if form == FP32 else 2


class _Lanes:
    """Shorthand for building integer and float vectors of one length."""

    def __init__(self, builder: Any, count: int) -> None:
        self.builder, self.count = builder, count
        self.ints, self.floats = ir.VectorType(I32, count), ir.VectorType(F32, count)

    def load(self, address: Any, element: Any) -> Any:
        kind = ir.VectorType(element, self.count).as_pointer()
        return self.builder.load(self.builder.inttoptr(address, kind), align=1)

    def int(self, value: int) -> Any:
        return self.ints([value] * self.count)

    def float(self, value: Any) -> Any:
        return self.floats([value] * self.count)


def _from_half(context: Any, lanes: _Lanes, halves: Any) -> Any:
    b = lanes.builder
    triple, _, features = context.codegen().magic_tuple()
    if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), lanes.count)), lanes.floats)
    # Without the instruction LLVM would call a library that Numba does not link.
    bits = b.zext(halves, lanes.ints)
    size = b.shl(b.and_(bits, lanes.int(0x7FFF)), lanes.int(13))
    scaled = b.bitcast(b.fmul(b.bitcast(size, lanes.floats), lanes.float(2.0**112)), lanes.ints)
    special = b.icmp_unsigned(">=", size, lanes.int(0x7C00 << 13))
    size = b.select(special, b.or_(size, lanes.int(0x7F800000)), scaled)
    sign = b.shl(b.and_(bits, lanes.int(0x8000)), lanes.int(16))
    return b.bitcast(b.or_(size, sign), lanes.floats)


def _load_floats(context: Any, builder: Any, address: Any, count: int, form: int) -> Any:
    lanes = _Lanes(builder, count)
    if form == FP32:
        return lanes.load(address, F32)
    if form == FP16:
        return _from_half(context, lanes, lanes.load(address, I16))
    wide = builder.zext(lanes.load(address, I16), lanes.ints)
    return builder.bitcast(builder.shl(wide, lanes.int(16)), lanes.floats)


def _load_row(context: Any, builder: Any, address: Any, width: int, form: int) -> Any:
    places = [(builder.add(address, I64(at * float_bytes(form))), n) for at, n in blocks_of(width)]
    return pack(builder, [_load_floats(context, builder, *place, form) for place in places])


def _store_blocks(builder: Any, address: Any, vectors: list[Any], form: int) -> None:
    for index, vector in enumerate(vectors):
        place = builder.add(address, I64(index * BLOCK * float_bytes(form)))
        builder.store(vector, builder.inttoptr(place, vector.type.as_pointer()), align=1)


@intrinsic(prefer_literal=True)
def load(_: Any, address: Any, width: Any) -> Any:
    """Read a float32 row."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _load_row(context, builder, args[0], width.literal_value, FP32)

    return Row.of(width.literal_value)(types.int64, width), emit


@intrinsic
def store(_: Any, address: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        _store_blocks(builder, args[0], unpack(builder, args[1]), FP32)

    return types.void(types.int64, row), emit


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

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if bits > 8:
            return _load_row(context, builder, args[0], count, bits)
        planes = []
        for start, size in blocks_of(code_bytes(count, bits)):
            lanes = _Lanes(builder, size)
            packed = builder.zext(lanes.load(builder.add(args[0], I64(start)), I8), lanes.ints)
            # A code is masked where it lies, and `in_order` divides its place value out.
            masks = [lanes.int((2**bits - 1) << shift) for shift in range(0, 8, bits)]
            planes += [builder.sitofp(builder.and_(packed, mask), lanes.floats) for mask in masks]
        return pack(builder, planes)

    return _row_as(count, bits)(types.int64, width, form), emit


@intrinsic(prefer_literal=True)
def in_order(_: Any, row: Any, width: Any, form: Any) -> Any:
    """Turn a sum of rows from `load_as` into columns."""
    count, bits = width.literal_value, form.literal_value

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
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

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = form.literal_value
        end = builder.add(args[0], I64(code_bytes(width.literal_value, min(bits, 8))))
        both = _load_floats(context, builder, end, 2, FP32 if bits == 8 else FP16)
        return context.make_tuple(
            builder, pair, [builder.extract_element(both, I32(i)) for i in (0, 1)]
        )

    return pair(types.int64, width, form), emit


def _scramble(b: Any, seed: Any) -> Any:
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        seed = b.mul(b.xor(seed, b.lshr(seed, I64(31))), I64(factor))
    return b.trunc(b.lshr(seed, I64(32)), I32)


def _noise(lanes: _Lanes, seed: Any) -> Any:
    """32 random bits a lane."""
    b, steps = lanes.builder, [lane * _ODD % 2**32 for lane in range(lanes.count)]
    state = b.add(splat(b, seed, lanes.count), lanes.ints(steps))
    for factor in (0x7FEB352D, 0x846CA68B):
        state = b.mul(b.xor(state, b.lshr(state, lanes.int(16))), lanes.int(factor))
    return state


def _round(lanes: _Lanes, row: Any, form: int, seed: Any) -> Any:
    """Add noise below the bits that are kept, and cut: the mean error is zero."""
    b, cut = lanes.builder, 16 if form == BF16 else 13
    noise = b.lshr(_noise(lanes, seed), lanes.int(32 - cut))
    bits = b.bitcast(row, lanes.ints)
    size = b.and_(bits, lanes.int(0x7FFFFFFF))
    if form == BF16:
        short = b.lshr(b.add(size, noise), lanes.int(cut))
    else:
        # Adding the least normal fp16 lifts a subnormal one into a range of the same spacing.
        tiny = b.icmp_unsigned("<", size, lanes.int(113 << 23))
        lifted = b.bitcast(b.fadd(b.bitcast(size, lanes.floats), lanes.float(2.0**-14)), lanes.ints)
        short = b.lshr(b.add(b.select(tiny, lifted, size), noise), lanes.int(cut))
        short = b.sub(short, b.select(tiny, lanes.int(113 << 10), lanes.int(112 << 10)))
        short = b.select(b.icmp_signed(">", short, lanes.int(0x7C00)), lanes.int(0x7C00), short)
    short = b.select(
        b.icmp_signed(">", size, lanes.int(0x7F800000)), lanes.int(0x7FFF), short
    )  # NaN
    sign = b.and_(b.lshr(bits, lanes.int(16)), lanes.int(0x8000))
    return b.trunc(b.or_(short, sign), ir.VectorType(I16, lanes.count))


@intrinsic(prefer_literal=True)
def store_as(_: Any, address: Any, row: Any, form: Any, seed: Any) -> Any:
    """Write a row in a float form, rounding stochastically from `seed` if that has 16 bits."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        vectors, kind = unpack(builder, args[1]), form.literal_value
        if kind != FP32:
            seed = _scramble(builder, args[3])
            vectors = [
                _round(
                    _Lanes(builder, size), vector, kind, builder.add(seed, I32(at * _ODD % 2**32))
                )
                for vector, (at, size) in zip(vectors, blocks_of(row.lanes), strict=True)
            ]
        _store_blocks(builder, args[0], vectors, kind)

    return types.void(types.int64, row, form, types.int64), emit
