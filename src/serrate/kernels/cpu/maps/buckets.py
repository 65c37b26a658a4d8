"""The hash index that finds an id's row.

A map's whole state is its entries: `(id, use)` for each row. Everything else in a MAP is derived
from those, and changes no result. A bucket is one cache line: 15 slots, each a few bits of an id's
hash above its row plus one, then a count of the ids that found the bucket full and went on.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from serrate.kernels.cpu.launcher import record_type
from serrate.kernels.cpu.simd import splat
from serrate.kernels.intrinsics import I32, I64, llvm_function, pointer, prefetch

MAP = record_type(
    "entries capacity buckets bucket_count row_mask salt"  # the index
    " clock count_step free queue head tail heap heaped held covered"  # eviction
    " waiting sightings admit_after"  # admission
)

SLOTS = 15
IDS_A_BUCKET = 8  # on average, when full: then under 1% of buckets overflow
AHEAD = 32  # ids fetched ahead of the one in hand


@llvm_function(types.int64)
def _first_within(builder: Any, bucket: Any, low: Any, span: Any) -> Any:
    """The first slot that holds one of the `span` values from `low` up; SLOTS if none does."""
    slots = builder.load(builder.inttoptr(bucket, ir.VectorType(I32, 16).as_pointer()), align=4)
    lows, spans = (splat(builder, builder.trunc(value, I32), 16) for value in (low, span))
    within = builder.icmp_unsigned("<", builder.sub(slots, lows), spans)
    mask = builder.zext(builder.bitcast(within, ir.IntType(16)), I64)
    return builder.cttz(builder.or_(mask, I64(1 << SLOTS)), ir.IntType(1)(1))


@register_jitable
def scramble(value: int) -> int:
    """A bijection of int64 in which every bit depends on every other."""
    value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * 0x2545F4914F6CDD1D
    value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * 0x5851F42D4C957F2D
    return value ^ ((value >> 32) & 0xFFFFFFFF)


@register_jitable
def _first_bucket(hashed: int, count: int) -> int:
    return (((hashed >> 32) & 0xFFFFFFFF) * count) >> 32


@register_jitable
def _bucket_and_tag(table: Any, key: int) -> tuple[int, int]:
    """An id's first bucket, and the part of its slot that is not the row."""
    hashed = scramble(key ^ table.salt)
    return _first_bucket(hashed, table.bucket_count), hashed & 0xFFFFFFFF & ~table.row_mask


@register_jitable
def _next(table: Any, bucket: int) -> int:
    return 0 if bucket + 1 == table.bucket_count else bucket + 1


@register_jitable
def prefetch_bucket(table: Any, key: int) -> None:
    prefetch(table.buckets + _bucket_and_tag(table, key)[0] * 64, 64)


@register_jitable
def guess(table: Any, ids: Any, rows: Any, start: int, end: int) -> None:
    """Write each id's likely row, without a branch that depends on the data.

    An id that certainly has none gets -1, and one that may lie in a later bucket gets -2.
    """
    buckets, count, mask, salt = table.buckets, table.bucket_count, table.row_mask, table.salt
    for coming in range(start, end + AHEAD):
        if coming < end:
            rows[coming] = hashed = scramble(ids[coming] ^ salt)
            prefetch(buckets + _first_bucket(hashed, count) * 64, 64)
        if coming >= start + AHEAD:
            hashed = rows[coming - AHEAD]
            bucket = buckets + _first_bucket(hashed, count) * 64
            slot = _first_within(bucket, (hashed & ~mask) + 1, mask)
            word = np.int64(pointer(bucket, np.uint32)[slot])
            found, went_on = slot != SLOTS, (slot == SLOTS) & (word != 0)
            rows[coming - AHEAD] = (word & mask) * found - went_on - 1


@register_jitable
def locate(table: Any, key: int) -> int:
    """An id's row, or -1."""
    entries, mask = pointer(table.entries, np.int64), table.row_mask
    bucket, tag = _bucket_and_tag(table, key)
    for _ in range(table.bucket_count):
        address = table.buckets + bucket * 64
        slots = pointer(address, np.uint32)
        for slot in range(_first_within(address, tag + 1, mask), SLOTS):
            row = np.int64(slots[slot]) - tag - 1
            if 0 <= row < mask and entries[2 * row] == key:
                return int(row)
        if slots[SLOTS] == 0:
            break
        bucket = _next(table, bucket)
    return -1


@register_jitable
def insert(table: Any, key: int, row: int) -> None:
    bucket, tag = _bucket_and_tag(table, key)
    while True:  # There are more slots than rows.
        address = table.buckets + bucket * 64
        slots, slot = pointer(address, np.uint32), _first_within(address, 0, 1)
        if slot < SLOTS:
            slots[slot] = tag + row + 1
            return
        slots[SLOTS] += 1
        bucket = _next(table, bucket)


@register_jitable
def remove(table: Any, key: int, row: int) -> None:
    bucket, tag = _bucket_and_tag(table, key)
    for _ in range(table.bucket_count):
        address = table.buckets + bucket * 64
        slots, slot = pointer(address, np.uint32), _first_within(address, tag + row + 1, 1)
        if slot < SLOTS:
            slots[slot] = 0
            return
        slots[SLOTS] -= 1
        bucket = _next(table, bucket)
