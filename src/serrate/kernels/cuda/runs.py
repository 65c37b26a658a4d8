"""Sort the reads by row, and sum each row's run of gradients, with no atomics.

A run of more than 32 is summed as a tree. A launch for each level sums chunks of 32 items, which
are gradients at first and then the level below's sums, until no run has more than 32 left. So a
hot row is shared among many programs. Chunks are counted from the run's start, which makes a
row's sum depend on its own gradients alone, and not on where other rows put it in the list.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.reads import list_reads, split_key
from serrate.kernels.cuda.records import tile, unpack, upload
from serrate.kernels.cuda.rows import multiple, pointers, tile_for, vector_for
from serrate.kernels.memory import FLOATS, addresses
from serrate.kernels.request import Target

_FAN_BITS = tl.constexpr(5)


class Runs(NamedTuple):
    """All but `starts` have an item for each place of the sorted list."""

    keys: Tensor
    numbers: Tensor  # of the place's run, counting from 1
    order: Tensor  # where the place was before sorting, and so in the next two
    gradients: Tensor
    factors: Tensor
    starts: Tensor  # of each run, and then the list's length, repeated


class Sorted(NamedTuple):
    runs: Runs
    shift: int
    vectors: list[int]


class Group(NamedTuple):
    """A launch that gives each run of one kind of table a row of a tile, for `sum_runs`."""

    dtype: torch.dtype
    grid: tuple[int]
    arguments: dict[str, object]


def sort_reads(targets: Sequence[Target]) -> Sorted | None:
    """None if the targets are owed nothing."""
    sizes = [target.weight.shape[0] for target in targets]
    device = targets[0].weight.device
    reads = list_reads(sizes, [target.pieces for target in targets], device)
    if not len(reads.keys):
        return None
    keys, order = reads.keys.sort(stable=True)
    # The last key is no read's, so it differs from the first, which therefore begins run 1.
    numbers = (keys != keys.roll(1)).cumsum(0)
    most = min(len(keys), sum(sizes))
    starts = torch.searchsorted(numbers, torch.arange(1, most + 2, device=device))
    runs = Runs(keys, numbers, order, reads.gradients, reads.factors, starts)
    return Sorted(runs, reads.shift, reads.vectors)


def groups(targets: Sequence[Target], reads: Sorted) -> Iterator[Group]:
    """For each dtype and class of width, sum the long runs' chunks and yield what is left to do."""
    runs, kinds = reads.runs, []
    for target, vector in zip(targets, reads.vectors, strict=True):
        width = target.weight.shape[1]
        tensors = target.weight, target.first, target.second  # For sums, the weight is a shape.
        stored = addresses(*tensors, of=FLOATS, on=runs.keys.device, strided=True)
        vector = min(vector, vector_for(stored, [width]))
        kinds.append((target.weight.dtype, tile_for(width), vector))
    records = [
        (t.weight.shape[1], kinds.index(kind)) for t, kind in zip(targets, kinds, strict=True)
    ]
    shapes = upload([*records, (0, -1)], runs.keys.device)
    count, run_count = len(runs.keys), len(runs.starts) - 1
    for kind in dict.fromkeys(kinds):
        dtype, (rows, columns, warps), vector = kind
        sums = runs.factors.new_empty((2 * (count >> _FAN_BITS.value) + 2, columns))
        shared = {"runs": runs, "sums": sums, "shapes": shapes, "kind": kinds.index(kind)}
        shared |= {"shift": reads.shift, "ROWS": rows, "COLUMNS": columns, "VECTOR": vector}
        shared["num_warps"] = warps
        for level in range(_FAN_BITS.value, (count - 1).bit_length(), _FAN_BITS.value):
            chunks = 2 * (count >> level) + 2
            _sum_chunks[(-(-chunks // rows),)](count=count, level=level, **shared)
        yield Group(dtype, (-(-run_count // rows),), {"count": run_count, **shared})


@triton.jit
def find_runs(
    runs: tl.tuple,
    shapes: tl.tensor,
    kind: tl.tensor,
    shift: tl.tensor,
    run: tl.tensor,
    count: tl.tensor,
) -> tl.tuple:
    """Each run's table, row, width, start and end. One that is not of this kind is made empty."""
    start = tl.load(runs.starts + run, run < count, 0)
    end = tl.load(runs.starts + run + 1, run < count, 0)
    table, row = split_key(tl.load(runs.keys + start, start < end, 0), shift)
    width, its_kind = unpack(shapes, table, 2)
    end = tl.where(its_kind == kind, end, start)
    return tl.where(start < end, table, 0), row, width, start, end


@triton.jit
def sum_runs(
    runs: tl.tuple,
    sums: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Each run's gradient, from the highest level of sums that it has."""
    level = start * 0
    for bits in tl.static_range(_FAN_BITS, 41, _FAN_BITS):
        level = tl.where(end - start > 2**bits, bits, level)
    return _sum_items(runs, sums, start, start, end, level, width, COLUMNS, VECTOR)


@triton.jit(do_not_specialize=["kind", "shift", "count", "level"])
def _sum_chunks(
    runs: tl.tuple,
    sums: tl.tensor,
    shapes: tl.tensor,
    kind: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    level: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Sum every chunk of `2**level` places in the runs that are longer than that.

    At most two such chunks begin in a window of as many places: one of the run that enters the
    window, and the first one of the run that leaves it. Each window has two rows of the tile.
    """
    span = tl.full((), 1, tl.int64) << level
    window, leaves = (tile(ROWS) // 2) << level, tile(ROWS) % 2 == 1
    edge = tl.minimum(tl.where(leaves, window + span - 1, window), count - 1)
    run = tl.maximum(tl.load(runs.numbers + edge) - 1, 0)
    key = tl.load(runs.keys + edge)
    width, its_kind = unpack(shapes, split_key(key, shift)[0], 2)
    start = tl.load(runs.starts + run, its_kind == kind, 0)
    end = tl.load(runs.starts + run + 1, its_kind == kind, 0)
    place = tl.where(leaves, start, window + ((start - window) & (span - 1)))
    live = (leaves == (start >= window)) & (end - start > span) & (place < end)
    end = tl.where(live, tl.minimum(place + span, end), place)
    total = _sum_items(runs, sums, start, place, end, level - _FAN_BITS, width, COLUMNS, VECTOR)
    tl.debug_barrier()  # A chunk's sum overwrites its first item's, which any warp may be reading.
    at, columns = _sum_at(sums, start, place, COLUMNS), tl.arange(0, COLUMNS)[None, :]
    tl.store(pointers(at, columns, tl.float32, VECTOR), total, live)


@triton.jit
def _sum_items(
    runs: tl.tuple,
    sums: tl.tensor,
    start: tl.tensor,
    place: tl.tensor,
    end: tl.tensor,
    level: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Add, in order, the items of `2**level` places each that lie between `place` and `end`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = columns < multiple(width, VECTOR)
    span = tl.full(place.shape, 1, tl.int64) << level
    total = tl.zeros((place.shape[0], COLUMNS), tl.float32)
    steps = tl.max((end - place + span - 1) >> level)
    while steps > 0:
        raw = (place < end) & (span == 1)
        read = tl.load(runs.order + place, raw, 0)
        gradient = tl.load(runs.gradients + read, raw, 0)
        item = tl.where(raw, gradient, _sum_at(sums, start, place, COLUMNS))
        values = tl.load(pointers(item, columns, tl.float32, VECTOR), (place < end) & inside, 0.0)
        total += values * tl.load(runs.factors + read, raw, 1.0)
        place += span
        steps -= 1
    return total


@triton.jit
def _sum_at(
    sums: tl.tensor, start: tl.tensor, place: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The address at which a chunk that begins at `place` keeps its sum, whatever its level."""
    number = 2 * (place >> _FAN_BITS) + (place == start).to(tl.int64)
    return sums.to(tl.int64) + number * COLUMNS * 4
