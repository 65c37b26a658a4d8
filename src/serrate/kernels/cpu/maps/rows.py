"""Filling and copying scattered rows on the host."""

import ctypes
import struct
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import compiled, job_type, launch, thread_count
from serrate.kernels.cpu.maps.buckets import scramble
from serrate.kernels.intrinsics import pointer, prefetch, record
from serrate.kernels.memory import addresses, plain_floats

AHEAD = 8
NEVER = 2**63 - 1  # a use later than any
Records = NDArray[np.int64]  # a map's moves: (row, id, former id, former use)


class Logged(NamedTuple):
    """A log that stands before a backing: its arrays' addresses, and its measures in bytes."""

    where: int = 0  # int64 a row: 1 + the start of its slot in the file, or 0 if it has none
    live: int = 0  # a flag a slot
    targets: int = 0  # int64 a move: the start of the slot in the window that a leaving row takes
    file: int = 0
    window: int = 0  # a second mapping, of the part of the file from `start`
    start: int = 0
    slot: int = 0
    column: int = 0  # where in a slot this backing's part lies; the first also keeps the books


class Swap(NamedTuple):
    """For each move, write the cache's row back to its former id, then read its new id's row.

    Only a row whose former use is `dirty_since` or later is written. A new id of -1 reads nothing.
    """

    records: Records
    cache: Tensor
    backing: Tensor
    dirty_since: int
    log: Logged = Logged()


_SWAP = job_type("moves count size cache backing dirty_since " + " ".join(Logged._fields))
_FILL = job_type(
    "moves count width column seed target first second first_width second_width", "low span"
)


class Fill(NamedTuple):
    """Set each moved row of a float32 tensor to values uniform from `low` to `low + span`.

    They are a function of the seed, the row's id and the column, counted from `column`. The same
    rows of the optimizer's float32 state, `first` and `second`, become zeros.
    """

    records: Records
    target: Tensor
    column: int
    seed: int
    low: float
    span: float
    first: Tensor | None = None
    second: Tensor | None = None


def reads(rows: NDArray[np.int64], ids: NDArray[np.int64]) -> Records:
    """Moves that read these ids into these rows, and write nothing back."""
    records = np.zeros((len(ids), 4), np.int64)
    records[:, 0], records[:, 1] = rows, ids
    return records


def renumbered(records: Records) -> Records:
    """The same moves, with a row for each in turn."""
    return np.column_stack([np.arange(len(records)), records[:, 1:]])


def swap_rows(swaps: Sequence[Swap], alone: bool = False) -> int:
    """Tensors must be contiguous, and rows inside them. `alone` keeps to the calling thread.

    It gives the number of rows that are new to a log.
    """
    fields = [
        (
            *(*_span(records), cache.stride(0) * cache.itemsize),
            *(*addresses(cache, backing, of=[cache.dtype]), since, *log),
        )
        for records, cache, backing, since, log in swaps
    ]
    return _launch(compiled(_swap), _SWAP, fields, alone)


def can_fill(target: Tensor, state: Collection[Tensor]) -> bool:
    """Whether a Fill can take this state beside its target, which must be contiguous."""
    rows = target.shape[0]
    for tensor in state:
        if not (tensor.is_cpu and plain_floats(tensor) and tensor.shape[0] == rows):
            return False
    return len(state) <= 2 and target.is_cpu and target.dtype is torch.float32


def fill_rows(fills: Sequence[Fill]) -> None:
    fields = [
        (
            *(*_span(records), target.shape[1], column, seed, *addresses(target, first, second)),
            *(0 if first is None else first.stride(0), 0 if second is None else second.stride(0)),
            *(low, span),
        )
        for records, target, column, seed, low, span, first, second in fills
    ]
    _launch(compiled(_fill), _FILL, fields, False)


def _span(records: Records) -> tuple[int, int]:
    """Their address, found quicker than NumPy finds it, and their number."""
    assert records.flags.c_contiguous and records.itemsize == 8
    count = len(records)
    return ctypes.addressof(ctypes.c_char.from_buffer(records.data)) if count else 0, count


