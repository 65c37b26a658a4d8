"""A table's most recently used rows, with their optimizer state, on the compute device."""

import signal
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from serrate.embedding.cache.backing import Backing
from serrate.embedding.cache.storage import Storage
from serrate.embedding.cache.tensor import CachedTensor
from serrate.embedding.configs import RowCache, TableConfig
from serrate.embedding.row_map import MAPS_LOCK, RowMap, row_tensors
from serrate.errors import SerrateError
from serrate.kernels.cpu.maps.index import Index, Moves, Translation, flat_request, zeroed
from serrate.kernels.cpu.maps.rows import NEVER, Records, reads
from serrate.kernels.memory import allocate
from serrate.kernels.request import Piece, Request, Target
from serrate.kernels.untraced import untraced
from serrate.torch_private import pytree, version_of


class Locations(NamedTuple):
    """The slots of a request's rows, kept so that its step need not find them again."""

    rows: weakref.ref[Tensor]
    version: int
    slots: Tensor
    clock: int  # just before they were found


class Cache(RowMap):
    """An LRU map from rows to slots, in which it holds `copies` of the rows in its `storage`.

    The first copy is of the weight, and the others of the optimizer's state. A slot is written back
    when it is evicted, if it has been used since the first step after the last `write_back`.
    """

    copies: list[Tensor]
    _stale: bool  # whether the storage has been written since the copies were read

    def __init__(self, config: TableConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self.settings = config, config.cache or RowCache(1)
        self.device = device
        self.lookups = self.fetched = 0  # ids asked for, and rows read from storage
        shape = config.num_embeddings, config.embedding_dim
        self.storage = Storage([Backing(shape, dtype, self.settings.folder)])
        self._dirty_since = NEVER
        self._unswapped = False  # whether the index names rows that the copies do not hold yet
        self._swapping: Future[None] | None = None
        self._worker: ThreadPoolExecutor | None = None
        self._allocate(self.settings.rows)

    @property
    def hit_rate(self) -> float:
        """The share of the ids looked up that needed no row to be fetched."""
        return 1 - self.fetched / max(self.lookups, self.fetched, 1)

    def index(self) -> Index:
        self._wait()
        if self._stale:
            self.storage.swap(self._occupied(1), self.copies, NEVER)
            self._stale = False
        return self._index

    def compute_device(self, weight: Tensor) -> torch.device:
        return self.device

    def readable(self, weight: Tensor) -> Tensor:
        return self.copies[0]

    def read_rows(self, weight: Tensor, rows: Tensor) -> Tensor:
        """It changes nothing of what is cached."""
        with MAPS_LOCK:
            rows, whole = rows.to("cpu", torch.int64), self.storage.backings[0].tensor
            slots = self.find(rows)
            values = self.copies[0][slots.clamp(min=0).to(self.device)]
            missing = (slots < 0).nonzero()[:, 0]
            ids = np.ravel_multi_index([rows[missing].numpy()], whole.shape[:1])  # checks them
            stored = whole.new_empty((len(ids), *whole.shape[1:]))
            self.storage.swap(reads(np.arange(len(ids)), ids), [stored], NEVER)
            values[missing.to(self.device)] = stored.to(self.device)
            return values

    def writable(
        self, weight: Tensor, state: dict[str, Any], rows: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        self._cache_state(state)
        slots = self._fetch_to_write(rows)  # It may replace the copies with larger ones.
        return self.copies, slots

    def zero_state(self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._new_state(shape, dtype)

    def begin_step(self, weight: Tensor, state: dict[str, Any]) -> Tensor:
        self._cache_state(state)
        # Until the target is localized, only its weight's shape and device are read.
        return self.copies[0].new_empty(()).expand(self.storage.backings[0].tensor.shape)

    def localize(self, target: Target) -> Target:
        # A gradient that was made dense comes from beside the whole weight, on the host.
        owed = [_on(self.copies[0].device, piece) for piece in target.pieces]
        known = [found for piece in owed if (found := self._locations_of(piece.request.ids))]
        if known and len(known) == len(owed):
            self._dirty_since = min(self._dirty_since, *(found.clock + 1 for found in known))
            ids = [found.slots for found in known]
        else:
            ids = self._fetch_together(owed)
        pieces = [
            piece._replace(request=piece.request._replace(ids=slots))
            for piece, slots in zip(owed, ids, strict=True)
        ]
        copy_of = dict(zip(self.storage.backings, self.copies, strict=True))
        first, second = (
            copy_of[moment.backing] if isinstance(moment, CachedTensor) and moment.backing else None
            for moment in (target.first, target.second)
        )
        return Target(self.copies[0], pieces, first, second, target.seed, self._row_ids)

    def count_lookup(self) -> None:
        """Count the ids of the latest `fetch` towards the hit rate."""
        self.lookups += int(self._index.clock) - self._locations[-1].clock

    def maker(self) -> Callable[[Tensor], Tensor]:
        """What makes a copy of the weight, behind a cache of its own."""
        return partial(cached_weight, self.config, self.copies[0].dtype, self.device)

    def move(self, device: torch.device) -> None:
        if device != self.device:
            self.write_back()
            self.device = device
            self._allocate(self.settings.rows)

    @untraced
    def write_back(self) -> None:
        """Bring the storage up to date. The cache stays warm."""
        with MAPS_LOCK:
            self._wait()
            if self._dirty_since != NEVER:
                records = self._occupied(self._dirty_since)
                records[:, 1] = -1
                self.storage.write_back(records, self.copies)
                self._dirty_since = NEVER
            self.storage.expect(scattered=False)  # Whoever asked is about to read it.

    def invalidate(self) -> None:
        """Something else has written the storage, so the copies must be read again before use."""
        self._stale = True

    def _new_state(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # A number a row is small, and in a file it would cost each fetch a second page.
        backing = Backing(shape, dtype, self.settings.folder if len(shape) > 1 else None)
        return CachedTensor.of(backing.tensor, self, backing)

    def _cache_state(self, state: dict[str, Any]) -> None:
        """Cache the tensors of this optimizer state beside the weight."""
        backings = self.storage.backings[:1]
        for name, part in row_tensors(state).items():
            if getattr(part, "cache", None) is not self or state[name].backing is None:
                state[name] = self._new_state(part.shape, part.dtype).copy_(part)
            backings.append(state[name].backing)
        if backings != self.storage.backings:
            self.write_back()
            self.storage, self._stale = Storage(backings), True
            self.copies = [self.copies[0], *map(self._copy_of, backings[1:])]
        if self.settings.folder is not None and self.settings.rows < self.config.num_embeddings:
            self.storage.start_log(self.settings.folder)
        if self._stale:
            self.index()

    def _fetch_to_write(self, rows: Tensor) -> Tensor:
        """Bring rows in all at once, and give their slots, which count as dirty from now."""
        with MAPS_LOCK:
            slots = fetch([self], flat_request(rows.to(self.device).contiguous())).ids
            self._dirty_since = min(self._dirty_since, self._locations[-1].clock + 1)
            return slots

    def _fetch_together(self, pieces: Sequence[Piece]) -> list[Tensor]:
        ids = [piece.request.ids.clone() for piece in pieces]
        spans = [
            span
            for (request, _, table), own in zip(pieces, ids, strict=True)
            for span in request._replace(ids=own).spans_of(table)
        ]
        if spans:
            slots = self._fetch_to_write(torch.cat(spans)).split([len(span) for span in spans])
            for span, part in zip(spans, slots, strict=True):
                span.copy_(part)
        return ids

    def _locations_of(self, rows: Tensor) -> Locations | None:
        for found in self._locations:
            if found.rows() is rows and found.version == version_of(rows):
                return found if self._newest_evicted <= found.clock else None
        return None

    def _allocate(self, capacity: int) -> None:
        """Begin again, empty."""
        self.capacity = capacity = max(min(capacity, self.config.num_embeddings), 1)
        with torch.inference_mode(False):
            self._index = Index(zeroed((capacity, 2), torch.int64), zeroed((), torch.int64))
            self.copies = [self._copy_of(backing) for backing in self.storage.backings]
            self._row_ids = None
            if self.copies[0].dtype != torch.float32:  # Rounding must not depend on a row's slot.
                self._row_ids = torch.zeros(capacity, dtype=torch.int64, device=self.device)
        self._locations: deque[Locations] = deque(maxlen=4)
        self._newest_evicted, self._stale = 0, False

    def _resize(self, capacity: int) -> None:
        self.write_back()
        self._allocate(capacity)

    def _copy_of(self, backing: Backing) -> Tensor:
        whole = backing.tensor
        return allocate((self.capacity, *whole.shape[1:]), whole.dtype, self.device)

    def _occupied(self, since: int) -> Records:
        """Records that would swap each slot used since then with its own row."""
        entries = self._index.entries.numpy()
        slots = np.flatnonzero(entries[:, 1] >= since)
        rows, uses = entries[slots].T
        return np.stack([slots, rows, rows, uses], 1)

    def _wait(self) -> None:
        if self._swapping is not None:
            self._swapping.result()
            self._swapping = None
        if self._unswapped:
            raise SerrateError(
                f"table {self.config.name!r} lost rows in an earlier error, while they were leaving"
                " its cache. Build the model again, and load the last checkpoint."
            )

    def _swap(self, moves: Moves, early: bool) -> None:
        """Write the evicted rows back, and read the admitted ones into their slots."""
        records = moves.records
        self.fetched += len(records)
        self._newest_evicted = max(self._newest_evicted, int(records[:, 3].max(initial=0)))
        if self._row_ids is not None:
            slots, rows = torch.from_numpy(records[:, :2]).to(self.device).unbind(1)
            self._row_ids[slots] = rows

        def swap(alone: bool, dirty_since: int = self._dirty_since) -> None:
            self.storage.swap(records, self.copies, dirty_since, alone)
            self._unswapped = False

        if early and self.device.type == "cpu":
            self._worker = self._worker or ThreadPoolExecutor(1, "serrate-rows")
            self._swapping = self._worker.submit(swap, True)
        else:
            swap(False)

    def _grow(self, rows: Tensor) -> None:
        warnings.warn(
            f"a batch needs more rows of table {self.config.name!r} than its cache holds"
            f" ({self.settings.rows}), so the cache grows for that batch, which is slow. Raise"
            " RowCache.rows.",
            stacklevel=1,
        )
        self._resize(len(rows.unique()))


@torch.inference_mode(False)  # Its version tells the cache of a write.
def cached_weight(
    config: TableConfig, dtype: torch.dtype, device: torch.device, source: Tensor | None = None
) -> Tensor:
    """A parameter behind a new cache: a copy of `source`, or zeros."""
    cache = Cache(config, dtype, device)
    (backing,) = cache.storage.backings
    if source is not None and not source.is_meta:
        backing.tensor.copy_(source.detach())
    trains = source is None or source.requires_grad
    weight = nn.Parameter(CachedTensor.of(backing.tensor, cache, backing), trains)
    vars(weight)["backing"] = backing  # nn.Parameter gave a view, which has none.
    return weight


def fetch(caches: Sequence[Cache | None], request: Request, early: bool = False) -> Request:
    """Bring the request's rows into their caches, and replace them by their slots.

    With `early`, it is a hint: the rows are copied on another thread, and need not all fit.
    The caller holds `MAPS_LOCK`.
    """
    present = {table: cache for table, cache in enumerate(caches) if cache}
    for cache in present.values():
        if cache.capacity > cache.settings.rows and not early:
            cache._resize(cache.settings.rows)
    limits = [cache.config.num_embeddings if cache else -1 for cache in caches]
    while True:
        indexes = [cache.index() if cache else None for cache in caches]
        clocks = [int(index.clock) for index in indexes if index]
        translation = Translation(request, indexes, limits, list(map(bool, caches)))
        with _uninterrupted():
            moved = translation.assign()
            for moves in moved:
                present[moves.table]._unswapped = True
            for moves in moved:
                present[moves.table]._swap(moves, early)
        overflowed = [moves.table for moves in moved if moves.overflowed and not early]
        if not overflowed:
            break
        for table in overflowed:
            present[table]._grow(torch.cat(translation.asked.spans_of(table)))
    located, rows = translation.result(), request.ids
    version = 0 if rows.is_inference() else version_of(rows)
    for cache, clock in zip(() if early else present.values(), clocks, strict=False):
        cache._locations.append(Locations(weakref.ref(rows), version, located.ids, clock))
    return located


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C, which between a move's index and its rows would lose them."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in held:
            handler(*arguments)


def _on(device: torch.device, piece: Piece) -> Piece:
    if piece.gradient.device != device:
        piece = pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), piece)
    return piece
