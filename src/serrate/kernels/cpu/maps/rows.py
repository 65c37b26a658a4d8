"""Filling and copying scattered rows on the host."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import address, compile_kernel, job_type, launch, thread_count
from serrate.kernels.cpu.maps.buckets import scramble
from serrate.kernels.cpu.pointers import pointer, prefetch, record

# Both read a map's moves: records of (row, id, former id, former use).
_SWAP = job_type("moves count size cache home dirty_since")
_FILL = job_type("moves count width target seed column", "low span")
AHEAD = 8
Records = NDArray[np.int64]


class Swap(NamedTuple):
    """For each move, write the cache's row back to its former id, then read its new id's row.

    Only a row whose former use is `dirty_since` or later is written. A new id of -1 reads nothing.
    """

    records: Records
    cache: Tensor
    home: Tensor
    dirty_since: int


class Fill(NamedTuple):
    """Set each moved row of a float32 tensor to values uniform from `low` to `low + span`.

    They are a function of the seed, the row's id and the column, counted from `column`.
    """

    records: Records
    target: Tensor
    seed: int = 0
    column: int = 0
    low: float = 0.0
    span: float = 0.0


def swap_rows(swaps: Sequence[Swap], alone: bool = False) -> None:
    """Tensors must be contiguous, and rows inside them. `alone` keeps to the calling thread."""
    fields = [
        (
            _address(records),
            len(records),
            cache.stride(0) * cache.itemsize,
            cache.data_ptr(),
            home.data_ptr(),
            since,
        )
        for records, cache, home, since in swaps
    ]
    _launch(_swap_kernel(), _SWAP, fields, alone)


def fill_rows(fills: Sequence[Fill]) -> None:
    fields = [
        (_address(records), len(records), target.stride(0), target.data_ptr(), *rest)
        for records, target, *rest in fills
    ]
    _launch(_fill_kernel(), _FILL, fields, False)


def _address(records: Records) -> int:
    assert records.flags.c_contiguous and records.dtype == np.int64
    return address(records)


def _launch(
    kernel: int, job: np.dtype[np.void], fields: Sequence[tuple[float, ...]], alone: bool
) -> None:
    size = 0 if alone else sum(count * (width + 64) for _, count, width, *_ in fields)
    parts = -(-2 * thread_count(size) // max(len(fields), 1))
    launch(np.array([(kernel, parts, *rest) for rest in fields], job), size)


@cache
def _swap_kernel() -> int:
    def swap(address: int, part: int, scratch: int) -> int:
        job = record(address, _SWAP)
        moves, size, end = (
            pointer(job.moves, np.int64),
            job.size,
            job.count * (part + 1) // job.parts,
        )
        for move in range(job.count * part // job.parts, end):
            coming = 4 * min(move + AHEAD, end - 1)
            for line in range(0, min(size, 512), 64):
                prefetch(job.cache + moves[coming] * size + line, 64)
                prefetch(job.home + moves[coming + 1] * size + line, 64)
                prefetch(job.home + moves[coming + 2] * size + line, 64)
            row = job.cache + moves[4 * move] * size
            if moves[4 * move + 3] >= job.dirty_since:
                _copy(job.home + moves[4 * move + 2] * size, row, size)
            if moves[4 * move + 1] >= 0:
                _copy(row, job.home + moves[4 * move + 1] * size, size)
        return 0

    return compile_kernel(swap)


@register_jitable
def _copy(target: int, source: int, size: int) -> None:
    for at in range(0, size - 31, 32):
        store(target + at, load(source + at, 8))
    for at in range(size & -32, size, 2):
        pointer(target + at, np.int16)[0] = pointer(source + at, np.int16)[0]


@cache
def _fill_kernel() -> int:
    def fill(address: int, part: int, scratch: int) -> int:
        job = record(address, _FILL)
        moves, width, end = (
            pointer(job.moves, np.int64),
            job.width,
            job.count * (part + 1) // job.parts,
        )
        low, step = np.float32(job.low), np.float32(job.span / (1 << 24))
        ahead = AHEAD if width > 32 else 4 * AHEAD
        for move in range(job.count * part // job.parts, end):
            for line in range(0, min(width * 4, 512), 64):
                prefetch(job.target + moves[4 * min(move + ahead, end - 1)] * width * 4 + line, 64)
            row = pointer(job.target + moves[4 * move] * width * 4, np.float32)
            hashed = scramble(moves[4 * move + 1] ^ job.seed)
            start, twist = np.uint32(hashed + job.column * 0x9E3779B9), np.uint32(hashed >> 32)
            for column in range(width):  # in 32 bits, which vectorises
                bits = np.uint32(start + np.uint32(column) * np.uint32(0x9E3779B9))
                bits = np.uint32(np.uint32(bits ^ twist ^ (bits >> 16)) * np.uint32(0x7FEB352D))
                bits = np.uint32(np.uint32(bits ^ (bits >> 15)) * np.uint32(0x846CA68B))
                row[column] = low + np.float32(np.int32(bits >> 8)) * step
        return 0

    return compile_kernel(fill)
