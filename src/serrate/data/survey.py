"""Roles come from the first rows. This holds them against the whole column.

The pass over the data leaves the evidence at no cost: the cells that a role refused, and the
vocabularies. Only a column that these put in doubt is read again.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.features.feature import Lookup
from serrate.data.features.number import are_versions, may_be_versions
from serrate.data.features.plan import Plan
from serrate.data.features.sample import Guess, Sample, share
from serrate.data.features.vocabulary import Tally
from serrate.data.planning import guess_role
from serrate.data.schema import Schema
from serrate.data.settings import FeatureSettings
from serrate.data.sources import find_jobs
from serrate.data.sources.source import HEAD_ROWS
from serrate.data.values.chunks import CellError, Skipped
from serrate.data.values.columns import as_texts, is_text
from serrate.errors import SerrateError

T = TypeVar("T")
Features = Mapping[str, FeatureSettings]

_MARKS = ".,;|^[{( #~\x02"  # Of fractions and lists.
_ODD_CELLS, _TALLIED = 300, 1000
_LIST_CELLS, _LIST_SHARE = 10, 0.002  # Fewer lists than either are slips.


class _Misled(Exception):
    """The data must be planned and read again, with these settings."""

    def __init__(self, features: Features) -> None:
        self.features = features


def with_true_roles(build: Callable[[Features], T], features: Features) -> T:
    """Call `build`, and again with further roles whenever a check within it finds one wrong."""
    while True:
        try:
            return build(features)
        except _Misled as misled:
            features = {**features, **misled.features}


@contextmanager
def checking_roles(plan: Plan) -> Iterator[None]:
    """A cell that its role refuses may be the role's fault."""
    try:
        yield
    except CellError as error:
        _survey(plan, [error.column])
        raise


def check_roles(schema: Schema, plan: Plan, tallies: Mapping[str, Tally], skipped: Skipped) -> None:
    """After the pass, look into the columns that lost rows, or whose values changed in form."""
    counted = (f for f in schema.of(Lookup) if f.name in plan.guessed and f.table in tallies)
    changed = [f.name for f in counted if _has_changed(*plan.guessed[f.name], tallies[f.table])]
    versions = [name for name, guessed in plan.guessed.items() if _may_turn_out_versions(*guessed)]
    _survey(plan, [*skipped.columns, *changed, *versions])


def _may_turn_out_versions(head: Sample, first: Guess) -> bool:
    """A late 10.10 leaves no evidence, as it is read as 10.1."""
    unsure = first.role == "numeric" and is_text(head.typed.type) and len(head.texts) == HEAD_ROWS
    return unsure and may_be_versions(head.common)


def _survey(plan: Plan, names: Collection[str]) -> None:
    columns = {name: _Column(*plan.guessed[name]) for name in names if name in plan.guessed}
    for job in find_jobs(plan.sources, columns) if columns else ():
        chunk = job()
        for name, column in columns.items():
            column.add(chunk.array(name))
    revised = {
        name: FeatureSettings(role=guess.role, **guess.settings)
        for name, column in columns.items()
        if (guess := column.guess()).role not in (column.first.role, "ignore")
    }
    if revised:
        raise _Misled(revised)


class _Column:
    """Cells from all over a column, and some of those that are unlike its first rows."""

    def __init__(self, head: Sample, first: Guess) -> None:
        self._head, self.first, self._oddity = head, first, _oddity(head)
        self._spread: list[pa.Array] = []
        self._odd: list[pa.Array] = []
        self._step, self._seen = 1, 0
        self._odd_count, self._since_odd = 0, 0

    def add(self, cells: pa.Array) -> None:
        odd = cells = cells.drop_null()
        if not pa.types.is_nested(cells.type):
            odd = cells.filter(pc.match_substring_regex(as_texts(cells), self._oddity))
        if len(odd) and sum(map(len, self._odd)) < _ODD_CELLS:
            self._odd.append(odd.take(np.arange(0, len(odd), len(odd) // _ODD_CELLS + 1)))
        self._since_odd += len(cells) if self._odd_count else len(odd)
        self._odd_count += len(odd)

        # Taken, since a slice would keep its whole chunk.
        self._spread.append(cells.take(np.arange(-self._seen % self._step, len(cells), self._step)))
        self._seen += len(cells)
        while sum(map(len, self._spread)) > 2 * HEAD_ROWS + len(self._spread):
            self._spread = [part.take(np.arange(0, len(part), 2)) for part in self._spread]
            self._step *= 2

    def guess(self) -> Guess:
        """A single item is also a list, so the lists decide, however many single ones there are."""
        if self._odd_count >= max(_LIST_CELLS, _LIST_SHARE * self._since_odd):
            late = _guess(self._head, self._odd)
            if late and late.role == "list":
                return late
        whole = replace(self._head, parts=[*self._spread, *self._odd], target=None)
        guess = guess_role(whole)
        # Numbers with a bad cell stay numbers, even if they are spread like ids.
        numbers = guess.role == "categorical" and whole.numbers is not None
        return self.first if numbers and not are_versions(whole.common) else guess


def _has_changed(head: Sample, first: Guess, tally: Tally) -> bool:
    if head.nested:
        return tally.size > 0 and not any(len(p.flatten()) for p in head.parts if p.type.num_fields)
    if len(head.common) <= 2 < tally.size - 2:  # It began with a placeholder.
        return True
    if first.role == "list":
        return False
    # Values are numbered as they are met, so these cover both the whole and the very end.
    codes = np.arange(1, tally.size + 1, tally.size // _TALLIED + 1)
    codes = np.union1d(codes, np.arange(max(tally.size - _ODD_CELLS, 0), tally.size) + 1)
    texts = tally.texts(codes).cells().to_arrow().cast(pa.binary())
    odd = texts.filter(pc.match_substring_regex(texts, _oddity(head)))
    odd = odd.filter(pc.invert(pc.is_in(odd, head.texts.cast(pa.binary())))) if len(odd) else odd
    late = _guess(head, [odd]) if len(odd) else None
    return late is not None and late.role != first.role


def _oddity(head: Sample) -> str:
    """A pattern for the marks, and perhaps letters, that few of the first cells have."""
    common = [] if head.nested else head.common
    sets = [*(rf"\x{ord(mark):02x}" for mark in _MARKS), "A-Za-z"]
    present = "".join(common)
    rare = [
        s for s in sets if not re.search(f"[{s}]", present) or share(common, f".*[{s}].*") < 0.2
    ]
    zeros = r"|\.\d+0$" * may_be_versions(common)
    return f"[{''.join(rare)}\\x00]{zeros}"


def _guess(head: Sample, parts: list[pa.Array]) -> Guess | None:
    with suppress(SerrateError):  # A few stray dates need not settle their order.
        return guess_role(replace(head, parts=parts, target=None))
    return None
