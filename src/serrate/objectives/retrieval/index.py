"""A stored recommender, ready to answer: every item's vector, the histories, and the filters."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.data.encoder import Encoder
from serrate.data.events.timeline import Ids, values_of_ids
from serrate.data.values.cells import show
from serrate.data.values.columns import Floats
from serrate.objectives.retrieval.lists import approximate
from serrate.objectives.retrieval.lists.approximate import EXTRA, Approximate, K
from serrate.objectives.retrieval.lists.filters import Columns, Filters, checked_count, find
from serrate.objectives.retrieval.lists.neighbours import Counts
from serrate.objectives.retrieval.lists.reranking import CANDIDATES, Reranker
from serrate.objectives.retrieval.lists.search import Search, queries_of
from serrate.objectives.retrieval.sequences import (
    Sequences,
    context_of,
    describe_ids,
    describe_users,
)
from serrate.objectives.retrieval.spec import RetrieverSpec
from serrate.objectives.routes import CHUNK_ROWS, Refusal, Runner
from serrate.ops.search import TopK

T = TypeVar("T")

_INDEXES = WeakKeyDictionary[Runner, "Index"]()
_LEARNT = WeakKeyDictionary[nn.Module, dict[str, Any]]()  # what fresh events and stock leave alone
_TRIED = 200  # users, and as many items, to tune an index on; and as many again to measure it


def as_written(ids: Ids, texts: pa.Array) -> pa.Array:
    """With the type of the column that `ids` came from, if that changes none of the texts."""
    if ids.type.startswith(("int", "uint", "double", "float")):
        with suppress(pa.ArrowInvalid):
            numbers = texts.cast(ids.type)
            if np.array_equal(values_of_ids(numbers).keys, values_of_ids(texts).keys):
                return numbers
    return texts.cast(pa.string())


class _Catalogue(NamedTuple):
    vectors: Tensor
    keys: Tensor
    approximate: Approximate | None = None


class Index:
    """Of one version of a model. It never changes, so threads may share it."""

    @staticmethod
    def of(model: Runner) -> "Index":
        return _INDEXES.get(model) or _INDEXES.setdefault(model, Index(model))

    def __init__(self, model: Runner) -> None:
        assert isinstance(model.spec, RetrieverSpec)
        self.spec, self.encoder = model.spec, model.encoder
        self._module: Any = model.module
        self.context, events = context_of(model.encoder)
        self.users, self.items = events.timeline.ids, events.items
        self._events, table = Sequences.of(events), self.context.tables.get("items")
        self.filters = Columns(self.items, table).filters
        self.reranker = model.ranker and Reranker(model.ranker, self.context)
        self.clock = self.context.clock or (self.reranker.clock if self.reranker else None)

        self.blend = self.spec.blend_of(self._module)
        stored, learnt = context_of(model.stored_encoder)
        self.vectors, self._keys, self._approximate = _catalogue(
            model, changed=table is not stored.tables.get("items")
        )
        self.learnt_users, self.written = (
            learnt.timeline.ids,
            as_written(learnt.items, self.items.texts),
        )
        sizes = len(learnt.items), bool(self.context.clock), self.spec.repeats
        self.counts = _once(model, "counts", lambda: Counts(Sequences.learnt(learnt), *sizes))
        if len(self.items) > self.counts.size:
            self.counts = replace(self.counts, size=len(self.items))

    def histories(self, users: pa.Array) -> Sequences:
        """All the stored events of these users. A request's time never removes one."""
        return self._events.take(find(self.users, users))

    @torch.inference_mode()
    def search(self, users: pa.Array, history: Sequences, times: Floats, seen: bool) -> Search:
        window, known = history.last(self.spec.max_length), describe_users(self.encoder, users)
        queries = queries_of(self._module, self.vectors, window, times, known)
        return Search(queries, self._keys, history, self.counts, seen, None, self._approximate)

    def recommend(
        self,
        users: pa.Array,
        history: Sequences,
        times: Floats,
        filters: Filters,
        include_seen: bool = False,
        candidates: Any = None,
        context: dict[str, pa.Array] | None = None,
        replaced: bool = False,
    ) -> TopK:
        """A ranker gets the `candidates`, the `context`, and a history that has `replaced` the
        stored one."""
        search, blend = self.search(users, history, times, include_seen), self.blend
        if not self.reranker:
            if candidates is not None or context:
                raise Refusal(422, "candidates and context are for a ranker. Give --ranker.")
            return filters.lists(search, blend)
        count = checked_count("candidates", CANDIDATES if candidates is None else candidates)
        events = (self.items.texts.take(history.items), history.times) if replaced else None
        rescore = partial(self.reranker.rescored, users, self.items, times, context or {}, events)
        return filters.reranked(search, blend, count, rescore)

    def similar(self, items: pa.Array, filters: Filters) -> TopK:
        """By the cosine of the items' vectors. None is similar to itself."""
        return filters.lists(self._like(items), None)

    def export(self, folder: Path, fingerprint: str) -> str:
        """Write an approximate index, tuned on some users and items and measured on others."""
        random = np.random.default_rng(0)

        def trial() -> Callable[[Approximate], float]:
            users, items = (
                ids.texts.take(random.permutation(len(ids))[:_TRIED])
                for ids in (self.users, self.items)
            )
            times = np.full(len(users), np.nan)
            searches = [self.search(users, self.histories(users), times, False)] if users else []
            searches += [self._like(items)] if self._units is self._keys else []
            exact = [(s, replace(s, approximate=None).model(K).ids) for s in searches]
            return lambda index: min((_recall(*pair, index) for pair in exact), default=0.0)

        if not (index := Approximate.build(self._keys, trial())):
            return f"Search is exact: no index reached a recall of {approximate.RECALL}."
        index.save(folder, fingerprint, recall := trial()(index))
        return (
            f"Built an index of {len(self.items):,} items. Its recall@{K} against exact search is"
            f" {recall:.3f}."
        )

    def _like(self, items: pa.Array) -> Search:
        codes = find(self.items, items)
        for at in np.flatnonzero(codes < 0)[:1]:
            raise Refusal(
                422,
                f"there is no item {show(items[at].as_py())}. Check its id, or add its features"
                " with --items.",
            )
        blank, units = np.zeros(len(codes)), self._units
        own = Sequences(np.arange(len(codes) + 1), codes, blank, blank.astype(np.float32))
        index = self._approximate if units is self._keys else None
        return Search(units[codes], units, own, self.counts, False, None, index)

    @cached_property
    def _units(self) -> Tensor:
        """The keys themselves, where the model scores by the cosine."""
        vectors, keys = self.vectors[:CHUNK_ROWS], self._keys[:CHUNK_ROWS]
        same = vectors.shape == keys.shape and torch.allclose(F.normalize(vectors), keys, 0, 1e-6)
        return self._keys if same else F.normalize(self.vectors)


