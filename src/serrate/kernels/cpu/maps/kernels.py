"""The jobs that a map runs: building its index, searching it, and assigning rows."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from serrate.kernels.cpu.launcher import job_type
from serrate.kernels.cpu.maps.buckets import (
    AHEAD,
    MAP,
    guess,
    insert,
    locate,
    prefetch_bucket,
    scramble,
)
from serrate.kernels.cpu.maps.eviction import TICKS, admit, used
from serrate.kernels.cpu.pooling import BROKEN, _bags_of_part
from serrate.kernels.intrinsics import pointer, prefetch, record

BUILD = job_type("map")
# One a slot. Without a map the ids are copied. Those outside `limit`, unless it is -1, are counted.
# Unless it is `exact`, a search leaves guesses for an ASSIGN job to check.
SEARCH = job_type("first bags map limit exact id_count ids offsets rows")
# One a table. It writes `moved` records of (row, id, former id, former use), and says how many of
# those rows were in use, and whether the batch had more ids than the map has rows.
ASSIGN = job_type("searches search_count id_count moves moved evicted overflowed")
SEARCH_BYTES = SEARCH.itemsize
SCRATCH_AN_ID = 14 * 8


def build(address: int, part: int, scratch: int) -> int:
    """Index the entries, and count the ids that are there twice."""
    table = record(record(address, BUILD).map, MAP)
    entries, repeats = pointer(table.entries, np.int64), 0
    for row in range(table.capacity):
        prefetch_bucket(table, entries[2 * min(row + AHEAD, table.capacity - 1)])
        if entries[2 * row + 1]:
            repeats += locate(table, entries[2 * row]) >= 0
            insert(table, entries[2 * row], row)
    return repeats


@register_jitable
def _span(job: Any, low: int, high: int) -> tuple[int, int]:
    offsets = pointer(job.offsets, np.int64)
    return (offsets[low], offsets[high]) if job.offsets else (low, high)


def search(address: int, part: int, scratch: int) -> int:
    job = record(address, SEARCH)
    low, high, broken = _bags_of_part(job, part)
    if broken:
        return BROKEN
    start, end = _span(job, low, high)
    ids, rows, outside = pointer(job.ids, np.int64), pointer(job.rows, np.int64), 0
    if job.limit >= 0:
        limit = np.uint64(job.limit)
        for at in range(start, end):
            outside += bool(np.uint64(ids[at]) >= limit)
    if not job.map:
        for at in range(start, end):
            rows[at] = ids[at]
        return outside
    table = record(job.map, MAP)
    guess(table, ids, rows, start, end)
    entries = pointer(table.entries, np.int64)
    for at in range(start, end if job.exact else start):
        prefetch(table.entries + rows[min(at + AHEAD, end - 1)] * 16, 16)
        if rows[at] != -1 and (rows[at] < 0 or entries[2 * rows[at]] != ids[at]):
            rows[at] = locate(table, ids[at])
    return outside


@register_jitable
def _touch(table: Any, job: Any, tick: int, misses: Any, missed: int) -> tuple[int, int]:
    """Check a slot's guesses and note the hits' use. A miss is listed as (position, tick)."""
    start, end = _span(job, job.first, job.first + job.bags)
    ids, rows = pointer(job.ids, np.int64), pointer(job.rows, np.int64)
    address, capacity, step = table.entries, np.uint64(table.capacity), table.count_step
    entries = pointer(address, np.int64)
    for at in range(start, end):
        prefetch(address + rows[min(at + AHEAD, end - 1)] * 16, 16)
        row, key = rows[at], ids[at]
        tick += 1
        if np.uint64(row) >= capacity or entries[2 * row] != key:
            rows[at] = row = -1 if row == -1 else locate(table, key)
            if row < 0:
                misses[2 * missed], misses[2 * missed + 1] = at, tick
                missed += job.limit < 0 or 0 <= key < job.limit
                continue
        # Under LRU the use is only written, which spares a hot id a chain of loads and stores.
        entries[2 * row + 1] = used(entries[2 * row + 1], step, tick) if step else tick
    return tick, missed


@register_jitable
def _distinct(
    table: Any, ids: Any, misses: Any, missed: int, new: Any, uses: Any, seen: Any, scratch: int
) -> int:
    """List each missed id once, with its use and sightings; a miss's tick becomes its number."""
    mask, count, numbers = 1, 0, pointer(scratch, np.int64)
    while mask < 2 * missed - 1:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        numbers[slot] = -1
    for miss in range(missed):
        key = ids[misses[2 * miss]]
        slot = scramble(key ^ table.salt) & mask
        while numbers[slot] >= 0 and new[numbers[slot]] != key:
            slot = (slot + 1) & mask
        if numbers[slot] < 0:
            numbers[slot], new[count], uses[count], seen[count] = count, key, 0, 0
            count += 1
        number = numbers[slot]
        uses[number] = used(uses[number], table.count_step, misses[2 * miss + 1])
        seen[number] += 1
        misses[2 * miss + 1] = number
    return count


