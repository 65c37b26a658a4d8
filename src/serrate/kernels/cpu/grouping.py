"""Bringing a table's gradients together by row: the part of an update that no width affects.

A job is one table. Each of its parts takes a share of the rows, sorts their occurrences, and hands
the runs to the job's `finish` kernel. A row's gradients are added in the order they occurred in.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import HEADER, address, compile_kernel, launch, thread_count
from serrate.kernels.cpu.pointers import call, pointer, record
from serrate.kernels.request import Layout, Request, Target


def _words(*names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in names]


# `finish` gives the `arguments` their meaning.
JOB = np.dtype(
    HEADER
    + _words("finish", "rows", "width", "sources", "source_count", "id_count", "bag_count")
    + [("arguments", "i8", 6)]
)
SOURCE = np.dtype(
    _words("first", "bags", "mean", "stride", "gradient", "ids", "offsets", "weights")
)
# What `finish` is handed. Run `r` is row `rows[r]`, and its occurrences end at `ends[r]`.
# Occurrence `i` owes `factors[t]` times the gradient at `gradients[t]`, for `t = keys[i] & mask`.
RUNS = np.dtype(_words("rows", "ends", "keys", "mask", "gradients", "factors"))

DIGIT_BITS = 11  # at the most: 2,048 counters stay in the first-level cache
FIXED_SCRATCH = 256 + 2 * 8 * 2**DIGIT_BITS
PACK_FROM = 4  # reads of each gradient row, from which copying them side by side pays
OVERHEAD = 32  # an id costs about as much to sort as this many values cost to move


class Batch:
    """The jobs for some targets, waiting for their `finish` kernel and its arguments."""

    def __init__(self, targets: Sequence[Target]) -> None:
        blocks, starts = [_NO_SOURCES], {}
        picks: list[int] = []
        shapes: list[int] = []
        bounds = [0]
        for target in targets:
            for request, gradient, table in target.pieces:
                key = id(request), id(gradient)
                if key not in starts:
                    starts[key] = sum(map(len, blocks))
                    blocks.append(_sources(request, gradient.data_ptr()))
                picks += map(starts[key].__add__, request.layout.slots_of[table])
            bounds.append(len(picks))
            shapes += target.weight.shape
        self.sources = np.concatenate(blocks)[picks]
        self.widths: list[int] = shapes[1::2]
        self.jobs = np.zeros(len(targets), JOB)
        totals = np.zeros((len(picks) + 1, 2), np.int64)
        self.sources[:, [-1, 1]].cumsum(0, out=totals[1:])
        edges = np.array(bounds)
        totals = totals[edges]
        self.jobs["kernel"] = _group_kernel()
        self.jobs["rows"], self.jobs["width"] = shapes[::2], self.widths
        self.jobs["sources"] = address(self.sources) + edges[:-1] * self.sources.strides[0]
        self.jobs["source_count"] = edges[1:] - edges[:-1]
        self.jobs["id_count"], self.jobs["bag_count"] = (totals[1:] - totals[:-1]).T

    def run(self, split: bool) -> None:
        """Launch, the largest jobs first. With `split`, threads share the rows of a large table."""
        jobs = self.jobs
        ids, bags, width = jobs["id_count"], jobs["bag_count"], jobs["width"]
        cost = ids * (width + OVERHEAD)
        size = int(cost.sum())
        threads, parts = thread_count(size), 1
        if split and threads > 1:
            # Every part reads all of its table's ids, so tables are split only as balance needs.
            parts = np.minimum(np.maximum((cost * (3 * threads / size)).round(), 1), 2 * threads)
        jobs["parts"] = parts
        packed = (ids >= PACK_FROM * parts * bags) * bags * width * 4
        scratch = FIXED_SCRATCH + int((ids * 36 + bags * 12 + packed).max(initial=0)) + 256
        # Among tables of a size the last goes first: the lookup left its rows in the cache.
        order = np.frexp(cost / parts)[1].argsort(kind="stable")[::-1]
        launch(jobs[order], size, scratch)


_NO_SOURCES = np.zeros((0, len(SOURCE) + 1), np.int64)


def _sources(request: Request, gradient: int) -> NDArray[np.int64]:
    """A SOURCE for each slot, each followed by its number of ids."""
    layout, ids, offsets, weights = request
    words = _template(layout).copy()
    words[:, 4] += gradient
    words[:, 5:8] = (
        ids.data_ptr(),
        0 if offsets is None else offsets.data_ptr(),
        0 if weights is None else weights.data_ptr(),
    )
    if offsets is not None:
        bounds = offsets.numpy()
        words[:, 8] = bounds[words[:, 0] + words[:, 1]] - bounds[words[:, 0]]
    return words


@lru_cache(maxsize=256)
def _template(layout: Layout) -> NDArray[np.int64]:
    fixed = [
        (s.first, s.bags, s.mean, s.stride * 4, s.start * 4, 0, 0, 0, s.bags) for s in layout.slots
    ]
    return np.array(fixed, np.int64).reshape(-1, len(SOURCE) + 1)


@register_jitable
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 0:
        bits += 1
    return bits


@cache
def _group_kernel() -> int:
    source_bytes = _NO_SOURCES.shape[1] * 8

    def group(address: int, part: int, scratch: int) -> int:
        job, runs = record(address, JOB), record(scratch, RUNS)
        most, parts, rows = job.id_count + 2, job.parts, np.uint64(job.rows)
        terms = most + job.bag_count
        counters = scratch + 256
        keys_at = scratch + FIXED_SCRATCH
        spare_at, runs.ends, runs.gradients = (
            keys_at + most * 8,
            keys_at + most * 16,
            keys_at + most * 24,
        )
        runs.factors = runs.gradients + terms * 8
        packed = (runs.factors + terms * 4 + 63) & -64
        packs = job.id_count >= PACK_FROM * parts * job.bag_count
        keys, gradients = pointer(keys_at, np.int64), pointer(runs.gradients, np.int64)
        factors, shift = pointer(runs.factors, np.float32), _bit_length(terms)

        # A key is a row, above the number of its term: one term a bag, or an id if weighted.
        count = term = 0
        for index in range(job.source_count):
            source = record(job.sources + index * source_bytes, SOURCE)
            ids, offsets = pointer(source.ids, np.int64), pointer(source.offsets, np.int64)
            weights, weighted = pointer(source.weights, np.float32), source.weights
            bagged, mean, stride, size = source.offsets, source.mean, source.stride, job.width * 4
            original, place = source.gradient, offsets[source.first] if bagged else source.first
            for bag in range(source.first, source.first + source.bags):
                end = offsets[bag + 1] if bagged else bag + 1
                share = np.float32(1) / np.float32(end - place) if mean else np.float32(1)
                gradient = original
                if packs:  # Rows that lie a power of two apart would crowd a few cache sets.
                    gradient, packed = packed, packed + size
                    for at in range(0, size - 31, 32):
                        store(gradient + at, load(original + at, 8))
                    for at in range(size & -32, size, 4):
                        store(gradient + at, load(original + at, 1))
                gradients[term], factors[term] = gradient, share
                while place < end:
                    row = ids[place]
                    mine = np.uint64(row) < rows
                    if parts > 1:  # Neighbours go together, as their state shares a cache line.
                        mine &= (((row >> 4) * 0x9E3779B1 & 0xFFFFFFFF) * parts) >> 32 == part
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

    return compile_kernel(group)