def _launch(
    kernel: int, job: np.dtype[np.void], fields: Sequence[tuple[float, ...]], alone: bool
) -> int:
    size = 0 if alone else sum([each[1] * (each[2] + 64) for each in fields])  # count and width
    parts = -(-2 * thread_count(size) // max(len(fields), 1))
    pack = _packing(job).pack
    packed = bytearray().join([pack(kernel, parts, *each) for each in fields])
    return launch(np.frombuffer(packed, job), size)


@cache
def _packing(job: np.dtype[np.void]) -> struct.Struct:
    """Several times as quick as NumPy at making records."""
    return struct.Struct("".join("d" if kind.endswith("f8") else "q" for _, kind, *_ in job.descr))


def _swap(address: int, part: int, scratch: int) -> int:
    job = record(address, _SWAP)
    moves, size, since = pointer(job.moves, np.int64), job.size, job.dirty_since
    where, live = pointer(job.where, np.int64), pointer(job.live, np.uint8)
    targets = pointer(job.targets, np.int64)
    begin, end = job.count * part // job.parts, job.count * (part + 1) // job.parts
    ahead, added = AHEAD if size > 128 else 4 * AHEAD, 0
    for move in range(begin, end):
        if job.where:
            later = 4 * min(move + 3 * ahead, end - 1)
            prefetch(job.where + moves[later + 1] * 8, 8)
            prefetch(job.where + moves[later + 2] * 8, 8)
        coming = 4 * min(move + ahead, end - 1)
        _prefetch_row(job.cache + moves[coming] * size, size)
        if moves[coming + 1] >= 0:
            _prefetch_row(_newest(job, moves[coming + 1]), size)
        if moves[coming + 3] >= since and job.where:
            prefetch(job.live + where[moves[coming + 2]] // job.slot, 1)
            _prefetch_row(job.window + targets[coming // 4] + job.column, size)
        elif moves[coming + 3] >= since:
            _prefetch_row(job.backing + moves[coming + 2] * size, size)

        row, former = job.cache + moves[4 * move] * size, moves[4 * move + 2]
        if moves[4 * move + 3] >= since and job.where:
            target = targets[move]
            _copy(job.window + target + job.column, row, size)
            if not job.column:
                if where[former]:
                    live[(where[former] - 1) // job.slot] = 0
                added += where[former] == 0
                where[former] = 1 + job.start + target
                live[(job.start + target) // job.slot] = 1
        elif moves[4 * move + 3] >= since:
            _copy(job.backing + former * size, row, size)
        if moves[4 * move + 1] >= 0:
            _copy(row, _newest(job, moves[4 * move + 1]), size)
    return added


@register_jitable(forceinline=True)
def _newest(job: Any, row: int) -> Any:
    """The address of a row's newest value outside the cache."""
    where = pointer(job.where, np.int64)[row] if job.where else 0
    return job.file + where - 1 + job.column if where else job.backing + row * job.size


@register_jitable
def _prefetch_row(row: int, size: int) -> None:
    for line in range(0, min(size, 512), 64):
        prefetch(row + line, 64)


@register_jitable
def _copy(target: int, source: int, size: int) -> None:
    for at in range(0, size - 31, 32):
        store(target + at, load(source + at, 8))
    for at in range(size & -32, size, 2):
        pointer(target + at, np.int16)[0] = pointer(source + at, np.int16)[0]


def _fill(address: int, part: int, scratch: int) -> int:
    job = record(address, _FILL)
    moves, width = pointer(job.moves, np.int64), job.width
    end = job.count * (part + 1) // job.parts
    low, step = np.float32(job.low), np.float32(job.span / (1 << 24))
    ahead = AHEAD if width > 32 else 4 * AHEAD
    for move in range(job.count * part // job.parts, end):
        coming = moves[4 * min(move + ahead, end - 1)]
        _prefetch_row(job.target + coming * width * 4, width * 4)
        for state, size in ((job.first, job.first_width), (job.second, job.second_width)):
            _prefetch_row(state + coming * size * 4, size * 4)
            for at in range(moves[4 * move] * size, (moves[4 * move] + 1) * size):
                pointer(state, np.float32)[at] = 0
        row = pointer(job.target + moves[4 * move] * width * 4, np.float32)
        hashed = scramble(moves[4 * move + 1] ^ job.seed)
        start, twist = np.uint32(hashed + job.column * 0x9E3779B9), np.uint32(hashed >> 32)
        for column in range(width):  # in 32 bits, which vectorises
            bits = np.uint32(start + np.uint32(column) * np.uint32(0x9E3779B9))
            bits = np.uint32(np.uint32(bits ^ twist ^ (bits >> 16)) * np.uint32(0x7FEB352D))
            bits = np.uint32(np.uint32(bits ^ (bits >> 15)) * np.uint32(0x846CA68B))
            row[column] = low + np.float32(np.int32(bits >> 8)) * step
    return 0
