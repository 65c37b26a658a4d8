"""From what staging counted to an encoder, and from the staged codes to the datasets."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from serrate.data.arrays import Bags
from serrate.data.chunks import in_order
from serrate.data.dataset import DatasetWriter, pack
from serrate.data.encoder import Encoder
from serrate.data.integers import FEW_VALUES
from serrate.data.keys import Texts
from serrate.data.roles import Plan
from serrate.data.scaling import PART_VALUES, Singles, fit_edges, fit_scaling
from serrate.data.schema import Category, List, Number
from serrate.data.staging import Mask, Stage, Staged
from serrate.data.vocabulary import MISSING, UNKNOWN, Ints
from serrate.errors import SerrateError

SPLITS = ("train", "valid")

Counts = Counter[tuple[str, str, str]]  # By split, feature, and "values", "unknown" or "missing".


class Fit:
    """An encoder fitted to a stage's training rows. Features that tell nothing join the plan's
    `left_out`. If `extending`, the plan's schema is fitted already, and only vocabularies grow."""

    def __init__(self, plan: Plan, stage: Stage, extending: bool) -> None:
        self._plan, self._stage = plan, stage
        draft = plan.schema
        self._categories = [at for at, c in enumerate(draft.categories) if self._keeps(c)]
        self._lists = [at for at, feature in enumerate(draft.lists) if self._keeps(feature)]
        self._numbers = [at for at in range(len(draft.numbers)) if self._keeps_number(at)]
        schema = replace(
            draft,
            categories=[draft.categories[at] for at in self._categories],
            lists=[draft.lists[at] for at in self._lists],
            numbers=[draft.numbers[at] for at in self._numbers],
        )
        for number in schema.numbers:  # A timestamp is in use if any of its parts is.
            plan.left_out.pop(number.column, None)
        if not schema.inputs():
            reasons = "; ".join(f"{name!r}: {reason}" for name, reason in plan.left_out.items())
            raise SerrateError(
                f"No column is left to learn from ({reasons}). Add rows or columns, or keep a"
                " column with --categorical or --numeric."
            )
        if not extending:
            sample = stage.sample.sample()
            for at in self._numbers:
                self._fit_number(draft.numbers[at], sample[at], bool(stage.has_gaps[at]))
            for at in self._lists:
                draft.lists[at].mean_length = float(stage.items[at] / stage.rows)
            for label, (mean, square) in zip(
                schema.labels, stage.label_sums.T / stage.rows, strict=True
            ):
                label.mean, label.std = (
                    float(np.float32(mean)),
                    float(np.float32(max(square - mean**2, 0) ** 0.5)),
                )

        used = {c.table for c in schema.categories} | {feature.table for feature in schema.lists}
        schema.vocabularies = [v for v in draft.vocabularies if v.table in used]
        texts: dict[str, Texts] = {}
        self._rows: dict[str, Ints] = {}
        for v in schema.vocabularies:
            if not v.hash:
                tally = stage.tallies.pop(v.table)
                texts[v.table], self._rows[v.table] = tally.select(v.min_count, v.max_values)
        stage.tallies.clear()
        self.encoder = Encoder(schema, texts)

    def write(self, folder: Path) -> tuple[dict[str, int], Counts]:
        """Write both datasets. Gives their rows, and how many values were unknown or missing."""
        writers = [DatasetWriter(folder, split, len(self._lists)) for split in SPLITS]
        counts = Counts()
        for parts, found in in_order(partial(self._encode, part) for part in self._stage.replay()):
            counts += found
            for writer, part in zip(writers, parts, strict=True):
                writer.write(*part)
        return {split: writer.rows for split, writer in zip(SPLITS, writers, strict=True)}, counts

    def _keeps(self, feature: Category | List) -> bool:
        stage = self._stage
        if feature.name in self._plan.required:
            return True
        counts = stage.tallies[feature.table].counts()[1]
        values, filled = np.count_nonzero(counts), counts.sum()
        if not values:
            reason = "always empty"
        elif values == 1 and filled == stage.rows:
            reason = "constant"
        elif feature.name in stage.row_ids or values == filled == stage.rows:
            reason = "a row id: no value occurs twice"
        else:
            return True
        self._plan.left_out[feature.name] = reason
        return False

    def _keeps_number(self, at: int) -> bool:
        stage, number = self._stage, self._plan.schema.numbers[at]
        empty = np.isnan(stage.lowest[at])
        varies = not empty and (stage.lowest[at] < stage.highest[at] or stage.has_gaps[at])
        if varies or number.name in self._plan.required:
            return True
        self._plan.left_out[number.column] = "always empty" if empty else "constant"
        return False

    def _fit_number(self, number: Number, sample: Singles, has_gaps: bool) -> None:
        fit_scaling(number, sample)
        buckets, rows = self._plan.buckets[number.name], self._stage.rows
        crossed = any(number.name in cross.features for cross in self._plan.schema.crosses)
        if number.part in PART_VALUES:
            number.edges = [float(value) for value in PART_VALUES[number.part][1:]]
        elif buckets is None or (buckets == 0 and crossed):
            few = len(np.unique(sample)) <= min(FEW_VALUES, rows // 20)
            number.edges = fit_edges(
                sample, FEW_VALUES if few else int(np.clip(rows**0.5 / 10, 4, 64))
            )
        elif buckets:
            number.edges = fit_edges(sample, buckets)
        elif not has_gaps:  # With gaps, a table with one bucket tells missing from average.
            number.table = None

    def _encode(self, staged: Staged) -> tuple[list[tuple[Ints, list[Bags]]], Counts]:
        schema = self.encoder.schema
        codes = staged.codes[self._categories]
        for row, category in zip(codes, schema.categories, strict=True):
            row[:] = self._map(category.table, row)
        numbers = staged.numbers[self._numbers]
        lines = pack(*self.encoder.complete(codes, numbers), staged.targets)
        lists = [staged.lists[at] for at in self._lists]
        lists = [
            b._replace(ids=self._map(f.table, b.ids))
            for f, b in zip(schema.lists, lists, strict=True)
        ]

        parts, counts = [], Counts()
        for split, chosen in zip(SPLITS, (~staged.held, staged.held), strict=True):
            bags = [_select(one, chosen) for one in lists]
            parts.append((lines.compress(chosen, axis=0), bags))
            for category, row in zip(schema.categories, codes, strict=True):
                counts[split, category.name, "values"] += np.count_nonzero(chosen)
                counts[split, category.name, "unknown"] += np.count_nonzero(
                    (row == UNKNOWN) & chosen
                )
                counts[split, category.name, "missing"] += np.count_nonzero(
                    (row == MISSING) & chosen
                )
            for number, row in zip(schema.numbers, numbers, strict=True):
                counts[split, number.name, "missing"] += np.count_nonzero(np.isnan(row) & chosen)
            for feature, one in zip(schema.lists, bags, strict=True):
                counts[split, feature.name, "values"] += len(one.ids)
                counts[split, feature.name, "unknown"] += np.count_nonzero(one.ids == UNKNOWN)
                counts[split, feature.name, "missing"] += np.count_nonzero(one.lengths == 0)
        return parts, counts

    def _map(self, table: str, codes: np.ndarray) -> np.ndarray:
        return self._rows[table].take(codes) if table in self._rows else codes


def _select(bags: Bags, rows: Mask) -> Bags:
    items = np.repeat(rows, bags.lengths)
    weights = None if bags.weights is None else bags.weights[items]
    return Bags(bags.ids[items], bags.lengths[rows], weights)
