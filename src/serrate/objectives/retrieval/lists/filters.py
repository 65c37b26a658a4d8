"""Which items may be listed, and how many of them for each value of a column."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from serrate.data.events.tables import SideTable
from serrate.data.events.timeline import Ids, values_of_ids
from serrate.data.values.cells import BadCell, number_of, show, text_of
from serrate.data.values.chunks import find_column
from serrate.data.values.columns import is_list, is_text
from serrate.data.values.keys import Keys, Longs
from serrate.objectives.retrieval.lists.blend import Blend
from serrate.objectives.retrieval.lists.search import Search
from serrate.objectives.retrieval.sequences import Mask
from serrate.objectives.routes import Refusal
from serrate.ops.search import TopK

MAX_K = 10_000

Listed = list[tuple[float, int]]  # scores and items

_SPARE = 4  # How many times k items are fetched at once, when a cap may turn some away.
_TRUTHS = {"true": "1", "false": "0", "1": "true", "0": "false"}


def texts_of(values: Iterable[Any]) -> pa.Array:
    try:
        return pa.array([text_of(value) for value in values], pa.large_string())
    except (BadCell, UnicodeError) as error:
        raise Refusal(422, f"an id or a value cannot be read: {error}.") from None


def find(ids: Ids, texts: pa.Array) -> Longs:
    return ids.find(values_of_ids(texts).keys)


def checked_count(name: str, value: Any, most: float = MAX_K) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise Refusal(422, f"{name} is {show(value)}. Give a whole number of 1 or more.")
    if value > most:
        raise Refusal(413, f"{name} is {show(value)}, and the limit is {most:,}. Ask for fewer.")
    return int(value)


class Cells(NamedTuple):
    """A column of the items' table. Item `i` has the `keys` in `offsets[i]:offsets[i + 1]`."""

    offsets: Longs
    keys: Keys
    owners: Longs | None  # The item of each key, if they have lists.
    numeric: bool

    def of(self, item: int) -> set[int]:
        return set(self.keys[self.offsets[item] : self.offsets[item + 1]].tolist()) - {0}

    def holding(self, keys: Any) -> Mask:
        found = np.isin(self.keys, np.array(keys, np.uint64), kind="sort")
        if self.owners is None:
            return found
        holding = np.zeros(len(self.offsets) - 1, np.bool_)
        holding[self.owners[found]] = True
        return holding


@dataclass(frozen=True)
class Filters:
    k: int
    allowed: Tensor
    caps: Sequence[tuple[Cells, int]] = field(default_factory=list)

    def lists(self, search: Search, blend: Blend | None) -> TopK:
        search = replace(search, allowed=self.allowed)
        found = search.blended(search.model(self.k * _SPARE if self.caps else self.k), blend)
        if not self.caps:
            return found
        rows = enumerate(zip(*found, strict=True))
        return self._stack([self._capped(search.row(at), blend, _listed(*own)) for at, own in rows])

    def reranked(
        self, search: Search, blend: Blend | None, candidates: int, rescore: Callable[[TopK], TopK]
    ) -> TopK:
        """Under caps, the first stage's own list joins the candidates, lest too few be admitted."""
        found = Filters(max(candidates, self.k), self.allowed).lists(search, blend)
        if not self.caps:
            return TopK(*(part[:, : self.k] for part in rescore(found)))
        scores, firsts = self.lists(search, blend)
        more = firsts.clone()
        for own, others in zip(more, found.ids, strict=True):
            own[torch.isin(own, others)] = -1
        found = rescore(TopK(torch.cat([found.scores, scores], 1), torch.cat([found.ids, more], 1)))
        lists = []
        for scores, ids, first in zip(*found, firsts, strict=True):
            kept = torch.isin(ids, first)
            options = self._admitted(_listed(scores, ids))[0], _listed(scores[kept], ids[kept])
            lists.append(max(options, key=len))
        return self._stack(lists)

    def _capped(self, search: Search, blend: Blend | None, found: Listed) -> Listed:
        """One user's best items that the caps admit."""
        listed, tallies = self._admitted(found)
        while len(listed) < self.k and len(found) == self.k * _SPARE:
            # Search again, among the items that can still be listed.
            allowed = np.ones(len(search.keys), np.bool_)
            allowed[[item for _, item in listed]] = False
            for tally, (cells, most) in zip(tallies, self.caps, strict=True):
                allowed &= ~cells.holding([key for key, count in tally.items() if count == most])
            allowed &= self.allowed.numpy()
            search = replace(search, allowed=torch.from_numpy(allowed))
            found = _listed(*(part[0] for part in search.blended(search.model(len(found)), blend)))
            listed, tallies = self._admitted(listed + found)
        return listed

    def _admitted(self, found: Listed) -> tuple[Listed, list[Counter[int]]]:
        """With each cap's count of their values. An item with no value is under no cap."""
        listed: Listed = []
        tallies = [Counter[int]() for _ in self.caps]
        for score, item in found:
            own = [(t, c.of(item), most) for t, (c, most) in zip(tallies, self.caps, strict=True)]
            if all(tally[key] < most for tally, keys, most in own for key in keys):
                listed.append((score, item))
                for tally, keys, _ in own:
                    tally.update(keys)
            if len(listed) == self.k:
                break
        return listed, tallies

    def _stack(self, lists: list[Listed]) -> TopK:
        pairs = np.full((len(lists), self.k, 2), (-np.inf, -1))
        for row, listed in zip(pairs, lists, strict=True):
            row[: len(listed)] = np.reshape(listed, (-1, 2))
        scores, ids = torch.from_numpy(pairs).unbind(2)
        return TopK(scores.float(), ids.long())