@register_jitable
def _count_sightings(
    table: Any, new: Any, uses: Any, seen: Any, count: int, start: int, scratch: int
) -> None:
    """Add the sightings from earlier batches, which a second map, always LRU, remembers."""
    room, sightings = record(table.waiting, MAP), pointer(table.sightings, np.int64)
    entries, rows = pointer(room.entries, np.int64), pointer(scratch, np.int64)
    ids, ticks = pointer(scratch + count * 8, np.int64), pointer(scratch + count * 16, np.int64)
    counts, strangers = pointer(scratch + count * 24, np.int64), 0
    guess(room, new, rows, 0, count)
    for number in range(count):
        coming = rows[min(number + AHEAD, count - 1)]
        prefetch(room.entries + coming * 16, 16)
        prefetch(table.sightings + coming * 8, 8)
        row = -1 if rows[number] == -1 else locate(room, new[number])
        tick = uses[number] & TICKS
        if row >= 0:
            seen[number] += sightings[row]
            # An id that is admitted, and later evicted, has to earn its row again.
            sightings[row] = seen[number] if seen[number] < table.admit_after else 0
            entries[2 * row + 1] = tick
        elif seen[number] < table.admit_after:
            ids[strangers], ticks[strangers], counts[strangers] = new[number], tick, seen[number]
            strangers += 1
    admit(room, ids, ticks, rows, strangers, start, pointer(scratch + count * 32, np.int64))
    for stranger in range(strangers):
        if rows[stranger] >= 0:
            sightings[rows[stranger]] = counts[stranger]


def assign(address: int, part: int, scratch: int) -> int:
    job = record(address, ASSIGN)
    first = record(job.searches, SEARCH)
    table, size = record(first.map, MAP), (job.id_count + 1) * 8
    ids, rows = pointer(first.ids, np.int64), pointer(first.rows, np.int64)
    clock, misses = pointer(table.clock, np.int64), pointer(scratch, np.int64)
    start, tick, missed = clock[0], clock[0], np.int64(0)
    for slot in range(job.search_count):
        each = record(job.searches + slot * SEARCH_BYTES, SEARCH)
        tick, missed = _touch(table, each, tick, misses, missed)
    clock[0] = tick
    if not missed:
        return 0

    new, uses = pointer(scratch + 2 * size, np.int64), pointer(scratch + 3 * size, np.int64)
    seen, given = pointer(scratch + 4 * size, np.int64), pointer(scratch + 5 * size, np.int64)
    left, spare = pointer(scratch + 6 * size, np.int64), scratch + 8 * size
    count = _distinct(table, ids, misses, missed, new, uses, seen, spare)
    if table.waiting:
        _count_sightings(table, new, uses, seen, count, start, spare)
    admitted, numbers = 0, pointer(spare, np.int64)
    for number in range(count):
        enters = seen[number] >= table.admit_after
        new[admitted], uses[admitted] = new[number], uses[number]
        numbers[number] = admitted if enters else -1
        admitted += enters
    job.overflowed = admit(table, new, uses, given, admitted, start, left)

    for miss in range(missed):
        number = numbers[misses[2 * miss + 1]]
        rows[misses[2 * miss]] = given[number] if number >= 0 else -1
    for slot in range(job.search_count if job.overflowed else 0):  # Hits may have lost rows.
        each = record(job.searches + slot * SEARCH_BYTES, SEARCH)
        low, high = _span(each, each.first, each.first + each.bags)
        for at in range(low, high):
            rows[at] = locate(table, ids[at])
    for number in range(admitted):
        if given[number] >= 0:
            move = pointer(job.moves + job.moved * 32, np.int64)
            move[0], move[1] = given[number], new[number]
            move[2], move[3] = left[2 * number], left[2 * number + 1]
            job.moved += 1
            job.evicted += move[3] != 0
    return 0
