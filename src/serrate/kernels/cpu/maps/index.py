"""A map as Python holds it, and one launch that takes a request's ids through many maps."""

import math
import mmap
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.cpu.launcher import address, compiled, launch, thread_count
from serrate.kernels.cpu.maps import kernels
from serrate.kernels.cpu.maps.buckets import IDS_A_BUCKET, MAP
from serrate.kernels.cpu.maps.eviction import MOST_USE, ONCE, TICKS
from serrate.kernels.cpu.pooling import BROKEN
from serrate.kernels.faults import check_offsets
from serrate.kernels.memory import INT64, addresses
from serrate.kernels.request import Layout, Request, Slot

COST = 16  # an id takes about as long to map as this many values take to move
HUGE_PAGE = 2 << 20


def zeroed(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on the host. Large ones take no memory until written, and then take huge pages."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size + -size % HUGE_PAGE, access=mmap.ACCESS_COPY)
    with suppress(OSError):  # from a kernel that was built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(tuple(shape)).detach()


class Index:
    """Finds and assigns the rows of `entries`, contiguous int64 `[capacity, 2]` on the host.

    The kernels write `entries` and `clock` in place. After any other write, make a new Index.
    """

    def __init__(self, entries: Tensor, clock: Tensor, by_count: bool = False) -> None:
        places = addresses(entries, clock, of=INT64)
        capacity, uses = len(entries), entries.numpy()[:, 1]
        self.entries, self.clock = entries, clock
        self._buckets = zeroed((capacity // IDS_A_BUCKET + 1, 16), torch.int32)
        self._pairs = np.empty((2, capacity + 1, 2), np.int64)  # Only an eighth is often touched.
        self._record = np.zeros(1, MAP)
        self.address = address(self._record)
        places += addresses(self._buckets, of=[torch.int32])
        self._record[["entries", "clock", "buckets"]] = tuple(places)
        self._set(
            capacity=capacity,
            bucket_count=len(self._buckets),
            row_mask=(1 << capacity.bit_length()) - 1,
            salt=secrets.randbits(63),  # so that no choice of ids crowds one bucket
            count_step=ONCE * by_count,
            queue=address(self._pairs[0]),
            heap=address(self._pairs[1]),
        )
        sound = 0 <= uses.min(initial=0) <= uses.max(initial=0) <= MOST_USE and 0 <= clock < TICKS
        if sound and uses.any():
            job = np.array([(compiled(kernels.build), 1, self.address)], kernels.BUILD)
            sound = not launch(job, 0) and (uses & TICKS).max() <= int(clock)
        if not sound:
            raise SerrateError(
                "an id map is damaged: an id is in it twice, or its entries do not fit its clock."
                " Load all of its buffers from one checkpoint."
            )

    def find(self, ids: Tensor) -> Tensor:
        """Each id's row, or -1. It changes nothing."""
        request = flat_request(ids.to(torch.int64).contiguous().view(-1))
        return Translation(request, [self], [-1], [False]).result().ids.view(ids.shape)

    def admit_after(self, count: int, waiting: "Index", sightings: Tensor) -> None:
        """Make ids wait in another map, whose rows count their `sightings`."""
        self._waiting = waiting, sightings
        self._set(admit_after=count, waiting=waiting.address, sightings=addresses(sightings)[0])

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._record[name] = value


class Moves(NamedTuple):
    """The rows of one map that went to new ids."""

    table: int
    records: NDArray[np.int64]  # [count, 4]: row, id, former id, former use (0 if it was free)
    evicted: int
    overflowed: bool  # whether the request alone had more ids than the map has rows


class Translation:
    """A request's ids as rows, or -1. No two of its slots may read the same ids.

    Each table has an Index, or None to keep its ids; a limit, or -1 for none; and a flag that says
    whether it admits. Making this changes no map, and counts the ids `outside` their limits. The
    request as `asked` and its `rows` are on the host. Where a table admits, `assign` settles them.
    """

    def __init__(
        self,
        request: Request,
        indexes: Sequence[Index | None],
        limits: Sequence[int],
        admits: Sequence[bool],
    ) -> None:
        self._request = request
        layout, ids, offsets, _ = self.asked = request if request.ids.is_cpu else request.on_host()
        self._indexes, self._admits = indexes, np.array(admits, bool)
        self.rows = torch.empty_like(ids)
        places = addresses(ids, offsets, self.rows, of=INT64)
        self._bounds = None if offsets is None else offsets.numpy()
        if self._bounds is not None and (self._bounds[0] != 0 or self._bounds[-1] != len(ids)):
            check_offsets(self.asked)
        template, table_of, self._starts = _template(layout, thread_count(len(ids) * COST))
        maps = [0 if index is None else index.address for index in indexes]
        self._searches = words = template.copy()
        words[:, 4:7] = np.array([maps, limits, ~self._admits], np.int64).T[table_of]
        words[:, 7:] = len(ids), *places
        self.outside = launch(words, len(ids) * COST)
        if self.outside >= BROKEN:
            check_offsets(self.asked)

    def result(self) -> Request:
        """The request, on its own device, with rows in place of its ids."""
        return self._request._replace(ids=self.rows.to(self._request.ids.device))

    def assign(self) -> list[Moves]:
        """Note each id's use, and admit new ones."""
        if not self._admits.any():
            return []
        searches, starts = self._searches, self._starts
        counts = searches[:, 3]
        if self._bounds is not None:
            counts = self._bounds[searches[:, 2] + counts] - self._bounds[searches[:, 2]]
        before = np.concatenate([[0], counts.cumsum()])[starts]
        sizes = (before[1:] - before[:-1]) * self._admits
        tables = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        if not len(tables):
            return []
        records = np.empty((before[-1], 4), np.int64)
        jobs = np.zeros((len(tables), kernels.ASSIGN.itemsize // 8), np.int64)
        jobs[:, :2] = compiled(kernels.assign), 1
        jobs[:, 2] = address(searches) + starts[tables] * kernels.SEARCH_BYTES
        jobs[:, 3] = starts[tables + 1] - starts[tables]
        jobs[:, 4] = sizes[tables]
        jobs[:, 5] = address(records) + before[tables] * 32
        size, scratch = int(sizes.sum() - sizes.max()), int(sizes.max()) + 1
        launch(jobs, size * COST, scratch * kernels.SCRATCH_AN_ID)
        results = zip(tables.tolist(), before[tables].tolist(), jobs[:, 6:].tolist(), strict=True)
        return [
            Moves(table, records[start : start + moved], evicted, bool(overflowed))
            for table, start, (moved, evicted, overflowed) in results
            if moved or overflowed
        ]


def flat_request(ids: Tensor) -> Request:
    """A request in which one table reads all of `ids`."""
    return Request(_flat_layout(len(ids)), ids, None, None)


@lru_cache(maxsize=16)
def _flat_layout(count: int) -> Layout:
    return Layout((Slot(0, 0, count, False, 0, 0),), (0,), (0,), (0,), ("",), ("",))


@lru_cache(maxsize=256)
def _template(
    layout: Layout, threads: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The searches, table by table; each one's table; and where each table's searches start."""
    slots = [layout.slots[slot] for slots in layout.slots_of for slot in slots]
    words = np.zeros((len(slots), kernels.SEARCH.itemsize // 8), np.int64)
    parts = 1 if threads == 1 else -(-2 * threads // max(len(slots), 1))
    for job, slot in zip(words, slots, strict=True):
        job[:4] = compiled(kernels.search), parts, slot.first, slot.bags
    starts = np.cumsum([0, *map(len, layout.slots_of)])
    return words, np.array([slot.table for slot in slots], np.int64), starts
