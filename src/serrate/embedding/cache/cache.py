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
from torch import Tensor
from torch.utils._pytree import tree_map_only

from serrate.embedding.cache.memory import Home
from serrate.embedding.cache.storage import Store
from serrate.embedding.cache.tensor import Backed
from serrate.embedding.configs import RowCache, TableConfig
from serrate.errors import SerrateError
from serrate.kernels.cpu.maps.index import Index, Moves, Translation, flat_request, zeroed
from serrate.kernels.cpu.maps.rows import NEVER, Records, reads
from serrate.kernels.memory import allocate
from serrate.kernels.request import Piece, Request, Target
from serrate.kernels.untraced import untraced

_in_use = threading.RLock()  # Even a lookup changes a cache.


class Visit(NamedTuple):
    """Where a request's rows were put, so that its step need not find them again."""

    rows: weakref.ref[Tensor]
    version: int
    places: Tensor
    clock: int  # just before


class Cache:
    """Holds `copies` of some rows of its `store`: the weight, then the optimizer's state.

    Kernels run on the copies, with rows replaced by their places. A place is written back when it
    is evicted, if it has been used since the first step after the last `write_back`.
    """

    copies: list[Tensor]

    def __init__(self, config: TableConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.config, self.settings = config, config.cache or RowCache(1)
        self.device = device
        self.lookups = self.fetched = 0  # ids asked for, and rows read from their home
        shape = config.num_embeddings, config.embedding_dim
        self.store = Store([Home(shape, dtype, self.settings.folder)])
        self._dirty_since = NEVER
        self._unswapped = False  # whether the index names rows that the copies do not hold yet
        self._swapping: Future[None] | None = None
        self._worker: ThreadPoolExecutor | None = None
        self._start(self.settings.rows)

    @property
    def hit_rate(self) -> float:
        """The share of the ids looked up that needed no row to be fetched."""
        return 1 - self.fetched / max(self.lookups, self.fetched, 1)

    def maker(self) -> Callable[[Tensor], Tensor]:
        """What makes a copy of the weight, behind a cache of its own."""
        return partial(cached_weight, self.config, self.store.homes[0].tensor.dtype, self.device)

    def make_state(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # A number a row is small, and in a file it would cost each fetch a second page.
        home = Home(shape, dtype, self.settings.folder if len(shape) > 1 else None)
        return Backed.of(home.tensor, self, home)

    def follow(self, state: dict[str, Any]) -> None:
        """Cache the tensors of this optimizer state beside the weight."""
        names = [name for name, value in state.items() if isinstance(value, Tensor) and value.ndim]
        for name in names:
            if getattr(value := state[name], "cache", None) is not self or value.home is None:
                state[name] = self.make_state(value.shape, value.dtype).copy_(value)
        homes = [self.store.homes[0], *(state[name].home for name in names)]
        if homes != self.store.homes:
            self.write_back()
            self.store, self._current = Store(homes), False
            self.copies = [self.copies[0], *map(self._copy_of, homes[1:])]
        if self.settings.folder is not None and self.settings.rows < self.config.num_embeddings:
            self.store.start_log(self.settings.folder)
        self._refresh()

    def move(self, device: torch.device) -> None:
        if device != self.device:
            self.write_back()
            self.device = device
            self._start(self.settings.rows)

    @untraced
    def write_back(self) -> None:
        """Bring the homes up to date. The cache stays warm."""
        with _in_use:
            self._wait()
            if self._dirty_since != NEVER:
                records = self._occupied(self._dirty_since)
                records[:, 1] = -1
                self.store.write_back(records, self.copies)
                self._dirty_since = NEVER
            self.store.expect(scattered=False)  # Whoever asked is about to read it.

    def forget_values(self) -> None:
        """Something else has written a home, so the copies must be read again before their use."""
        self._current = False

    def read(self, rows: Tensor) -> Tensor:
        """Some rows of the weight, without changing what is cached."""
        with _in_use:
            self._wait()
            self._refresh()
            rows = rows.to("cpu", torch.int64).contiguous()
            places = Translation(flat_request(rows), [self.index], [-1], [False]).rows
            values = self.copies[0][places.clamp(min=0).to(self.device)]
            absent = (places < 0).nonzero()[:, 0]
            shape = self.store.homes[0].tensor.shape
            ids = np.ravel_multi_index([rows[absent].numpy()], shape[:1])  # which checks them
            stored = self.store.homes[0].tensor.new_empty((len(ids), *shape[1:]))
            self.store.swap(reads(np.arange(len(ids)), ids), [stored], NEVER)
            values[absent.to(self.device)] = stored.to(self.device)
            return values

    def places_to_write(self, rows: Tensor) -> Tensor:
        """Bring rows in all at once, and give their places, which count as changed from now."""
        with _in_use:
            request = flat_request(rows.to(self.device).contiguous())
            places = fetch([self], request).ids
            self._dirty_since = min(self._dirty_since, self._visits[-1].clock + 1)
            return places

    def localize(self, target: Target) -> Target:
        """The same update, made to the copies of the weight and of the state that is followed."""
        # A gradient that was made dense comes from beside the whole weight, on the host.
        owed = [
            piece if piece.gradient.device == self.copies[0].device else _moved(piece, self.device)
            for piece in target.pieces
        ]
        visits = [self._visit_of(piece.request.ids) for piece in owed]
        found = [visit for visit in visits if visit]
        if found and all(visits):
            self._dirty_since = min(self._dirty_since, *(visit.clock + 1 for visit in found))
            ids = [visit.places for visit in found]
        else:
            ids = self._bring_together(owed)
        pieces = [
            piece._replace(request=piece.request._replace(ids=places))
            for piece, places in zip(owed, ids, strict=True)
        ]
        copy_of = dict(zip(self.store.homes, self.copies, strict=True))
        first, second = (
            copy_of[moment.home] if isinstance(moment, Backed) and moment.home else None
            for moment in (target.first, target.second)
        )
        return Target(self.copies[0], pieces, first, second, target.seed, self._row_ids)

    def _bring_together(self, pieces: Sequence[Piece]) -> list[Tensor]:
        ids = [piece.request.ids.clone() for piece in pieces]
        spans = [
            span
            for (request, _, table), own in zip(pieces, ids, strict=True)
            for span in request._replace(ids=own).spans_of(table)
        ]
        if spans:
            places = self.places_to_write(torch.cat(spans)).split([len(span) for span in spans])
            for span, part in zip(spans, places, strict=True):
                span.copy_(part)
        return ids

    def _visit_of(self, rows: Tensor) -> Visit | None:
        for visit in self._visits:
            if visit.rows() is rows and visit.version == rows._version:
                return visit if self._newest_evicted <= visit.clock else None
        return None

    def _start(self, capacity: int) -> None:
        """Begin again, empty."""
        self.capacity = capacity = max(min(capacity, self.config.num_embeddings), 1)
        with torch.inference_mode(False):
            self.index = Index(zeroed((capacity, 2), torch.int64), zeroed((), torch.int64))
            self.copies = [self._copy_of(home) for home in self.store.homes]
            self._row_ids = None
            if self.copies[0].dtype != torch.float32:  # Rounding must not depend on a row's place.
                self._row_ids = torch.zeros(capacity, dtype=torch.int64, device=self.device)
        self._visits: deque[Visit] = deque(maxlen=4)
        self._newest_evicted, self._current = 0, True

    def _copy_of(self, home: Home) -> Tensor:
        return allocate((self.capacity, *home.tensor.shape[1:]), home.tensor.dtype, self.device)

    def _occupied(self, since: int) -> Records:
        """Records that would swap each place used since then with its own row."""
        entries = self.index.entries.numpy()
        places = np.flatnonzero(entries[:, 1] >= since)
        rows, uses = entries[places].T
        return np.stack([places, rows, rows, uses], 1)

    def _refresh(self) -> None:
        if not self._current:
            self._wait()
            self.store.swap(self._occupied(1), self.copies, NEVER)
            self._current = True

    def _wait(self) -> None:
        if self._swapping is not None:
            self._swapping.result()
            self._swapping = None
        if self._unswapped:
            raise SerrateError(
                f"table {self.config.name!r} lost rows in an earlier error, while they were leaving"
                " its cache. Build the model again, and load the last checkpoint."
            )

    def _take(self, moves: Moves, early: bool) -> None:
        records = moves.records
        self.fetched += len(records)
        self._newest_evicted = max(self._newest_evicted, int(records[:, 3].max(initial=0)))
        if self._row_ids is not None:
            places, rows = torch.from_numpy(records[:, :2]).to(self.device).unbind(1)
            self._row_ids[places] = rows

        def swap(alone: bool, dirty_since: int = self._dirty_since) -> None:
            self.store.swap(records, self.copies, dirty_since, alone)
            self._unswapped = False

        if early and self.device.type == "cpu":
            self._worker = self._worker or ThreadPoolExecutor(1, "serrate-rows")
            self._swapping = self._worker.submit(swap, True)
        else:
            swap(False)

    def _swell(self, rows: Tensor) -> None:
        needed = len(rows.unique())
        warnings.warn(
            f"a batch needs more rows of table {self.config.name!r} than its cache holds"
            f" ({self.settings.rows}), so the cache grows for that batch, which is slow. Raise"
            " RowCache.rows.",
            stacklevel=1,
        )
        self.write_back()
        self._start(needed)


@torch.inference_mode(False)  # Its version tells the cache of a write.
def cached_weight(
    config: TableConfig, dtype: torch.dtype, device: torch.device, source: Tensor | None = None
) -> Tensor:
    """A parameter behind a new cache: a copy of `source`, or zeros."""
    cache = Cache(config, dtype, device)
    (home,) = cache.store.homes
    if source is not None and not source.is_meta:
        home.tensor.copy_(source.detach())
    weight = Backed.of(home.tensor, cache, home)
    vars(weight)["_is_param"] = True  # This is how a subclass counts as an nn.Parameter.
    return weight.requires_grad_(source is None or source.requires_grad)


def fetch(caches: Sequence[Cache | None], request: Request, early: bool = False) -> Request:
    """Bring the request's rows into their caches, and replace them by their places.

    With `early`, it is a hint: the rows are copied on another thread, and need not all fit.
    """
    present = [(table, cache) for table, cache in enumerate(caches) if cache is not None]
    for _, cache in present:
        cache._wait()
        if cache.capacity > cache.settings.rows and not early:
            cache.write_back()
            cache._start(cache.settings.rows)
        cache._refresh()
    here = request.on_host()
    limits = [-1 if cache is None else cache.config.num_embeddings for cache in caches]
    while True:
        clocks = [int(cache.index.clock) for _, cache in present]
        indexes = [cache.index if cache else None for cache in caches]
        translation = Translation(here, indexes, limits, [cache is not None for cache in caches])
        by_table = dict(present)
        with _uninterrupted():
            moved = translation.assign()
            for moves in moved:
                by_table[moves.table]._unswapped = True
            for moves in moved:
                by_table[moves.table]._take(moves, early)
        overflowed = [moves.table for moves in moved if moves.overflowed and not early]
        if not overflowed:
            break
        for table in overflowed:
            by_table[table]._swell(torch.cat(here.spans_of(table)))
    places = translation.rows.to(request.ids.device)
    version = 0 if request.ids.is_inference() else request.ids._version
    for (_, cache), clock in zip(() if early else present, clocks, strict=False):
        cache._visits.append(Visit(weakref.ref(request.ids), version, places, clock))
    return request._replace(ids=places)


@contextmanager
def resident(
    caches: Sequence[Cache | None], weights: Sequence[Tensor], request: Request
) -> Iterator[tuple[list[Tensor], Request]]:
    """The tensors and the request to hand to a kernel that reads rows."""
    if not any(caches):
        yield list(weights), request
        return
    with _in_use:
        request = fetch(caches, request)
        for cache in filter(None, caches):
            cache.lookups += int(cache.index.clock) - cache._visits[-1].clock
        yield (
            [w if c is None else c.copies[0] for c, w in zip(caches, weights, strict=True)],
            request,
        )


def fetch_early(caches: Sequence[Cache | None], request: Request) -> None:
    with _in_use:
        fetch(caches, request, early=True)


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


def _moved(piece: Piece, device: torch.device) -> Piece:
    moved: Piece = tree_map_only(Tensor, lambda tensor: tensor.to(device), piece)
    return moved
