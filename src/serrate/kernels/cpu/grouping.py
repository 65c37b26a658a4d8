"""Bringing a table's gradients together by row: the part of an update that no width affects.

A job is one table. Each of its parts takes a share of the rows, sorts their occurrences, and hands
the runs to the job's `finish` kernel. A row's gradients are added in the order they occurred in.
"""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import compiled, job_type, launch, record_type, thread_count
from serrate.kernels.intrinsics import call, pointer, prefetch, record
from serrate.kernels.memory import addresses
from serrate.kernels.request import Layout, Request, Target

_SIZES = job_type("rows width sources sources_end id_count bag_count finish")
JOB = np.dtype([*_SIZES.descr, ("arguments", "i8", 6)])  # `finish` gives these their meaning.
_pack = struct.Struct(f"{JOB.itemsize // 8}q").pack
SOURCE = record_type("first bags mean start stride gradient ids offsets weights")
SOURCE_BYTES = SOURCE.itemsize
# What `finish` is handed. Run `r` is row `rows[r]`, and its occurrences end at `ends[r]`.
# Occurrence `i` owes `factors[t]` times the gradient at `gradients[t]`, for `t = keys[i] & mask`.
RUNS = record_type("rows ends keys mask gradients factors")

DIGIT_BITS = 11  # at the most: 2,048 counters stay in the first-level cache
FIXED_SCRATCH = 256 + 2 * 8 * 2**DIGIT_BITS
PACK_FROM = 4  # reads of each gradient row, from which copying them side by side pays
OVERHEAD = 32  # an id costs about as much to sort as this many values cost to move
Slots = list[list[tuple[int, "array[int]"]]]


class Grouping:
    """Some targets' jobs, waiting for their `finish` kernels.

    Plain lists build them: each NumPy call would cost as much as several tables do here.
    """

    def __init__(self, targets: Sequence[Target]) -> None:
        self.sources = sources = array("q")
        # For each target: its shape, where its sources lie, and how many ids and bags they hold.
        self.sizes: list[tuple[int, int, int, int, int, int]] = []
        described: dict[tuple[int, int], tuple[Slots, array[int], list[int]]] = {}
        start = 0
        for target in targets:
            ids = bags = 0
            for request, gradient, table in target.pieces:
                key = id(request), id(gradient)
                if key not in described:
                    described[key] = _describe(request, gradient)
                slots, tensors, bounds = described[key]
                for at, words in slots[table]:
                    sources += words
                    sources += tensors
                    ids, bags = ids + bounds[at + 1] - bounds[at], bags + words[1]
            (rows, width), end = target.weight.shape, len(sources) * 8
            self.sizes.append((rows, width, start, end, ids, bags))
            start = end

    def run(self, finishes: Sequence[tuple[int, ...]], split: bool) -> None:
        """Launch, given each target's `finish` and `arguments`.

        With `split`, threads share the rows of a large table.
        """
        costs = [ids * (width + OVERHEAD) for _, width, _, _, ids, _ in self.sizes]
        total, kernel, base = sum(costs), compiled(_group), self.sources.buffer_info()[0]
        threads = thread_count(total) if split else 1
        # Every part reads all of its table's ids, so tables are split only as balance needs.
        share = total / (3 * threads) if threads > 1 else math.inf
        queue: list[tuple[int, int, bytes]] = []
        scratch = 0
        for sizes, cost, finish in zip(self.sizes, costs, finishes, strict=True):
            rows, width, start, end, ids, bags = sizes
            parts = 1 if cost < share else min(round(cost / share), 2 * threads)
            needed = ids * 36 + bags * (12 + width * 4 * (ids >= PACK_FROM * parts * bags))
            if needed > scratch:
                scratch = needed
            job = _pack(kernel, parts, rows, width, base + start, base + end, ids, bags, *finish)
            queue.append(((cost // parts).bit_length(), len(queue), job))
        # The largest go first. Among tables of a size the last does, as its rows are still cached.
        packed = b"".join([job for _, _, job in sorted(queue, reverse=True)])
        launch(np.frombuffer(bytearray(packed), JOB), total, FIXED_SCRATCH + scratch + 256)


def _describe(request: Request, gradient: Tensor) -> tuple[Slots, array[int], list[int]]:
    """Each table's slots, the addresses that end a SOURCE, and where slots' ids start and end."""
    layout, ids, offsets, weights = request
    slots, bags = _slots_and_bounds(layout)
    bounds = bags if offsets is None else offsets.numpy()[bags]
    return slots, array("q", addresses(gradient, ids, offsets, weights)), bounds.tolist()


@lru_cache(maxsize=256)
def _slots_and_bounds(layout: Layout) -> tuple[Slots, NDArray[np.int64]]:
    """Each slot's place among the bounds, with the words that start its SOURCE; and the bounds."""
    slots = [[(2 * i, array("q", layout.slots[i][1:])) for i in own] for own in layout.slots_of]
    return slots, np.array([(s.first, s.first + s.bags) for s in layout.slots], np.int64).ravel()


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
