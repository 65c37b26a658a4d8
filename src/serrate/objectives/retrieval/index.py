"""A stored recommender, ready to answer: every item's vector, the histories, and the filters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.data.events.timeline import Ids, values_of_ids
from serrate.data.values.cells import BadCell, number_of, show, text_of
from serrate.data.values.columns import Floats, is_list
from serrate.data.values.keys import Keys, Longs
from serrate.objectives.retrieval.neighbours import Counts
from serrate.objectives.retrieval.search import Search, queries_of
from serrate.objectives.retrieval.sequences import (
    Mask,
    Sequences,
    context_of,
    describe_ids,
    describe_users,
)
from serrate.objectives.retrieval.spec import RetrieverSpec
from serrate.objectives.routes import Refusal, Runner
from serrate.ops.search import TopK

MAX_K = 10_000

_SPARE = 4  # How many times k items are fetched at once, when a cap may turn some away.
_TRUTHS = {"true": "1", "false": "0", "1": "true", "0": "false"}
_INDEXES = WeakKeyDictionary[Runner, "Index"]()


class Cells(NamedTuple):
    """A column of the items' table. Item `i` has the `keys` in `offsets[i]:offsets[i + 1]`."""

    offsets: Longs
    keys: Keys
    numeric: bool

    def holding(self, keys: Any) -> Mask:
        found = np.append(0, np.isin(self.keys, np.array(keys, np.uint64)).cumsum())
        return np.diff(found[self.offsets]) > 0


@dataclass(frozen=True)
class Filters:
    k: int
    allowed: Tensor | None = None
    caps: Sequence[tuple[Cells, int]] = field(default_factory=list)


def texts_of(values: Sequence[Any]) -> pa.Array:
    try:
        return pa.array([text_of(value) for value in values], pa.large_string())
    except (BadCell, UnicodeError) as error:
        raise Refusal(422, f"an id or a value cannot be read: {error}.") from None


def find(ids: Ids, texts: pa.Array) -> Longs:
    return ids.find(values_of_ids(texts).keys)


def as_written(ids: Ids, texts: pa.Array) -> pa.Array:
    """With the type of the column that the ids came from, if they can have it."""
    try:
        numeric = ids.type.startswith(("int", "uint", "double", "float"))
        return texts.cast(ids.type if numeric else pa.string())
    except pa.ArrowInvalid:
        return texts.cast(pa.string())


