"""Giving rows to new ids, exactly as LRU or LFU would, at the cost of one write for each hit.

A row's use is 0 while it is free, and otherwise `count << 48 | tick`: how often its id was seen
(always 0 under LRU) and when it last was. The least use leaves first. Hits keep no list in order.
Instead, a scan now and then sorts the least used eighth into a queue, which is checked as it is
read. Every row whose use is at most `covered` waits in that queue, in a heap of those that came
back since, or among the `held`, which the present batch is using. All three hold (use, row) pairs.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from serrate.kernels.cpu.maps.buckets import AHEAD, insert, prefetch_bucket, remove
from serrate.kernels.intrinsics import pointer, prefetch

ONCE = 1 << 48
TICKS = ONCE - 1
MOST_OFTEN = 0x7FFE * ONCE
MOST_USE = MOST_OFTEN | TICKS
SAMPLES = 256
DIGIT = 2048


@register_jitable
def used(use: int, count_step: int, tick: int) -> int:
    return min((use & ~TICKS) + count_step, MOST_OFTEN) | tick


@register_jitable
def admit(table: Any, ids: Any, uses: Any, rows: Any, count: int, start: int, left: Any) -> bool:
    """Give rows to `count` distinct new ids, sparing the rows used since the tick `start`.

    `left` gets the (id, use) that each row held before. If the batch alone has more ids than there
    are rows, the least used go without (their row is -1), and the result is true.
    """
    if not count:
        return False
    entries = pointer(table.entries, np.int64)
    taken = _take_free(table, rows, count)
    taken = _take_least_used(table, rows, taken, count, start)
    heap = pointer(table.heap, np.int64)
    for held in range(table.capacity - table.held, table.capacity):
        _push(table, heap[2 * held], heap[2 * held + 1])
    table.held = 0
    if taken < count:
        _compete(table, uses, rows, taken, count)

    for new in range(-AHEAD, count):
        prefetch(table.entries + rows[min(new + AHEAD, count - 1)] * 16, 16)
        coming = new + AHEAD // 2
        if 0 <= coming < count and rows[coming] >= 0:
            prefetch_bucket(table, entries[2 * rows[coming]])
            prefetch_bucket(table, ids[coming])
        if new >= 0 and rows[new] >= 0:
            row = rows[new]
            left[2 * new], left[2 * new + 1] = entries[2 * row], ~entries[2 * row + 1]
            if left[2 * new + 1]:
                remove(table, entries[2 * row], row)
            entries[2 * row], entries[2 * row + 1] = ids[new], uses[new]
            insert(table, ids[new], row)
            if uses[new] <= table.covered:
                _push(table, uses[new], row)
    return bool(taken < count)


# A row that has been taken holds the complement of its use, so that nothing takes it twice.
@register_jitable
def _take_free(table: Any, rows: Any, count: int) -> int:
    entries, taken = pointer(table.entries, np.int64), 0
    while taken < count and table.free < table.capacity:
        if entries[2 * table.free + 1] == 0:
            entries[2 * table.free + 1], rows[taken] = -1, table.free
            taken += 1
        table.free += 1
    return taken


@register_jitable
def _take_least_used(table: Any, rows: Any, taken: int, count: int, start: int) -> int:
    entries = pointer(table.entries, np.int64)
    queue, heap = pointer(table.queue, np.int64), pointer(table.heap, np.int64)
    while taken < count:
        head = table.head
        if head < table.tail and (table.heaped == 0 or queue[2 * head] <= heap[0]):
            prefetch(table.entries + queue[2 * min(head + AHEAD, table.tail - 1) + 1] * 16, 16)
            then, row, table.head = queue[2 * head], queue[2 * head + 1], head + 1
        elif table.heaped:
            then, row = _pop(table)
        elif _refill(table):
            continue
        else:
            break
        now = entries[2 * row + 1]
        if now > table.covered:
            continue
        if now & TICKS > start:
            table.held += 1  # They grow down from the heap's far end. A row is in one place only.
            held = table.capacity - table.held
            heap[2 * held], heap[2 * held + 1] = now, row
        elif now != then:
            _push(table, now, row)
        else:
            entries[2 * row + 1], rows[taken] = ~now, row
            taken += 1
    return taken


@register_jitable
def _compete(table: Any, uses: Any, rows: Any, taken: int, count: int) -> None:
    """Keep the most used of the new ids and of the batch's old ones, which fill the heap."""
    entries, heap = pointer(table.entries, np.int64), pointer(table.heap, np.int64)
    for new in range(count):
        if new >= taken:
            rows[new] = -1
            if table.heaped == 0 or uses[new] < heap[0]:
                continue
            _, loser = _pop(table)
            if loser < 0:
                rows[new], rows[~loser] = rows[~loser], -1
            else:
                rows[new], entries[2 * loser + 1] = loser, ~entries[2 * loser + 1]
        _push(table, uses[new], ~new)
    table.heaped = table.covered = 0


