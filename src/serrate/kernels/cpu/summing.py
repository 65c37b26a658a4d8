"""Summing a table's gradients by row: the part of an update that no rule or precision affects.

A term is one id's debt: a row, the address of a gradient, and a factor. A hash table finds the rows
that recur, and only their terms are added up, in the order they occurred in. The job's `finish`
kernel is then handed one term a row.

Threads share a large table in two launches. In the first, each part takes some bags and partitions
their terms by row. In the second, each takes one partition, so no part reads all the ids.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import register_jitable

from serrate.kernels.cpu import simd
from serrate.kernels.cpu.launcher import job_type, record_type
from serrate.kernels.cpu.simd import VECTOR_BYTES, VLEN
from serrate.kernels.cpu.vectors import FUSED
from serrate.kernels.intrinsics import (
    I64,
    Builder,
    Value,
    call,
    llvm_function,
    pointer,
    prefetch,
    record,
)

# `finish` gives the arguments their meaning.
_FIELDS = "rows width finish sorts sources sources_end id_count bag_count parts partitioned shared"
TABLE = np.dtype([*record_type(_FIELDS).descr, ("arguments", "i8", 9)])
SOURCE = record_type("first bags mean start stride gradient ids offsets weights")
JOB = job_type("tables count")
# What `finish` is handed. Row `keys[i] >> shift` is owed `factors[t]` times the gradient at
# `gradients[t]`, where `t` is the rest of the key's bits.
OWED = record_type("keys shift gradients factors")
TABLE_BYTES, SOURCE_BYTES = TABLE.itemsize, SOURCE.itemsize

DIGIT_BITS = 11  # at the most: 2,048 counters stay in the first-level cache
FIXED_SCRATCH = 64 + 8 * 2**DIGIT_BITS
TERM_BYTES = 20
SUM_BYTES = 1 << 23  # of scratch, past which the sums get memory of their own
AHEAD = 24  # gradients in flight


@register_jitable
def bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 0:
        bits += 1
    return bits


@register_jitable
def padded(count: int) -> int:
    """Whole cache lines, with room for the stores that run past a list's end."""
    return (count + 4 + 63) & -64


@register_jitable
def _cell_bits(count: int, rows: int) -> int:
    """A probe that collides is a mispredicted branch, so cells are ample while they fit a cache."""
    return max(bit_length(min(rows - 1, max(2 * count, min(6 * count, 1 << 14)))), 4)


@register_jitable
def _sum_size(width: int) -> int:
    return (4 * width + VECTOR_BYTES - 1) & -VECTOR_BYTES