class Index:
    """Of one version of a model. It never changes, so threads may share it."""

    @staticmethod
    def of(model: Runner) -> "Index":
        return _INDEXES.get(model) or _INDEXES.setdefault(model, Index(model))

    def __init__(self, model: Runner) -> None:
        assert isinstance(model.spec, RetrieverSpec)
        self.spec, self.encoder = model.spec, model.encoder
        self._module: Any = model.module
        self.context, stored = context_of(model.encoder)
        self.users, self.items, self._events = (
            stored.timeline.ids,
            stored.items,
            Sequences.of(stored),
        )
        (vectors,) = model.outputs(describe_ids(model.encoder, "items", self.items.texts))
        self._vectors = vectors.to(model.device)
        self._keys = self._module.keys(self._vectors)
        learnt = context_of(model.stored_encoder)[1]
        events = self._events if learnt is stored else Sequences.of(learnt)
        self.counts = Counts(events, len(self.items), bool(self.context.clock), self.spec.repeats)
        self._columns: dict[str, Cells] = {}

    def histories(self, users: pa.Array) -> Sequences:
        """All the stored events of these users. A request's time never removes one."""
        return self._events.take(find(self.users, users))

    @torch.no_grad()
    def search(self, users: pa.Array, history: Sequences, times: Floats, seen: bool) -> Search:
        window, known = history.last(self.spec.max_length), describe_users(self.encoder, users)
        queries = queries_of(self._module, self._vectors, window, times, known)
        return Search(queries, self._keys, history, self.counts, seen)

    def recommend(self, search: Search, filters: Filters) -> TopK:
        return _filtered(search, self.spec.blend or 0.0, filters)

    def similar(self, items: pa.Array, filters: Filters) -> TopK:
        """By the cosine of the items' vectors. None is similar to itself."""
        codes = find(self.items, items)
        for at in np.flatnonzero(codes < 0)[:1]:
            raise Refusal(
                422,
                f"there is no item {show(items[at].as_py())}. Check its id, or add its features"
                " with --items.",
            )
        blank = np.zeros(len(codes))
        own = Sequences(np.arange(len(codes) + 1), codes, blank, blank.astype(np.float32))
        units = self._units
        return _filtered(Search(units[codes], units, own, self.counts, False), 0.0, filters)

    def filters(
        self,
        k: Any,
        only: pa.Array | None,
        exclude: pa.Array | None,
        where: Mapping[str, Any],
        max_per: Mapping[str, Any],
    ) -> Filters:
        """Ids that the catalogue lacks match nothing. A list in `where` means any of its values."""
        _require_count("k", k)
        if k > MAX_K:
            raise Refusal(413, f"k is {k}, and the limit is {MAX_K:,}. Ask for fewer items.")
        masks = [self._holding(name, values) for name, values in where.items()]
        for ids, wanted in ((only, True), (exclude, False)):
            if ids is not None:
                masks.append(np.full(len(self.items), not wanted))
                masks[-1][(codes := find(self.items, ids))[codes >= 0]] = wanted
        for name, most in max_per.items():
            _require_count(f"the cap on {name!r}", most)
        caps = [(self._cells(name), most) for name, most in max_per.items()]
        allowed = torch.from_numpy(np.logical_and.reduce(masks)) if masks else None
        return Filters(min(int(k), len(self.items)), allowed, caps)

    @cached_property
    def _units(self) -> Tensor:
        return F.normalize(self._vectors, dim=1)

    def _holding(self, name: str, values: Any) -> Mask:
        cells = self._cells(name)
        texts = texts_of(values if isinstance(values, list | tuple) else [values]).to_pylist()
        if not cells.numeric:
            texts += [_TRUTHS[text.lower()] for text in texts if text.lower() in _TRUTHS]
            return cells.holding(values_of_ids(texts_of(texts)).keys)
        try:
            numbers = [
                number_of(t if t.lower() not in ("true", "false") else t.lower() == "true")
                for t in texts
            ]
        except BadCell as error:
            raise Refusal(422, f"the column {name!r} holds numbers, but {error}.") from None
        return cells.holding(values_of_ids(pa.array(numbers, pa.float64())).keys)

    def _cells(self, name: str) -> Cells:
        if name in self._columns:
            return self._columns[name]
        table = self.context.tables.get("items")
        usable = {
            table.written[joined]: column
            for joined, column in (table.columns.items() if table else ())
            if table and not pa.types.is_fixed_size_list(column.type)
        }
        if not table or name not in usable:
            fix = f"Choose from {', '.join(usable)}, or add it" if usable else "Give a table"
            raise Refusal(422, f"the items have no column {show(name)}. {fix} with --items.")
        places = table.find(self.items.keys(), np.full(len(self.items), np.nan))
        column = usable[name].take(pa.array(places, mask=places < 0))
        lengths = np.ones(len(column), np.int64)
        if is_list(column.type):
            lengths, column = column.value_lengths().fill_null(0).to_numpy(), column.flatten()
        keys, numeric = values_of_ids(column).keys, pa.types.is_floating(column.type)
        return self._columns.setdefault(name, Cells(np.append(0, lengths.cumsum()), keys, numeric))


def _require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise Refusal(422, f"{name} is {show(value)}. Give a whole number of 1 or more.")


def _filtered(search: Search, blend: float, filters: Filters) -> TopK:
    k, search = filters.k, replace(search, allowed=filters.allowed)
    found = search.blended(search.model(k * _SPARE if filters.caps else k), blend)
    if not filters.caps:
        return found
    lists = TopK(torch.full((len(found.ids), k), -torch.inf), torch.full((len(found.ids), k), -1))
    for row, candidates in enumerate(zip(*found, strict=True)):
        history = search.history.take(np.array([row]))
        own = replace(search, queries=search.queries[row : row + 1], history=history)
        for place, (score, item) in enumerate(_capped(own, blend, filters, TopK(*candidates))):
            lists.scores[row, place], lists.ids[row, place] = score, item
    return lists


def _capped(search: Search, blend: float, filters: Filters, found: TopK) -> list[tuple[float, int]]:
    """One user's best items that the caps admit. An item with no value is under no cap."""
    listed, tallies = list[tuple[float, int]](), [Counter[int]() for _ in filters.caps]
    while True:
        for score, item in zip(found.scores.tolist(), found.ids.tolist(), strict=True):
            if item < 0 or len(listed) == filters.k:
                return listed
            own = [
                (tally, key, most)
                for tally, ((offsets, keys, _), most) in zip(tallies, filters.caps, strict=True)
                for key in set(keys[offsets[item] : offsets[item + 1]].tolist()) - {0}
            ]
            if all(tally[key] < most for tally, key, most in own):
                listed.append((score, item))
                for tally, key, _ in own:
                    tally[key] += 1
        # Search again, among the items that can still be listed.
        allowed = np.ones(len(search.keys), np.bool_)
        allowed[[item for _, item in listed]] = False
        for tally, (cells, most) in zip(tallies, filters.caps, strict=True):
            allowed &= ~cells.holding([key for key, count in tally.items() if count == most])
        allowed &= True if filters.allowed is None else filters.allowed.numpy()
        search = replace(search, allowed=torch.from_numpy(allowed))
        scores, ids = search.blended(search.model(len(found.ids)), blend)
        found = TopK(scores[0], ids[0])
