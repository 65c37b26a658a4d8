"""Bringing a table's gradients together by row: the part of an update that no width affects.

A job is one table. Each of its parts takes a share of the rows, sorts their occurrences, and hands
the runs to the job's `finish` kernel. A row's gradients are added in the order they occurred in.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from serrate.kernels.caching import cached_jit
from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import (
    address,
    compiled,
    job_type,
    launch,
    record_type,
    thread_count,
)
from serrate.kernels.intrinsics import call, pointer, prefetch, record
from serrate.kernels.memory import FLOAT32, addresses
from serrate.kernels.request import Layout, Target

_SIZES = job_type("rows width sources sources_end id_count bag_count finish")
JOB = np.dtype([*_SIZES.descr, ("arguments", "i8", 6)])  # `finish` gives these their meaning.
SOURCE = record_type("first bags mean start stride gradient ids offsets weights")
SOURCE_BYTES = SOURCE.itemsize
# What `finish` is handed. Run `r` is row `rows[r]`, and its occurrences end at `ends[r]`.
# Occurrence `i` owes `factors[t]` times the gradient at `gradients[t]`, for `t = keys[i] & mask`.
RUNS = record_type("rows ends keys mask gradients factors")

DIGIT_BITS = 11  # at the most: 2,048 counters stay in the first-level cache
FIXED_SCRATCH = 256 + 2 * 8 * 2**DIGIT_BITS
PACK_FROM = 4  # reads of each gradient row, from which copying them side by side pays
OVERHEAD = 32  # an id costs about as much to sort as this many values cost to move


class Grouping:
    """Some targets' jobs, waiting for their `finish` kernels.

    With hundreds of small tables, Python's work on each would outlast the kernels'. So it only
    lists the pieces, and compiled code writes the jobs.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        owed: list[int] = []  # for each piece: its target, its lookup, and its table in that
        lookups: dict[tuple[int, int], tuple[int, NDArray[np.int64]]] = {}
        words: list[int] = []  # for each lookup: its slots' address, then a SOURCE's last four
        last: Any = None, None
        for number, target in enumerate(targets):
            for request, gradient, table in target.pieces:
                if request is not last[0] or gradient is not last[1]:
                    last, key = (request, gradient), (id(request), id(gradient))
                    if key not in lookups:
                        lookups[key] = len(words), (slots := _slots_by_table(request.layout))
                        words += address(slots), *addresses(gradient, of=FLOAT32)
                        words += request.addresses()
                    lookup = lookups[key][0]
                owed += number, lookup, table
        self.jobs = np.zeros(len(targets), JOB)
        shapes = [target.weight.shape for target in targets]
        self.widths = [shape[1] for shape in shapes]
        self._words = self.jobs.view(np.int64).reshape(len(targets), JOB.itemsize // 8)
        self._words[:, 2], self._words[:, 3] = [shape[0] for shape in shapes], self.widths
        self._sources, self._cost = _list_sources(
            self._words, np.array(owed, np.int64), np.array(words, np.int64)
        )

    def run(self, finishes: Sequence[Sequence[int]], split: bool) -> None:
        """Launch, given a list of every target's `finish`, and one for each of its `arguments`.

        With `split`, threads share the rows of a large table.
        """
        self._words[:, 8 : 8 + len(finishes)] = np.array(finishes, np.int64).T
        threads = thread_count(self._cost) if split else 1
        queue = np.empty_like(self._words)
        scratch = _share_out(self._words, queue, compiled(_group), self._cost, threads)
        launch(queue, self._cost, FIXED_SCRATCH + scratch + 256)


@lru_cache(maxsize=256)
def _slots_by_table(layout: Layout) -> NDArray[np.int64]:
    """Where each table's slots start in this array, and end; then each as a SOURCE's first five."""
    starts = accumulate((5 * len(own) for own in layout.slots_of), initial=len(layout.widths) + 1)
    slots = (word for own in layout.slots_of for slot in own for word in layout.slots[slot][1:])
    return np.array([*starts, *slots], np.int64)


@cached_jit()
def _list_sources(jobs: Any, owed: Any, lookups: Any) -> tuple[Any, int]:
    """Give each job its sources, and count their ids and bags. Returns them, and the whole cost."""
    count = cost = 0
    for piece in range(0, len(owed), 3):
        slots, table = pointer(lookups[owed[piece + 1]], np.int64), owed[piece + 2]
        count += (slots[table + 1] - slots[table]) // 5
    sources = np.empty(count * SOURCE_BYTES, np.uint8)
    end = np.int64(sources.ctypes.data)
    for piece in range(0, len(owed), 3):
        job, lookup = record(np.int64(jobs[owed[piece]].ctypes.data), JOB), owed[piece + 1]
        slots, table = pointer(lookups[lookup], np.int64), owed[piece + 2]
        if not job.sources:
            job.sources = end
        for slot in range(slots[table], slots[table + 1], 5):
            for word in range(9):
                pointer(end, np.int64)[word] = (
                    slots[slot + word] if word < 5 else lookups[lookup + word - 4]
                )
            source = record(end, SOURCE)
            offsets, ids = pointer(source.offsets, np.int64), source.bags
            if source.offsets:
                ids = offsets[source.first + source.bags] - offsets[source.first]
            job.id_count, job.bag_count = job.id_count + ids, job.bag_count + source.bags
            cost, end = cost + ids * (job.width + OVERHEAD), end + SOURCE_BYTES
        job.sources_end = end
    return sources, cost


@cached_jit()
def _share_out(jobs: Any, queue: Any, kernel: int, total: int, threads: int) -> int:
    """Split the jobs into parts, and copy them into `queue`. Returns the scratch that one needs."""
    sizes, scratch, filled = np.empty(len(jobs), np.int64), 0, 0
    for number in range(len(jobs)):
        job = record(np.int64(jobs[number].ctypes.data), JOB)
        ids, bags, cost = job.id_count, job.bag_count, job.id_count * (job.width + OVERHEAD)
        # Every part reads all of its table's ids, so tables are split only as balance needs.
        shares = cost * 3 * threads / total if threads > 1 else 0.0
        job.kernel, job.parts = kernel, min(max(round(shares), 1), 2 * threads)
        packs = ids >= PACK_FROM * job.parts * bags
        scratch = max(scratch, ids * 36 + bags * (12 + job.width * 4 * packs))
        sizes[number] = _bit_length(cost // job.parts)
    # The largest go first. Among tables of a size the last does, as its rows are still cached.
    for size in range(_bit_length(total), -1, -1):
        for number in range(len(jobs) - 1, -1, -1):
            if sizes[number] == size:
                for word in range(jobs.shape[1]):
                    queue[filled, word] = jobs[number, word]
                filled += 1
    return scratch


@register_jitable
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 0:
        bits += 1
    return bits


def _group(address: int, part: int, scratch: int) -> int:
    job, runs = record(address, JOB), record(scratch, RUNS)
    most, parts, rows = job.id_count + 2, job.parts, np.uint64(job.rows)
    terms = most + job.bag_count
    counters = scratch + 256
    keys_at = scratch + FIXED_SCRATCH
    spare_at = keys_at + most * 8
    runs.ends, runs.gradients = keys_at + most * 16, keys_at + most * 24
    runs.factors = runs.gradients + terms * 8
    packed = (runs.factors + terms * 4 + 63) & -64
    packs = job.id_count >= PACK_FROM * parts * job.bag_count
    keys, gradients = pointer(keys_at, np.int64), pointer(runs.gradients, np.int64)
    factors, shift = pointer(runs.factors, np.float32), _bit_length(terms)

    # A key is a row, above the number of its term: one term a bag, or an id if weighted.
    count: Any = 0
    term: Any = 0
    # Neighbours go to one part, as their state shares a cache line, unless rows are few.
    neighbours = 4 if job.rows > 4096 else 0
    for source_at in range(job.sources, job.sources_end, SOURCE_BYTES):
        source = record(source_at, SOURCE)
        ids, offsets = pointer(source.ids, np.int64), pointer(source.offsets, np.int64)
        weights, weighted = pointer(source.weights, np.float32), source.weights
        bagged, mean, size = source.offsets, source.mean, job.width * 4
        original, stride = source.gradient + source.start * 4, source.stride * 4
        place = offsets[source.first] if bagged else source.first
        for bag in range(source.first, source.first + source.bags):
            end = offsets[bag + 1] if bagged else bag + 1
            share = np.float32(1) / np.float32(end - place) if mean else np.float32(1)
            gradient = original
            if packs:  # Rows that lie a power of two apart would crowd a few cache sets.
                gradient, packed = packed, packed + size
                for at in range(0, size, 64):
                    prefetch(original + 16 * stride + at, 1)
                for at in range(0, size - 31, 32):
                    store(gradient + at, load(original + at, 8))
                for at in range(size & -32, size, 4):
                    store(gradient + at, load(original + at, 1))
            gradients[term], factors[term] = gradient, share
            while place < end:
                row = ids[place]
                mine = np.uint64(row) < rows
                if parts > 1:
                    hashed = (row >> neighbours) * 0x9E3779B1 & 0xFFFFFFFF
                    mine &= (hashed * parts) >> 32 == part
                keys[count] = (row << shift) | term
                count += mine
                if weighted:
                    gradients[term], factors[term] = gradient, share * weights[place]
                    term += mine
                place += 1
            term += weighted == 0
            original += stride

    # A stable radix sort by row, with as few digits as the number of keys makes worthwhile.
    row_bits = _bit_length(job.rows - 1)
    passes = -(-row_bits // min(max(_bit_length(count), 4), DIGIT_BITS))
    starts = pointer(counters, np.int64)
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

    runs.keys, runs.rows, runs.mask = keys_at, spare_at, (1 << shift) - 1
    keys, distinct = pointer(keys_at, np.int64), pointer(spare_at, np.int64)
    ends, found = pointer(runs.ends, np.int64), 0
    keys[count] = -1
    for at in range(count):
        row = keys[at] >> shift
        distinct[found], ends[found] = row, at + 1
        found += row != keys[at + 1] >> shift
    return int(call(job.finish, address, found, scratch))