@register_jitable
def scratch_bytes(table: Any) -> int:
    count, rows = table.id_count, table.rows
    lists = padded(count) * (TERM_BYTES + 17) + (4 << _cell_bits(count, rows)) + 64
    return int(FIXED_SCRATCH + lists + min(count // 2 * _sum_size(table.width), SUM_BYTES))


@register_jitable(forceinline=True)
def _terms(at: int, count: int) -> tuple[Any, Any, Any]:
    """The rows, gradients and factors of a list with room for `count` terms."""
    size = 8 * padded(count)
    return pointer(at, np.int64), pointer(at + size, np.int64), pointer(at + 2 * size, np.float32)


def sum_tables(address: int, part: int, scratch: int) -> int:
    """Some neighbouring tables, each as a whole."""
    job = record(address, JOB)
    for table_at in range(job.tables, job.tables + job.count * TABLE_BYTES, TABLE_BYTES):
        table = record(table_at, TABLE)
        _gather(table, 0, table.bag_count, _terms(scratch + FIXED_SCRATCH, table.id_count))
        _sum(table_at, table.id_count, scratch)
    return 0


def partition(address: int, part: int, scratch: int) -> int:
    """Put some bags' terms in `table.partitioned`, after a matrix that says where each list is."""
    table = record(record(address, JOB).tables, TABLE)
    parts, bags = table.parts, table.bag_count
    rows, gradients, factors = own = _terms(scratch + FIXED_SCRATCH, table.id_count)
    before, count = _gather(table, bags * part // parts, bags * (part + 1) // parts, own)
    # Neighbours go to one part, as their state shares a cache line, unless rows are few.
    neighbours, ends = 4 if table.rows > 4096 else 0, pointer(scratch + 64, np.int64)
    for number in range(parts):
        ends[number] = 0
    for at in range(count):
        ends[_part_of(rows[at] >> neighbours, parts)] += 1
    bounds = pointer(table.partitioned + 8 * part * (parts + 1), np.int64)
    for number in range(parts):
        bounds[number], ends[number], before = before, before, before + ends[number]
    bounds[parts] = before
    all_rows, all_gradients, all_factors = _partitioned(table)
    for at in range(count):
        number = _part_of(rows[at] >> neighbours, parts)
        to = ends[number]
        all_rows[to], all_gradients[to], all_factors[to] = rows[at], gradients[at], factors[at]
        ends[number] = to + 1
    return 0


def sum_partition(address: int, part: int, scratch: int) -> int:
    table_at = record(address, JOB).tables
    table, count, filled = record(table_at, TABLE), 0, 0
    bounds, step = pointer(table.partitioned + 8 * part, np.int64), table.parts + 1
    for at in range(0, table.parts * step, step):
        count += bounds[at + 1] - bounds[at]
    rows, gradients, factors = _terms(scratch + FIXED_SCRATCH, count)
    all_rows, all_gradients, all_factors = _partitioned(table)
    for at in range(0, table.parts * step, step):
        start, length = bounds[at], bounds[at + 1] - bounds[at]
        _copy(all_rows, start, rows, filled, length)
        _copy(all_gradients, start, gradients, filled, length)
        _copy(all_factors, start, factors, filled, length)
        filled += length
    _sum(table_at, count, scratch)
    return 0


@register_jitable
def partitioned_bytes(table: Any) -> Any:
    return 8 * padded(table.parts * (table.parts + 1)) + TERM_BYTES * padded(table.id_count)


@register_jitable
def _partitioned(table: Any) -> Any:
    return _terms(table.partitioned + 8 * padded(table.parts * (table.parts + 1)), table.id_count)


@register_jitable
def _part_of(row: int, parts: int) -> int:
    return (row * 0x85EBCA6B & 0xFFFFFFFF) * parts >> 32


@register_jitable
def _copy(source: Any, start: int, target: Any, place: int, count: int) -> None:
    for at in range(count):
        target[place + at] = source[start + at]


@register_jitable(error_model="numpy")
def _gather(table: Any, low: int, high: int, terms: Any) -> tuple[int, int]:
    """List the terms of the table's bags from `low` up to `high`, counted over all its sources.

    Returns how many terms come before those, and how many they are.
    """
    (rows, gradients, factors), before, count = terms, 0, 0
    for source_at in range(table.sources, table.sources_end, SOURCE_BYTES):
        source = record(source_at, SOURCE)
        first, bags, bagged, mean = source.first, source.bags, source.offsets, source.mean
        start, end = first + min(max(low, 0), bags), first + min(max(high, 0), bags)
        low, high, offsets = low - bags, high - bags, pointer(bagged, np.int64)
        place = offsets[start] if bagged else start
        length = (offsets[end] if bagged else end) - place
        before += place - (offsets[first] if bagged else first)
        _copy(pointer(source.ids, np.int64), place, rows, count, length)
        stride, at = 4 * source.stride, count
        gradient = source.gradient + 4 * source.start + (start - first) * stride
        for bag in range(start, end):
            size = offsets[bag + 1] - offsets[bag] if bagged else 1
            share = np.float32(1) / np.float32(size) if mean else np.float32(1)
            # Four at a time, which the next bag overwrites, so that short bags take no branch.
            _store_four(gradients, at, gradient)
            _store_four(factors, at, share)
            for further in range(at + 4, at + size, 4):
                _store_four(gradients, further, gradient)
                _store_four(factors, further, share)
            at, gradient = at + size, gradient + stride
        weights = pointer(source.weights, np.float32)
        for at in range(length if source.weights else 0):
            factors[count + at] *= weights[place + at]
        count += length
    return before, count


@register_jitable(error_model="numpy")
def _sum(table_at: int, count: int, scratch: int) -> None:
    """Make one term of each row's, and hand them to `finish`."""
    table, room = record(table_at, TABLE), padded(count)
    rows, gradients, factors = _terms(scratch + FIXED_SCRATCH, count)
    keys_at = scratch + FIXED_SCRATCH + room * TERM_BYTES
    keys, repeats = pointer(keys_at, np.int64), pointer(keys_at + 8 * room, np.int64)
    recurs, cells = pointer(keys_at + 16 * room, np.uint8), pointer(keys_at + 17 * room, np.int32)
    limit, shift, bits = table.rows, bit_length(count), _cell_bits(count, table.rows)
    mask, last_cell, found, repeated = (1 << shift) - 1, (1 << bits) - 1, 0, 0

    # A cell holds a row's first term. A table with no more rows than cells needs no hash.
    factor = np.uint64(1 << 64 - bits) if limit <= last_cell + 1 else np.uint64(0x9E3779B97F4A7C15)
    for at in range(last_cell + 1):
        cells[at] = -1
    for term in range(count):
        row = rows[term]
        if np.uint64(row) < np.uint64(limit):  # Ids outside the table are passed over.
            cell = np.int64(np.uint64(row) * factor >> np.uint64(64 - bits))
            first = _unsigned_min(cells[cell], term)
            while rows[first] != row:
                cell = (cell + 1) & last_cell
                first = _unsigned_min(cells[cell], term)
            cells[cell], recurs[first] = first, first != term
            keys[found], repeats[repeated] = row << shift | term, first << shift | term
            found, repeated = found + (first == term), repeated + (first != term)

    firsts, recurring, width = cells, 0, table.width
    for at in range(found if width and repeated else 0):
        firsts[recurring] = keys[at] & mask
        recurring += int(recurs[keys[at] & mask])
    size, sums = _sum_size(width), keys_at + 17 * room + (4 << bits) + 64
    spill = np.empty(recurring * size if recurring * size > SUM_BYTES else 0, np.uint8)
    sums = np.int64(spill.ctypes.data) if len(spill) else sums
    for at in range(recurring):
        prefetch_row(gradients[firsts[min(at + AHEAD, recurring - 1)]], width)
        term = firsts[at]
        _add_row(sums, gradients[term], factors[term], width, False)
        gradients[term], factors[term], sums = sums, 1, sums + size
    long_bags, fetched = table.id_count >= 4 * table.bag_count, 0
    ahead = 4 * AHEAD if long_bags else AHEAD  # A bag's terms share one gradient.
    for at in range(repeated if width else 0):
        coming = gradients[repeats[min(at + ahead, repeated - 1)] & mask]
        if not long_bags or coming != fetched:
            prefetch_row(fetched := coming, width)
        first, term = repeats[at] >> shift, repeats[at] & mask
        _add_row(gradients[first], gradients[term], factors[term], width, True)

    owed = record(scratch, OWED)
    owed.keys, owed.shift = keys_at, shift
    owed.gradients, owed.factors = keys_at - 12 * room, keys_at - 4 * room
    if table.sorts:
        owed.keys = _sort(keys_at, keys_at + 8 * room, found, shift, limit, scratch + 64)
    call(table.finish, table_at, found, scratch)
    spill[:0] = 0  # keeps it alive until here


@register_jitable
def _unsigned_min(cell: int, term: int) -> int:
    return np.int64(min(np.uint64(np.uint32(cell)), np.uint64(term)))  # type: ignore[return-value]


@register_jitable(forceinline=True)
def prefetch_row(address: int, width: int) -> None:
    for line in range(address, address + 4 * width, 64):
        prefetch(line, 1)


@register_jitable(forceinline=True)
def _add_row(total: int, row: int, factor: float, width: int, adds: bool) -> None:
    """`total = total * adds + row * factor`. The total is padded to whole vectors."""
    whole = 4 * width & -VECTOR_BYTES
    for at in range(0, whole, VECTOR_BYTES):
        _add_vector(total + at, row + at, factor, VLEN, adds)
    if whole < 4 * width:
        _add_vector(total + whole, row + whole, factor, width % VLEN, adds)


@llvm_function()
def _add_vector(b: Builder, total: Value, row: Value, by: Value, count: Value, adds: Value) -> None:
    old = b.select(b.icmp_signed("!=", adds, I64(0)), simd.load(b, total), simd.VECTOR(None))
    scaled = b.fmul(simd.load(b, row, count), simd.splat(b, by), flags=FUSED)
    simd.store(b, b.fadd(old, scaled, flags=FUSED), total)


@llvm_function()
def _store_four(builder: Builder, items: Value, at: Value, value: Value) -> None:
    place = builder.bitcast(builder.gep(items, [at]), ir.VectorType(value.type, 4).as_pointer())
    builder.store(simd.splat(builder, value, 4), place, align=1)


@register_jitable(error_model="numpy")
def _sort(keys_at: int, spare_at: int, count: int, shift: int, rows: int, counters: int) -> int:
    """A radix sort by row, with as few digits as pay for so many keys. Returns their address."""
    row_bits, starts = bit_length(rows - 1), pointer(counters, np.int64)
    passes = -(-row_bits // min(max(bit_length(count), 4), DIGIT_BITS))
    for digit in range(passes):
        bits = -(-row_bits // passes)
        low, top = shift + digit * bits, (1 << bits) - 1
        keys, spare = pointer(keys_at, np.int64), pointer(spare_at, np.int64)
        for bucket in range(top + 1):
            starts[bucket] = 0
        for at in range(count):
            starts[(keys[at] >> low) & top] += 1
        filled = 0
        for bucket in range(top + 1):
            starts[bucket], filled = filled, filled + starts[bucket]
        for at in range(count):
            key = keys[at]
            to = starts[(key >> low) & top]
            starts[(key >> low) & top], spare[to] = to + 1, key
        keys_at, spare_at = spare_at, keys_at
    return keys_at
