"""The defaults that prepare a ranker for new ids, from how often the held-out rows have them.

Two things go wrong with a new user or item. Its row, the unknown one, was hardly trained: so some
training rows are masked. And columns that go with the id, such as a user's age and occupation or
the hour of their one visit, are learnt by heart: their rows are many, but their evidence is that of
a few users. So those that show no effect across ids are held back.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from serrate.data.cache.dataset import Dataset
from serrate.data.cache.masking import with_unknown_rows
from serrate.data.encoder import Encoder
from serrate.data.features.feature import ScalarFeature
from serrate.data.features.vocabulary import RESERVED
from serrate.data.summary import unknown_rates
from serrate.data.values.columns import Floats
from serrate.data.values.keys import Longs

_SAMPLED_ROWS = 50_000
_ID_ROWS = 50  # A category with so many values will meet new ones.
_LEAST_ROWS, _MOST_MASKED = 500, 0.1  # An epoch needs the first to train an unknown row.
_COLD = 0.05  # The share of rows with a new id from which its columns are tested.
_SIGHTINGS = 5  # of each id in the sample, on average, without which that test is blind
_PARTNERS = 16
_PENALTY = 15  # times the usual one, for each row that a new id has
_SWAPPED, _SWAPPED_COUNTS = 0.85, 0.3


def cold_start_defaults(
    train: Dataset, valid: Dataset | None, table_decay: float | None
) -> dict[str, Any]:
    """A recipe's `masks` and `metric`, and the tables that take a multiple of `table_decay`."""
    encoder, sample = train.encoder, _Sample(train)
    seen = encoder.schema.unknown_rates
    later = unknown_rates(encoder, valid.sample(_SAMPLED_ROWS)[0]) if valid else seen
    least = min(_LEAST_ROWS / len(train), 0.01)
    sizes = {name: table.rows for table in encoder.tables for name in table.features}
    keys = encoder.context.keys if encoder.context else {}
    rows = {name: sizes[name] for name in with_unknown_rows(encoder)}
    names = sorted(rows, key=lambda name: (name not in keys.values(), -rows[name]))

    masks: list[dict[str, Any]] = []
    idle, factor = set[str](), 0.0
    while names:
        name = names.pop(0)
        # Even of rows held out at random, more are unknown: ids seen twice in all, as well as once.
        excess = later[name] - 3 * seen[name]
        is_id = name in keys.values() or rows[name] >= _ID_ROWS
        rate = min(excess, _MOST_MASKED) if excess >= 0.01 else 0
        rate = max(rate, least - seen[name]) if is_id else rate
        if not (is_id or rate):
            continue
        following = sample.following(name)
        # As a title is to a film: new when the id is, and with nothing more to tell.
        twins = [n for n in names if following.get(n, 0) > 0.9 and name in sample.following(n)]
        names = [other for other in names if other not in twins]
        masks += [{"rate": rate, "unknown": [name, *twins]}] * (rate > 0)
        idle.update(twins)
        if cold := excess >= _COLD and sample.sightings(name) >= _SIGHTINGS:
            idle.update(other for other in following if not sample.tells(other, name, following))
            factor = max(factor, _PENALTY * excess * len(train) / rows[name])
        if name == keys.get("user"):
            masks += _history_masks(encoder, [name, *twins], 2 * max(rate, least), cold)
    masks += [{"rate": 2 * least, "missing": group} for group in _optional(encoder) if group]

    idle = idle - set(keys.values()) if factor else set()
    if numbers := [name for name in sample.numbers if name in idle]:
        masks.append({"rate": _SWAPPED, "swapped": numbers})
    decay = {"weight_decay": float(f"{factor * (table_decay or 0):.3g}")}
    held = [t.name for t in encoder.tables if table_decay and idle.issuperset(t.features)]
    for mask in masks:
        mask["rate"] = float(f"{mask['rate']:.2g}")
    training: dict[str, Any] = {"masks": masks}
    if factor and all(label.kind == "binary" for label in encoder.labels):
        training["metric"] = "auc"  # The loss would pick the epoch that shares a few ids' leaning.
    return {"training": training} | ({"tables": dict.fromkeys(held, decay)} if held else {})


