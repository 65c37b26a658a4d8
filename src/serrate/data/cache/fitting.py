"""From what staging counted to an encoder."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from serrate.data.cache.staging import Stage
from serrate.data.encoder import Encoder
from serrate.data.features.feature import BagFeature, Feature, Lookup, Observed, ScalarFeature
from serrate.data.features.plan import Plan
from serrate.data.features.vocabulary import Tally, Vocabulary
from serrate.data.schema import Schema
from serrate.data.sources.threads import in_order
from serrate.data.values.cells import show
from serrate.data.values.keys import Keys, Texts
from serrate.errors import SerrateError

_COMPARED_VALUES = 500
_RARE_VALUES, _RARE_FOR_EACH_ROW = 1 << 20, 4  # A table keeps the counts of whichever is more.


def fit_encoder(
    plan: Plan, stage: Stage, extending: bool, whole: bool, rare: dict[str, Keys]
) -> Encoder:
    """Fit the training rows. Features that tell nothing join the plan's `left_out`.

    If `extending`, the stage's schema is fitted already, and only vocabularies grow. If `whole`,
    the held-out rows earn further table rows, after the others. `rare` has each table's earlier
    sightings of the values without a row, and is brought up to date.
    """
    schema = _useful_features(plan, stage)
    if not extending:
        _fit_statistics(plan, stage)
    plan.notes += [
        f"{gaps:,.0f} training rows with no label for task {label.name} are left out of that task."
        for label, gaps in zip(schema.labels, stage.rows - stage.label_sums[0], strict=True)
        if gaps
    ]

    held = stage.sightings("valid") if whole else {}

    def select(at: int, vocabulary: Vocabulary) -> tuple[str, Texts]:
        tally = stage.tallies.pop(table := vocabulary.table)
        older = [tally.recall(rare[table])] if table in rare else []
        texts, rows = tally.select(vocabulary.min_count, vocabulary.max_values)
        stage.writer.write_map(at, rows)
        if whole:
            tally.add_sightings(held.pop(table))
            texts, rows = tally.select(vocabulary.min_count, vocabulary.max_values)
            stage.writer.write_map(at, rows, "whole")
        room = max(_RARE_VALUES, _RARE_FOR_EACH_ROW * len(texts.offsets))
        rare[table] = np.concatenate([tally.unplaced(), *older])[:room].copy()
        return table, texts

    for at, v in enumerate(schema.vocabularies):
        if v.hash and v.coded:
            stage.writer.write_map(at, stage.tallies.pop(v.table).hashed(v.hash))
    counted = {at: v for at, v in enumerate(schema.vocabularies) if not v.hash}
    for vocabulary in counted.values():
        plan.notes += _look_alikes(vocabulary.table, stage.tallies[vocabulary.table])
    return Encoder(schema, dict(in_order(partial(select, *one) for one in counted.items())))


def _useful_features(plan: Plan, stage: Stage) -> Schema:
    faults = [(f, fault) for f, fault in _faults(stage) if f.name not in plan.required]
    dropped = {feature.name for feature, _ in faults}
    kept = [feature for feature in stage.schema.features if feature.name not in dropped]
    schema = replace(stage.schema, features=kept)
    inputs = schema.inputs()
    for feature, fault in faults:  # A column is in use if any of its features is.
        if (name := feature.main_column()) not in inputs:
            plan.left_out[name] = fault
            said = f"{name!r} is read as {feature.role}, but"
            plan.notes[:] = (note.replace(said, f"{name!r} is left out. It") for note in plan.notes)
    if not inputs:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in plan.left_out.items())
        raise SerrateError(
            f"No column is left to learn from ({reasons}). Add rows or columns, or keep a"
            " column with --categorical or --numeric."
        )
    schema.optional = [name for name in schema.optional if name in inputs]
    used = {feature.table for feature in schema.of(Lookup)}
    schema.vocabularies = [v for v in schema.vocabularies if v.table in used]
    return schema


def _faults(stage: Stage) -> Iterator[tuple[Feature, str]]:
    """Each feature that tells nothing, and why. A hashed one is not counted, so it is kept."""
    for lookup in (f for f in stage.schema.of(Lookup) if f.table in stage.tallies):
        values, filled = stage.tallies[lookup.table].totals()
        if values == 1 and filled == stage.rows:
            yield lookup, "constant"
        elif lookup.name in stage.row_ids or values == filled == stage.rows:
            yield lookup, "a row id: no value occurs twice"
        elif not values:
            yield lookup, "always empty"
    for at, scalar in enumerate(stage.schema.of(ScalarFeature)):
        if np.isnan(stage.lowest[at]):
            yield scalar, "always empty"
        elif stage.lowest[at] == stage.highest[at] and not stage.has_gaps[at]:
            yield scalar, "constant"


def _fit_statistics(plan: Plan, stage: Stage) -> None:
    schema, (numbers, arrays) = stage.schema, stage.writer.sample()
    observed = {feature.name: Observed(stage.rows) for feature in schema.features}
    for at, scalar in enumerate(schema.of(ScalarFeature)):
        observed[scalar.name] = Observed(stage.rows, 0, numbers[at], bool(stage.has_gaps[at]))
    for at, bag in enumerate(schema.of(BagFeature)):
        observed[bag.name].items = int(stage.items[at])
    for name, sample in arrays.items():
        observed[name].sample = sample
    for feature in schema.features:
        feature.fit(observed[feature.name], plan)
    for label, sums in zip(schema.labels, stage.label_sums.T, strict=True):
        label.fit(sums)


def _look_alikes(table: str, tally: Tally) -> list[str]:
    """Values are kept as written. In a short list of words, two spellings of one are a slip."""
    if tally.size > _COMPARED_VALUES:
        return []
    spelled: dict[str, str] = {}
    for text in sorted(tally.texts(1 + np.arange(tally.size)).cells().to_arrow().to_pylist()):
        word = re.sub(r"[\s.'\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
        if len(word) > 2 and not re.search(r"\d", word) and spelled.setdefault(word, text) != text:
            return [
                f"Warning: {table!r} has both {show(spelled[word])} and {show(text)}, which count"
                " as different values. If they are one, spell them alike."
            ]
    return []
