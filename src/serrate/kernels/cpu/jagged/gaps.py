"""The time bias of a block of keys, for one vector of queries, and its gradient.

A gather costs as much as the rest of a score. But from one key to the next the buckets mostly stay
as they are, and then so does the bias.
"""

import math
from functools import cache

import torch
from llvmlite import ir
from numba.core.cgutils import alloca_once_value, for_range
from torch import Tensor

from serrate.kernels.cpu.jagged.lanes import STEPS, Lanes, gather, scatter, spread, words
from serrate.kernels.cpu.jagged.panels import ROW, any_of
from serrate.kernels.cpu.simd import VECTOR, VLEN, WORDS, load, offset, splat, store
from serrate.kernels.intrinsics import F32, Builder, Value, call_llvm, llvm_function
from serrate.kernels.reference.attention import BUCKET_WIDTH

_DOUBLES = ir.VectorType(ir.DoubleType(), VLEN)
_FARTHEST, _EDGES = 2.0**125, 290  # Longer gaps get the last bucket, and the rest have an edge.
_DOUBT = 2e-4  # in buckets; more than `_logarithm` is ever off


@cache
def edges() -> Tensor:
    """The least gap of each bucket."""
    later = [math.exp(bucket * BUCKET_WIDTH) for bucket in range(1, _EDGES)]
    return torch.tensor([0, *later], dtype=torch.float64, device="cpu")


@llvm_function()
def add_gaps(
    builder: Builder,
    panels: list[Value],
    keys: list[Value],
    queries: list[Value],
    bias: list[Value],
) -> None:
    """Add to a panel of scores, and leave the places in the bias in a second one.

    `keys` is their times and their number; `queries` their times and the starts of their rows of
    the bias; and `bias` its address, its last bucket and the `edges`.
    """
    b = builder
    asked, rows = load(b, queries[0], kind=_DOUBLES), load(b, queries[1], kind=WORDS)
    before, values = alloca_once_value(b, words(-1)), alloca_once_value(b, VECTOR(None))
    with for_range(b, keys[1]) as loop:
        time = load(b, offset(b, keys[0], 8, loop.index), kind=_DOUBLES.element)
        gap = call_llvm(b, f"llvm.fabs.v{VLEN}f64", _DOUBLES, b.fsub(asked, splat(b, time)))
        places = b.add(_buckets(b, gap, *bias[1:]), rows)
        with b.if_then(any_of(b, b.icmp_signed("!=", places, b.load(before)))):
            b.store(gather(b, bias[0], places, F32), values)
            b.store(places, before)
        cell, kept = (offset(b, panel, ROW, loop.index) for panel in panels)
        (Lanes.at(b, cell) + Lanes(b, b.load(values))).store(cell)
        store(b, places, kept)


@llvm_function()
def pull_gaps(builder: Builder, panels: list[Value], keys: Value, sums: Value) -> None:
    """Add the scores' gradients to `sums` [places, VLEN], given the second panel of `add_gaps`."""
    b = builder
    before = alloca_once_value(b, load(b, panels[1], kind=WORDS))
    owed = alloca_once_value(b, VECTOR(None))

    def settle() -> None:
        cells = b.add(b.mul(b.load(before), words(VLEN)), STEPS)
        scatter(b, sums, cells, Lanes(b, gather(b, sums, cells, F32)) + Lanes(b, b.load(owed)))
        b.store(VECTOR(None), owed)

    with for_range(b, keys) as loop:
        pull, kept = (offset(b, panel, ROW, loop.index) for panel in panels)
        places = load(b, kept, kind=WORDS)
        with b.if_then(any_of(b, b.icmp_signed("!=", places, b.load(before)))):
            settle()
            b.store(places, before)
        b.store((Lanes.at(b, pull) + Lanes(b, b.load(owed))).value, owed)
    settle()


def _buckets(b: Builder, gap: Value, last: Value, edges: Value) -> Value:
    """In float32, unless a gap is so near an edge that the edge itself must decide."""
    rough = Lanes(b, b.fptrunc(gap, VECTOR))
    known = rough < _FARTHEST  # and so no NaN
    rough = rough.unless(b.or_(rough < 1.125, b.not_(known)), 1.125)
    above = _logarithm(rough) * (1 / BUCKET_WIDTH) + _DOUBT
    bucket = b.fptosi(above.value, WORDS)
    found = alloca_once_value(b, bucket)
    with b.if_then(any_of(b, above - Lanes(b, b.sitofp(bucket, VECTOR)) < 2 * _DOUBT), False):
        short = b.fcmp_ordered("<", gap, gather(b, edges, bucket, _DOUBLES.element))
        b.store(b.sub(bucket, b.zext(short, WORDS)), found)
    inside = b.and_(known, b.icmp_signed("<", b.load(found), spread(b, last)))
    return b.select(inside, b.load(found), spread(b, last))


def _logarithm(x: Lanes) -> Lanes:
    """Of its power of two, plus the series of `2 * atanh` for the rest."""
    b = x.builder
    bits = b.bitcast(x.value, WORDS)
    exponent = b.ashr(b.sub(bits, words(0x3F3504F3)), words(23))  # of x / sqrt(1 / 2)
    rest = Lanes(b, b.bitcast(b.sub(bits, b.shl(exponent, words(23))), VECTOR))
    ratio = (rest - 1) / (rest + 1)
    series = ratio * ((ratio * ratio * 0.4 + 2 / 3) * (ratio * ratio) + 2)
    return Lanes(b, b.sitofp(exponent, VECTOR)) * math.log(2) + series
