"""A cached table's whole rows, and how they move to and from the cache's slots."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from serrate.embedding.cache.backing import Backing, blocks_read
from serrate.embedding.cache.row_log import CHUNK, RowLog
from serrate.kernels.cpu.maps.rows import NEVER, Records, Swap, renumbered, swap_rows

SEEK = 64 << 10  # bytes that a disk moves in order in about the time of one scattered row


class Storage:
    """The `backings` of a weight and its optimizer state, and the `log` before those in files."""

    def __init__(self, backings: Sequence[Backing]) -> None:
        self.backings = list(backings)
        self.log: RowLog | None = None
        self._on_disk = False  # whether the last swap had to wait for it
        self._scattered = False

    def start_log(self, folder: str | os.PathLike[str]) -> None:
        self.log = self.log or RowLog([each for each in self.backings if each.file], folder)

    def swap(
        self, records: Records, copies: Sequence[Tensor], dirty_since: int, alone: bool = False
    ) -> None:
        """Do the moves of a `Swap` for each of `copies`, which stand for the first backings."""
        self.expect(scattered=True)
        _by_way_of_host(partial(self._swap, self.log, alone), records, copies, dirty_since)

    def write_back(self, records: Records, copies: Sequence[Tensor]) -> None:
        """Empty the log, and then write the former rows of `records`, each in row order."""
        log, wholes = self.log, [backing.tensor for backing in self.backings]
        count = len(records) + (log.count if log else 0)
        self.expect(scattered=count * SEEK < wholes[0].nbytes)
        if log and log.count:
            for held in log.held():
                self._swap(log, False, held, wholes, NEVER)
            log.clear()
        in_order = records[records[:, 2].argsort()]
        _by_way_of_host(partial(self._swap, None, False), in_order, copies, 1)

    def expect(self, scattered: bool) -> None:
        for backing in self.backings:
            if backing.file and scattered != self._scattered:
                backing.file.expect(scattered)
        self._scattered = scattered

    def _swap(
        self, log: RowLog | None, alone: bool, records: Records, copies: list[Tensor], since: int
    ) -> None:
        backings, before = self.backings[: len(copies)], blocks_read()
        if self._on_disk:
            coming, leaving = records[:, 1], records[records[:, 3] >= since, 2]
            coming = coming[coming >= 0]
            rows = log.request(coming) if log else np.concatenate([leaving, coming])
            for backing in backings if self._scattered else ():
                if backing.file:
                    backing.file.request(rows * backing.row_bytes, backing.row_bytes)
        pairs = zip(backings, copies, strict=True)
        swaps = [(backing, Swap(records, copy, backing.tensor, since)) for backing, copy in pairs]
        if log:
            log.swap(swaps, alone)
        else:
            swap_rows([swap for _, swap in swaps], alone)
        # Asking ahead costs a system call a row, which pays only if many rows are not in memory.
        self._on_disk = blocks_read() - before > len(records) // 4


def _by_way_of_host(
    swap: Callable[..., None], records: Records, copies: Sequence[Tensor], dirty_since: int
) -> None:
    if not _staged(copies):
        swap(records, copies, dirty_since)
        return
    for chunk in torch.from_numpy(records).split(CHUNK):
        leaving, coming = chunk[:, 3] >= dirty_since, chunk[:, 1] >= 0
        buffers = [c.new_empty((len(chunk), *c.shape[1:]), device="cpu") for c in copies]
        for copy, buffer in zip(copies, buffers, strict=True):
            buffer[leaving] = copy[chunk[leaving, 0].to(copy.device)].cpu()
        swap(renumbered(chunk.numpy()), buffers, dirty_since)
        for copy, buffer in zip(copies, buffers, strict=True):
            copy[chunk[coming, 0].to(copy.device)] = buffer[coming].to(copy.device)


def _staged(copies: Sequence[Tensor]) -> bool:
    """Whether rows must go by way of buffers on the host, with a row for each move."""
    return not copies[0].is_cpu
