"""Where changed rows go when they leave the cache of a table in a file.

Written in place, each row would dirty a page of its own. Here rows fill the gaps in one segment of
a second file, each beside its optimizer state. The part in use grows to two slots a row, so some
segment of it is always at least half empty, and that one is filled next. No row is ever moved to
make room, and the disk is sent at most twice the rows' bytes.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from serrate.embedding.cache.backing import Backing, ScratchFile
from serrate.kernels.cpu.launcher import address
from serrate.kernels.cpu.maps.index import zeroed
from serrate.kernels.cpu.maps.rows import Logged, Records, Swap, reads, swap_rows
from serrate.kernels.memory import addresses

LARGEST_SEGMENT = 32 << 20
CHUNK = 1 << 16  # rows handled at a time


class RowLog:
    """The newest values of some rows of `backings`. Any other row's are still in those."""

    def __init__(self, backings: Sequence[Backing], folder: str | os.PathLike[str]) -> None:
        *columns, self._size = accumulate((backing.row_bytes for backing in backings), initial=0)
        self._columns = dict(zip(backings, columns, strict=True))
        self._rows = len(backings[0].tensor)
        wanted = min(self._rows * self._size // 64, LARGEST_SEGMENT)
        self._length = 1 << (max(wanted, self._size, mmap.ALLOCATIONGRANULARITY) - 1).bit_length()
        self._slots = self._length // self._size
        self.file = ScratchFile(folder, -(-2 * self._rows // self._slots) * self._length)
        self.file.expect(scattered=True)
        self._live = zeroed((len(self.file.bytes) // self._size,), torch.bool).numpy()
        self._start, self._window = 0, self.file.bytes[:0]  # the segment that is being filled
        self.clear()

    def clear(self) -> None:
        where, gaps = zeroed((self._rows,), torch.int64).numpy(), np.empty(0, np.int64)
        # In one statement, which Ctrl-C cannot part.
        self._where, self._gaps, self.count, self._segments = where, gaps, 0, 0

    def swap(self, swaps: Sequence[tuple[Backing, Swap]], alone: bool) -> None:
        """Do swaps that share their records, as if the log's rows had been written back."""
        records, dirty_since = swaps[0][1].records, swaps[0][1].dirty_since
        leaving, done = np.flatnonzero(records[:, 3] >= dirty_since), 0
        while done < len(records):
            if len(leaving) and not len(self._gaps):
                self._open_segment()
            count = min(len(leaving), len(self._gaps))
            end = leaving[count] if count < len(leaving) else len(records)
            part, targets = records[done:end], np.empty(end - done, np.int64)
            targets[leaving[:count] - done] = self._gaps[:count]
            logged = [s._replace(records=part, log=self._logged(h, targets)) for h, s in swaps]
            self.count += swap_rows(logged, alone)
            leaving, self._gaps, done = leaving[count:], self._gaps[count:], end

    def request(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Ask the disk for those of `rows` that are here, and give the others."""
        where = self._where[rows]
        self.file.request(where[where != 0] - 1, self._size)
        return rows.compress(where == 0)

    def held(self) -> Iterator[Records]:
        """Records that read each of the log's rows into the row of the same number."""
        for start in range(0, self._rows, CHUNK):
            rows = start + np.flatnonzero(self._where[start : start + CHUNK])
            if len(rows):
                yield reads(rows, rows)

    def _open_segment(self) -> None:
        if 2 * self.count >= self._segments * self._slots < 2 * self._rows:
            self._start = self._segments * self._length
            self._segments += 1
            self._taken()[:] = False
        while 2 * np.count_nonzero(self._taken()) > self._slots:
            self._start = (self._start + self._length) % (self._segments * self._length)
        self._window = self.file.window(self._start, self._length)
        self._gaps = np.flatnonzero(~self._taken()) * self._size

    def _taken(self) -> NDArray[np.bool_]:
        return self._live[self._start // self._size :][: self._slots]

    def _logged(self, backing: Backing, targets: NDArray[np.int64]) -> Logged:
        if backing not in self._columns:
            return Logged()
        arrays = address(self._where), address(self._live), address(targets)
        file, window = addresses(self.file.bytes, self._window, of=[torch.uint8])
        return Logged(*arrays, file, window, self._start, self._size, self._columns[backing])
