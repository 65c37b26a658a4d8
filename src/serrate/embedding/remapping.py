"""Taking a request through its tables' maps: from ids to rows, and from rows to cache slots."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from serrate.embedding.cache.cache import fetch
from serrate.embedding.dynamic.eviction import PENDING_LOOKUPS, reset_evicted
from serrate.embedding.row_map import MAPS_LOCK
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.kernels import backend_for
from serrate.kernels.cpu.maps.index import Translation
from serrate.kernels.faults import check_ids, check_offsets, check_request
from serrate.kernels.request import Layout, Request, id_range
from serrate.kernels.untraced import untraced
from serrate.sparse.bags import offsets_of


class RemappedLookup:
    """Stands in for the back end in one lookup, whose `request` it has turned into rows."""

    def __init__(
        self,
        tables: Sequence[Table],
        weights: Sequence[Tensor],
        request: Request,
        skipped: Tensor | None,
    ) -> None:
        with MAPS_LOCK if any(table.training for table in tables) else nullcontext():
            self.tables, self.request = tables, to_rows(tables, weights, request, skipped)
        self._backend = backend_for(request.ids.device)
        self._caches = [table.cache for table in tables]
        self._finished: list[int] | None = None
        if torch.is_grad_enabled():
            PENDING_LOOKUPS.add(self)

    def lookup(self, tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
        # Every id has been checked, and those without a row are no fault.
        return self._read(self._backend.lookup, tables, request, request.ids.new_zeros(()))

    def id_weight_gradient(
        self, tables: Sequence[Tensor], request: Request, gradient: Tensor
    ) -> Tensor:
        return self._read(self._backend.id_weight_gradient, tables, request, gradient)

    def finish(self) -> None:
        """The backward pass has run, so what this lookup is owed now lies in `.grad`."""
        evictions = [table.id_map.evictions for table in self.tables if table.id_map]
        if self._finished not in (None, evictions):
            raise SerrateError(
                "rows have passed to new ids since this lookup's first backward pass, so it cannot"
                " have another. Run both before the next lookup, or look up again."
            )
        self._finished = evictions
        PENDING_LOOKUPS.discard(self)

    def _read(
        self, kernel: Callable[..., Tensor], weights: Sequence[Tensor], rows: Request, last: Tensor
    ) -> Tensor:
        caches = self._caches
        if not any(caches):
            return kernel(weights, rows, last)
        with MAPS_LOCK:
            slots = fetch(caches, rows)
            for cache in filter(None, caches):
                cache.count_lookup()
            readable = [c.readable(w) if c else w for c, w in zip(caches, weights, strict=True)]
            return kernel(readable, slots, last)


def to_rows(
    tables: Sequence[Table],
    weights: Sequence[Tensor],
    request: Request,
    skipped: Tensor | None,
    admit: bool = True,
) -> Request:
    """The request in its tables' own rows, with -1 for a raw id that has none here.

    It is checked first, so a bad one changes no map.
    """
    readable, indexes, limits, admits, shards = [], [], [], [], []
    for number, (table, weight) in enumerate(zip(tables, weights, strict=True)):
        id_map, cache, rows = table.id_map, table.cache, table.config.num_embeddings
        readable.append(cache.readable(weight) if cache else weight)
        if cache is None and weight.shape[0] != rows:
            if id_map:
                raise SerrateError(
                    f"table {table.config.name!r} maps its ids to {rows} rows, but its weight has"
                    f" {len(weight)}. To change the capacity, build the table again."
                )
            rows = len(weight)
        indexes.append(id_map.index() if id_map else None)
        limits.append(-1 if id_map else rows)
        admits.append(admit and id_map is not None and table.training and weight.requires_grad)
        if id_map and id_map.config.num_embeddings != rows:
            shards.append((number, table))
    check_request(readable, request)
    translation = Translation(_unshared(request), indexes, limits, admits)
    if translation.outside and skipped is None:
        _refuse_fixed_ids(translation.asked, limits)
    if skipped is not None:
        skipped += translation.outside

    if moved := [moves for moves in translation.assign() if moves.evicted]:
        reset_evicted(tables, weights, moved)
    for number, table in shards:
        for span in translation.asked._replace(ids=translation.rows).spans_of(number):
            span -= table.origin[0]
            span.masked_fill_((span < 0) | (span >= table.num_embeddings), -1)
    return translation.result()


@untraced
def prefetch(tables: Sequence[Table], request: Request) -> None:
    """Start bringing a coming request's rows into their caches. No result depends on it."""
    caches = [table.cache for table in tables]
    if any(caches):
        offsets = None if request.offsets is None else request.offsets.long().contiguous()
        request = Request(request.layout, request.ids.long().contiguous(), offsets, None)
        with MAPS_LOCK, suppress(SerrateError):  # The lookup itself will say what is wrong.
            weights, skipped = [table.weight for table in tables], request.ids.new_zeros(())
            fetch(caches, to_rows(tables, weights, request, skipped, admit=False), early=True)


def _refuse_fixed_ids(request: Request, limits: Sequence[int]) -> None:
    layout = request.layout
    fixed = [index for index, slot in enumerate(layout.slots) if limits[slot.table] >= 0]
    slots = tuple(layout.slots[index] for index in fixed)
    names = tuple(layout.feature_names[index] for index in fixed)
    check_ids(limits, request._replace(layout=replace(layout, slots=slots, feature_names=names)))


def _unshared(request: Request) -> Request:
    """Two tables that read one feature need rows of their own, so each slot gets its own ids."""
    layout, ids, offsets, weights = request
    apart = _apart(layout)
    if apart is None:
        return request
    check_offsets(request)
    spans = [id_range(offsets, slot.first, slot.bags) for slot in layout.slots]
    if offsets is not None:
        lengths = offsets.diff()
        offsets = offsets_of(torch.cat([lengths[s.first : s.first + s.bags] for s in layout.slots]))
    if weights is not None:
        weights = torch.cat([weights[span] for span in spans])
    return Request(apart, torch.cat([ids[span] for span in spans]), offsets, weights)


@lru_cache(maxsize=256)
def _apart(layout: Layout) -> Layout | None:
    read = sorted((slot.first, slot.first + slot.bags) for slot in layout.slots)
    if all(end <= start for (_, end), (start, _) in pairwise(read)):
        return None
    firsts = accumulate((slot.bags for slot in layout.slots), initial=0)
    slots = [slot._replace(first=first) for slot, first in zip(layout.slots, firsts, strict=False)]
    return replace(layout, slots=tuple(slots))
