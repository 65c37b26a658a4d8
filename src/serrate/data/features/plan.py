"""The user's wishes and the choices made so far, which a kind consults as it plans and fits."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from serrate.data.features.sample import Guess, Sample
from serrate.data.values.chunks import find_column, locate
from serrate.errors import SerrateError

Settings = Mapping[str, Any]  # The keys that are set in one section of a recipe.


@dataclass
class Plan:
    columns: list[str]
    title: str  # What messages call the data.
    data: Settings = field(default_factory=dict)  # The `[data]` section.
    settings: dict[str, Settings] = field(default_factory=dict)  # The `[features.NAME]` sections.
    required: set[str] = field(default_factory=set)  # Features kept even if they tell nothing.
    needed_ids: set[str] = field(default_factory=set)  # Features whose ids others are made from.
    left_out: dict[str, str] = field(default_factory=dict)  # Columns, with the reason.
    notes: list[str] = field(default_factory=list)
    # The columns whose roles rest on their first rows alone, with those rows.
    guessed: dict[str, tuple[Sample, Guess]] = field(default_factory=dict)
    sources: Sequence[Any] = ()  # Where the rest of those columns lie.
    _tables: dict[tuple[str, str], str] = field(default_factory=dict)

    def column(self, name: str) -> str:
        """A column's name as the data spells it."""
        return self.columns[locate([name], self.columns, self.title)[name]]

    def table(self, purpose: str, owner: str) -> str:
        """A table's name goes into state_dict keys and file names, so it is one plain word."""
        if (purpose, owner) not in self._tables:
            name = re.sub(r"\W", "_", owner) or "_"
            while name in self._tables.values() or name == "training":  # Every module sets that.
                name += "_"
            self._tables[purpose, owner] = name
        return self._tables[purpose, owner]

    def vocabulary(self, name: str, settings: Settings) -> str:
        """The table of a column's values: its own, or the one that it is to share."""
        shared = settings.get("table")
        found = find_column(shared, self.columns) if shared else None
        return self.table("values", self.columns[found[0]] if found else shared or name)


def check_keys(name: str, settings: Settings, role: str, keys: Collection[str]) -> None:
    if stray := sorted(set(settings) - {"role", *keys}):
        raise SerrateError(
            f"[features.{name}] sets {stray[0]}, which its role, {role}, does not have (it has"
            f" {', '.join(sorted(keys))}). Remove it, or change the role."
        )
