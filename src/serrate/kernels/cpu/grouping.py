"""From tables' gradients to the jobs that sum them, shared out among the threads.

With hundreds of small tables, Python's work on each would outlast the kernels'. So it only lists
the pieces, and compiled code writes the jobs.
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
from serrate.kernels.cpu.launcher import address, compiled, launch, thread_count
from serrate.kernels.cpu.summing import (
    SOURCE,
    SOURCE_BYTES,
    TABLE,
    TABLE_BYTES,
    bit_length,
    partition,
    partitioned_bytes,
    scratch_bytes,
    sum_partition,
    sum_tables,
)
from serrate.kernels.intrinsics import pointer, record
from serrate.kernels.memory import FLOAT32, addresses, new_floats
from serrate.kernels.request import Debts, Layout

OVERHEAD = 32  # an id costs about as much to look for as this many values cost to move
MOST_IDS = 3 << 14  # in one part, whose hash table and rows then fit a second-level cache of 1 MB
LEAST_IDS = 1 << 10
MOST_PARTS = 1 << 10


def table_words(shapes: Sequence[Sequence[int]], finishes: Sequence[int]) -> NDArray[np.int64]:
    """A row for each shape, which is a `TABLE` that is still without its arguments."""
    words = np.zeros((len(shapes), TABLE_BYTES // 8), np.int64)
    if shapes:
        words[:, :2], words[:, 2] = shapes, finishes
    return words


def records(words: NDArray[np.int64]) -> NDArray[np.void]:
    return words.view(TABLE)[:, 0]


class Grouping:
    """Some tables' jobs for one set of gradients. Each `finish` finds `shared` in its table."""

    def __init__(self, tables: NDArray[np.int64], debts: Debts, shared: int = 0) -> None:
        words: list[int] = []  # for each lookup: its slots' address, then a SOURCE's last four
        self._slots, most = [], 0
        for request, gradient in debts.lookups:
            slots, start, of_one_table = _slots_by_table(request.layout)
            words += start, *addresses(gradient, of=FLOAT32), *request.addresses()
            self._slots.append(slots)
            most = max(most, of_one_table)
        self.tables = tables.copy()
        self._sources = np.empty(len(debts.pieces) * most * SOURCE_BYTES, np.uint8)
        lookups = np.array(words, np.int64)
        self._cost = _list_sources(self.tables, self._sources, debts.pieces, lookups, shared)

    def run(self, split: bool) -> None:
        """With `split`, threads share the rows of a large table, each with a call of `finish`."""
        cost, jobs = self._cost, np.empty((len(self.tables), 4), np.int64)
        count, shared, scratch, room = _share_out(
            self.tables, jobs, compiled(sum_tables), cost, thread_count(cost), split
        )
        if shared:
            lists = new_floats(room // 4)
            records(self.tables)["partitioned"] += addresses(lists, of=FLOAT32)[0]
            jobs[:shared, 0] = compiled(partition)
            launch(jobs[:shared], cost, scratch)
            jobs[:shared, 0] = compiled(sum_partition)
        launch(jobs[:count], cost, scratch)


@lru_cache(maxsize=256)
def _slots_by_table(layout: Layout) -> tuple[NDArray[np.int64], int, int]:
    """An array of where each table's slots start in it, and end, and then of each slot as a
    SOURCE's first five; its address; and the most slots that a table has."""
    starts = accumulate((5 * len(own) for own in layout.slots_of), initial=len(layout.widths) + 1)
    slots = (word for own in layout.slots_of for slot in own for word in layout.slots[slot][1:])
    words = np.array([*starts, *slots], np.int64)
    return words, address(words), max(map(len, layout.slots_of), default=0)


@register_jitable
def _cost_of(table: Any) -> int:
    return int((table.id_count + 8) * (table.width + OVERHEAD))


@cached_jit()
def _list_sources(tables: Any, sources: Any, pieces: Any, lookups: Any, shared: int) -> int:
    """Give each table its sources, and count their ids and bags. Returns the whole cost."""
    cost, start, end = 0, np.int64(tables.ctypes.data), np.int64(sources.ctypes.data)
    for piece in range(len(pieces)):
        table, lookup = record(start + pieces[piece, 0] * TABLE_BYTES, TABLE), 5 * pieces[piece, 1]
        slots, read = pointer(lookups[lookup], np.int64), pieces[piece, 2]
        if not table.sources:
            table.sources = end
        for slot in range(slots[read], slots[read + 1], 5):
            for word in range(9):
                pointer(end, np.int64)[word] = (
                    slots[slot + word] if word < 5 else lookups[lookup + word - 4]
                )
            source = record(end, SOURCE)
            offsets, ids = pointer(source.offsets, np.int64), source.bags
            if source.offsets:
                ids = offsets[source.first + source.bags] - offsets[source.first]
            table.id_count, table.bag_count = table.id_count + ids, table.bag_count + source.bags
            end += SOURCE_BYTES
        table.sources_end = end
    for at in range(start, start + tables.nbytes, TABLE_BYTES):
        record(at, TABLE).shared = shared
        cost += _cost_of(record(at, TABLE))
    return cost


@cached_jit()
def _share_out(
    tables: Any, queue: Any, kernel: int, total: int, threads: int, split: bool
) -> tuple[int, int, int, int]:
    """Fill `queue`. Returns the number of jobs, and of those at the head whose table is split; and
    the bytes needed, by a thread and by those tables' partitions.

    Small neighbours make one job, so that threads seldom meet at the queue.
    """
    start, most = np.int64(tables.ctypes.data), len(tables)
    jobs, costs = np.empty((most, 4), np.int64), np.zeros(most, np.int64)
    count = shared = scratch = room = 0
    for at in range(start, start + most * TABLE_BYTES, TABLE_BYTES):
        table = record(at, TABLE)
        ids, cost, table.parts = table.id_count, _cost_of(table), 1
        if split:
            shares = round(2.5 * threads * cost / total) if threads > 1 else 1
            table.parts = min(max(min(shares, ids // LEAST_IDS), ids // MOST_IDS + 1), MOST_PARTS)
        scratch = max(scratch, scratch_bytes(table))
        if table.parts > 1:
            table.partitioned, room, shared = room, room + partitioned_bytes(table), shared + 1
        elif count and jobs[count - 1, 1] == 1 and (costs[count - 1] + cost) * 12 * threads < total:
            jobs[count - 1, 3] += 1
            costs[count - 1] += cost
            continue
        jobs[count, 0], jobs[count, 1], jobs[count, 2], jobs[count, 3] = kernel, table.parts, at, 1
        costs[count], count = cost, count + 1
    # The largest go first. Among jobs of a size the last does, as its rows are still cached.
    filled = 0
    for number in range(count):
        costs[number] = bit_length(costs[number] if jobs[number, 1] == 1 else 2 * total)
    for size in range(bit_length(2 * total), 0, -1):
        for number in range(count - 1, -1, -1):
            for word in range(4 if costs[number] == size else 0):
                queue[filled, word] = jobs[number, word]
            filled += costs[number] == size
    return count, shared, scratch, room