def export_index(model: Runner, folder: Path) -> list[str]:
    """For a large catalogue. Gives what there is to tell."""
    values = len(context_of(model.encoder)[1].items) * model.spec.outputs["vectors"]
    if values < approximate.LARGE:
        return []
    if not find_spec("faiss"):
        return [f"Warning: the catalogue is large, and {EXTRA} Then export again."]
    return [Index(model).export(folder, model.fingerprint)]


def _recall(search: Search, exact: Tensor, index: Approximate) -> float:
    found = replace(search, approximate=index).model(K).ids
    return float((exact[:, :, None] == found[:, None]).any(2).float().mean())


def _once(model: Runner, name: str, make: Callable[[], T]) -> T:
    kept: dict[str, T] = _LEARNT.setdefault(model.module, {})
    return kept[name] if name in kept else kept.setdefault(name, make())


def _catalogue(model: Runner, changed: bool) -> _Catalogue:
    """`changed` says whether rows were given for the items' table."""

    def computed(encoder: Encoder) -> _Catalogue:
        module: Any = model.module
        ids = context_of(encoder)[1].items.texts
        vectors = torch.empty(len(ids), model.spec.outputs["vectors"])
        for start in range(0, len(ids), 4 * CHUNK_ROWS):
            rows = slice(start, start + 4 * CHUNK_ROWS)
            (vectors[rows],) = model.outputs(describe_ids(encoder, "items", ids[rows]))
        vectors = vectors.to(model.device)
        return _Catalogue(model.shared(vectors), model.shared(module.keys(vectors)))

    def indexed() -> _Catalogue:
        folder = model.folder if model.device.type == "cpu" else None  # A card is quick anyway.
        index = Approximate.load(folder, model.fingerprint)
        return computed(model.stored_encoder)._replace(approximate=index)

    stored = _once(model, "catalogue", indexed)
    if not changed or torch.equal((new := computed(model.encoder)).vectors, stored.vectors):
        return stored
    index = stored.approximate
    return new._replace(approximate=index and index.updated(stored.keys, new.keys))