def _history_masks(
    encoder: Encoder, user: list[str], rate: float, cold: bool
) -> Iterator[dict[str, Any]]:
    """A new user may come with no history. And a high count names one of a few keen users."""
    derived = encoder.context.derived if encoder.context else []
    history = [feature.name for feature in encoder.schema.features if feature.name in derived]
    if counts := [name for name in history if cold and name.endswith(".count")]:
        yield {"rate": _SWAPPED_COUNTS, "swapped": counts}
    if history:
        yield {"rate": rate, "unknown": user, "missing": history}


def _optional(encoder: Encoder) -> Iterator[list[str]]:
    """The features of each side table, which may have no row for an id, and those of the time."""
    if context := encoder.context:
        clock = [context.clock.column] if context.clock else []
        for columns in (*(table.columns for table in context.tables.values()), clock):
            yield [f.name for f in encoder.schema.features if f.main_column() in columns]


class _Sample:
    """Random training rows: their labels, and the features with one value a row, as integers."""

    def __init__(self, train: Dataset) -> None:
        encoder, size = train.encoder, min(len(train), _SAMPLED_ROWS)
        arrays, targets = train.take(np.random.default_rng(0).choice(len(train), size, False))
        self.labels = [y - np.nanmean(y) for y in targets.labels.T if not np.isnan(y).all()]
        singles = [feature.name for feature in encoder.sparse if feature.kind != "list"]
        self.values = dict(
            zip(singles, arrays.values[: len(singles) * size].reshape(-1, size), strict=True)
        )
        self.numbers = [f.name for f in encoder.schema.of(ScalarFeature) if f.dense()]
        for name in self.numbers:
            numbers = arrays.dense[:, encoder.dense_names.index(name)]
            self.values[name] = np.searchsorted(np.linspace(-1.2, 1.2, 7), numbers)

    def sightings(self, name: str) -> float:
        known = self.values[name][self.values[name] >= RESERVED]
        return len(known) / max(len(np.unique(known)), 1)

    def following(self, name: str) -> dict[str, float]:
        """The features in which two rows of one id mostly agree, with Cohen's kappa for each."""
        ids = self.values[name]
        order = np.argsort(ids, kind="stable")
        pairs = np.flatnonzero((np.diff(ids[order]) == 0) & (ids[order[1:]] >= RESERVED))
        first, second, found = order[pairs], order[pairs + 1], {}
        for other, values in self.values.items() if len(pairs) >= 100 else ():
            by_chance = np.mean(values[1:] != values[:-1])
            differing = np.mean(values[first] != values[second])
            if other != name and differing < by_chance / 2:
                found[other] = float(1 - differing / by_chance)
        return found

    def tells(self, feature: str, name: str, following: Mapping[str, float]) -> bool:
        """Whether different ids show one effect of it: alone, or beside a feature that varies."""
        ids, own = self.values[name], self.values[feature]
        varying = [v for other, v in self.values.items() if other not in (name, *following)]
        known = ids >= RESERVED
        for partner in (np.zeros_like(ids), *varying[:_PARTNERS]):
            levels = _codes(partner[known], 0)
            cells = _codes(own[known], levels)
            parts = _codes(ids[known], cells)
            for labels in self.labels:
                labels = np.nan_to_num(labels[known])
                residuals = labels - (np.bincount(levels, labels) / np.bincount(levels))[levels]
                if _agree(residuals, cells, parts):
                    return True
        return False


def _codes(first: Longs, second: Longs | int) -> Longs:
    """Numbers the distinct pairs from 0. `second` is below the sample's size."""
    return np.unique(first % 2**40 * _SAMPLED_ROWS + second, return_inverse=True)[1]


def _agree(residuals: Floats, cells: Longs, parts: Longs) -> bool:
    """Whether the parts of each cell lean one way, well beyond chance.

    If they are independent, a cell's squared sum is on average the sum of their squared sums.
    """
    cell_of = np.zeros(parts.max() + 1, np.int64)
    cell_of[parts] = cells
    noise = np.bincount(cell_of, np.bincount(parts, residuals) ** 2)
    spread = np.sqrt(2 * np.sum(noise**2))
    return bool(np.sum(np.bincount(cells, residuals) ** 2) > 1.2 * noise.sum() + 3 * spread)
