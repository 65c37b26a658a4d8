"""Crosses: the ids of several features, hashed together into a table of their own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from serrate.data.features.feature import (
    Description,
    Encoding,
    Feature,
    IdFeature,
    ScalarFeature,
    SparseFeature,
)
from serrate.data.features.plan import Plan, check_keys
from serrate.data.features.vocabulary import RESERVED
from serrate.data.values.chunks import locate
from serrate.data.values.keys import mixed
from serrate.errors import SerrateError

_ROWS = 100_000
_JOINED = "categories, numbers and parts of timestamps"


@dataclass
class Cross(Feature):
    table: str
    features: list[str]
    hash: int

    role, section, derived_by = "cross", "crosses", "cross"
    keys = frozenset({"cross", "hash"})

    @classmethod
    def derive(cls, features: Sequence[Feature], plan: Plan) -> Iterator[Self]:
        singles = [f.name for f in features if isinstance(f, IdFeature | ScalarFeature)]
        for name, settings in plan.settings.items():
            if "cross" not in settings:
                continue
            check_keys(name, settings, cls.role, cls.keys)
            if name in [*plan.columns, *singles]:
                raise SerrateError(f"The cross {name!r} has the name of a column. Rename it.")
            where = f"The cross {name!r} joins {_JOINED}, and the data"
            sources = [singles[at] for at in locate(settings["cross"], singles, where).values()]
            plan.required.update(sources)
            plan.needed_ids.update(sources)
            yield cls(name, plan.table("cross", name), sources, settings.get("hash", _ROWS))

    def inputs(self) -> dict[str, str]:
        return {}

    def sparse(self, earlier: Mapping[str, SparseFeature]) -> SparseFeature:
        columns = dict.fromkeys(earlier[name].columns[0] for name in self.features)
        return SparseFeature(self.name, self.table, "cross", tuple(columns))

    def tables(self) -> dict[str, int]:
        return {self.table: self.hash}

    def encode(self, encoding: Encoding) -> None:
        ids, places = encoding.ids, encoding.places
        key = np.zeros(ids.shape[1], np.uint64)
        for name in self.features:
            key = mixed(key + ids[places[name]].astype(np.uint64) + 1)
        ids[places[self.name]] = RESERVED + key % self.hash

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        details = [" x ".join(self.features)]
        return [Description(self.name, self.role, details, self.table, self.name)]