def _listed(scores: Tensor, ids: Tensor) -> Listed:
    return [pair for pair in zip(scores.tolist(), ids.tolist(), strict=True) if pair[1] >= 0]


class Columns:
    """Those of the items' `table`, in the order of the catalogue. Each is read when first used."""

    def __init__(self, items: Ids, table: SideTable | None) -> None:
        self._items, self._table, self._read = items, table, dict[str, Cells]()
        self._all = np.ones(len(items), np.bool_)

    def filters(
        self,
        k: Any,
        only: pa.Array | None,
        exclude: pa.Array | None,
        where: Mapping[str, Any],
        max_per: Mapping[str, Any],
    ) -> Filters:
        """Ids that the catalogue lacks match nothing. A list in `where` means any of its values."""
        k = min(checked_count("k", k), len(self._items))
        masks = [self._holding(name, values) for name, values in where.items()]
        for ids, wanted in ((only, True), (exclude, False)):
            if ids is not None:
                masks.append(np.full(len(self._items), not wanted))
                masks[-1][(codes := find(self._items, ids))[codes >= 0]] = wanted
        caps = [
            (self._cells(name), checked_count(f"the cap on {name!r}", most, np.inf))
            for name, most in max_per.items()
        ]
        return Filters(k, torch.from_numpy(reduce(np.logical_and, masks or [self._all])), caps)

    def _holding(self, name: str, values: Any) -> Mask:
        cells = self._cells(name)
        texts = texts_of(values if isinstance(values, list | tuple | set) else [values]).to_pylist()
        if not cells.numeric:
            texts += [_TRUTHS[text.lower()] for text in texts if text.lower() in _TRUTHS]
            return cells.holding(values_of_ids(texts_of(texts)).keys)
        try:
            numbers = [
                number_of(t if t.lower() not in ("true", "false") else t.lower() == "true")
                for t in texts
            ]
        except BadCell:
            fix = "Give a number or a list of them; for a range, add a column with --items"
            raise Refusal(422, f"{name!r} holds numbers, not {show(values)}. {fix}.") from None
        return cells.holding(values_of_ids(pa.array(numbers, pa.float64())).keys)

    def _cells(self, name: str) -> Cells:
        table, size = self._table, len(self._items)
        usable = {
            table.written[joined]: column
            for joined, column in (table.columns.items() if table else ())
            if table and not pa.types.is_fixed_size_list(column.type)
        }
        found = find_column(name, names := list(usable))
        if not table or len(found) != 1:
            fix = f"Choose from {', '.join(usable)}, or add it" if usable else "Give a table"
            raise Refusal(422, f"the items have no column {show(name)}. {fix} with --items.")
        if (name := names[found[0]]) in self._read:
            return self._read[name]
        places = table.find(self._items.keys(), np.full(size, np.nan))
        column = usable[name].take(pa.array(places, mask=places < 0))
        lengths, owners = np.ones(size, np.int64), None
        if is_list(column.type):
            lengths, column = column.value_lengths().fill_null(0).to_numpy(), column.flatten()
            owners = np.arange(size).repeat(lengths)
        if is_text(column.type) and pc.any(pc.match_substring(column, ".")).as_py():
            with suppress(pa.ArrowInvalid):  # From a text file: 9.50 is 9.5, but 007 is not 7.
                column = pc.if_else(pc.equal(column, ""), None, column).cast(pa.float64())
        keys, numeric = values_of_ids(column).keys, pa.types.is_floating(column.type)
        cells = Cells(np.append(0, lengths.cumsum()), keys, owners, numeric)
        return self._read.setdefault(name, cells)
