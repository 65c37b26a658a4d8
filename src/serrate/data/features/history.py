"""Histories: a user's earlier items, as a list in the item's own table.

A row holds only a span of the stored events, and the encoder cuts the list from those. So the cache
does not grow with a history's length, and an item earns no table row by standing in one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from serrate.data.features.feature import (
    ArrayFeature,
    Description,
    Feature,
    Observed,
    Record,
    SparseFeature,
)
from serrate.data.features.plan import Plan
from serrate.data.features.vocabulary import Ints
from serrate.data.values.chunks import Chunk


@dataclass
class History(ArrayFeature):
    table: str
    length: int  # The last items are kept.
    positive: bool = False  # Whether only the events with a positive label count.
    mean_length: float = 1.0

    role, section, derived_by = "history", "histories", "history"
    dtype = "int32"

    def parse(self, chunk: Chunk) -> Ints:
        spans = chunk.array(self.name).flatten() if len(chunk) else ()
        return np.asarray(spans, np.int32).reshape(-1, 2)

    def parse_records(self, records: Sequence[Record]) -> Ints:
        return np.array([each[self.name] or (0, 0) for each in records], np.int32).reshape(-1, 2)

    def fit(self, observed: Observed, plan: Plan) -> None:
        self.mean_length = float(np.diff(observed.sample).clip(0, self.length).mean())

    def sparse(self, earlier: Mapping[str, SparseFeature]) -> SparseFeature:
        shape = True, False, self.mean_length
        return SparseFeature(self.name, self.table, "list", (self.name,), *shape)

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        details = [f"the user's last {self.length} {'positive ' * self.positive}items"]
        return [Description(self.name, self.role, details, self.table, self.name)]