@register_jitable
def _refill(table: Any) -> bool:
    """Queue the next least used rows; false if there are none."""
    entries, queue = pointer(table.entries, np.int64), pointer(table.queue, np.int64)
    limit = MOST_USE
    if table.capacity > 4 * SAMPLES:
        sampled = _gather(table, table.capacity // SAMPLES, limit)
        if sampled > SAMPLES // 8:
            limit = queue[2 * (SAMPLES // 8)]
    table.head, table.tail = 0, _gather(table, 1, limit)
    if table.tail:
        table.covered = entries[2 * queue[2 * table.tail - 1] + 1]
    return bool(table.tail)


@register_jitable
def _gather(table: Any, stride: int, limit: int) -> int:
    """Fill the queue with the uncovered rows used no more than `limit`, by a stable radix sort."""
    entries, queue = pointer(table.entries, np.int64), pointer(table.queue, np.int64)
    count, covered = 0, table.covered
    for row in range(0, table.capacity, stride):
        use = entries[2 * row + 1]
        queue[2 * count], queue[2 * count + 1] = use, row
        count += (use > covered) & (use <= limit)
    varying = 0
    for at in range(count):
        varying |= queue[2 * at] ^ queue[0]

    source, spare, starts = queue, pointer(table.heap, np.int64), np.empty(DIGIT, np.int64)
    moved = False
    for shift in range(0, 63, 11):
        if (varying >> shift) & (DIGIT - 1):
            for digit in range(DIGIT):
                starts[digit] = 0
            for at in range(count):
                starts[(source[2 * at] >> shift) & (DIGIT - 1)] += 1
            filled = 0
            for digit in range(DIGIT):
                starts[digit], filled = filled, filled + starts[digit]
            for at in range(count):
                digit = (source[2 * at] >> shift) & (DIGIT - 1)
                to = starts[digit]
                spare[2 * to], spare[2 * to + 1] = source[2 * at], source[2 * at + 1]
                starts[digit] = to + 1
            source, spare, moved = spare, source, not moved
    for at in range(2 * count * moved):
        queue[at] = source[at]
    return count


@register_jitable
def _push(table: Any, use: int, row: int) -> None:
    heap, at = pointer(table.heap, np.int64), table.heaped
    table.heaped += 1
    while at and heap[(at - 1) & -2] > use:
        heap[2 * at], heap[2 * at + 1] = heap[(at - 1) & -2], heap[(at - 1) | 1]
        at = (at - 1) >> 1
    heap[2 * at], heap[2 * at + 1] = use, row


@register_jitable
def _pop(table: Any) -> tuple[int, int]:
    heap = pointer(table.heap, np.int64)
    least = heap[0], heap[1]
    table.heaped = size = table.heaped - 1
    at, use, row = 0, heap[2 * size], heap[2 * size + 1]
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += heap[2 * child + 2] < heap[2 * child]  # One past the end is `use` itself.
        if heap[2 * child] >= use:
            break
        heap[2 * at], heap[2 * at + 1] = heap[2 * child], heap[2 * child + 1]
        at = child
    heap[2 * at], heap[2 * at + 1] = use, row
    return least
