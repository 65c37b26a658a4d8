"""From what staging counted to an encoder."""

import re
import unicodedata
from dataclasses import replace
from functools import partial

import numpy as np

from serrate.data.cache.staging import Stage
from serrate.data.encoder import Encoder
from serrate.data.features.integers import FEW_VALUES
from serrate.data.features.scaling import PART_VALUES, Singles, fit_edges, fit_scaling
from serrate.data.features.vocabulary import Tally
from serrate.data.planning import Plan
from serrate.data.schema import Category, List, Number, Schema, Vocabulary
from serrate.data.sources.threads import in_order
from serrate.data.values.cells import show
from serrate.data.values.keys import Texts
from serrate.errors import SerrateError

_COMPARED_VALUES = 500


def fit_encoder(plan: Plan, stage: Stage, extending: bool) -> Encoder:
    """Fit the training rows. Features that tell nothing join the plan's `left_out`.

    If `extending`, the plan's schema is fitted already, and only vocabularies grow.
    """
    schema = _useful_features(plan, stage)
    if not extending:
        _fit_statistics(plan, stage)

    def select(at: int, vocabulary: Vocabulary) -> tuple[str, Texts]:
        tally = stage.tallies.pop(vocabulary.table)
        texts, rows = tally.select(vocabulary.min_count, vocabulary.max_values)
        stage.writer.write_map(at, rows)
        return vocabulary.table, texts

    for at, v in enumerate(schema.vocabularies):
        if v.hash and v.coded:
            stage.writer.write_map(at, stage.tallies.pop(v.table).hashed(v.hash))
    counted = {at: v for at, v in enumerate(schema.vocabularies) if not v.hash}
    for vocabulary in counted.values():
        plan.notes += _look_alikes(vocabulary.table, stage.tallies[vocabulary.table])
    return Encoder(schema, dict(in_order(partial(select, *one) for one in counted.items())))


def _useful_features(plan: Plan, stage: Stage) -> Schema:
    draft = plan.schema

    def keeps(name: str, column: str, fault: str | None) -> bool:
        if fault and name not in plan.required:
            plan.left_out[column] = fault
        return not fault or name in plan.required

    def texts_vary(feature: Category | List) -> bool:
        return keeps(feature.name, feature.name, _fault_of_texts(feature, stage))

    schema = replace(
        draft,
        categories=list(filter(texts_vary, draft.categories)),
        lists=list(filter(texts_vary, draft.lists)),
        numbers=[
            number
            for at, number in enumerate(draft.numbers)
            if keeps(number.name, number.column, _fault_of_numbers(at, stage))
        ],
    )
    for number in schema.numbers:  # A timestamp is in use if any of its parts is.
        plan.left_out.pop(number.column, None)
    if not schema.inputs():
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in plan.left_out.items())
        raise SerrateError(
            f"No column is left to learn from ({reasons}). Add rows or columns, or keep a"
            " column with --categorical or --numeric."
        )
    used = {c.table for c in schema.categories} | {feature.table for feature in schema.lists}
    schema.vocabularies = [v for v in draft.vocabularies if v.table in used]
    return schema


def _fault_of_texts(feature: Category | List, stage: Stage) -> str | None:
    if feature.table not in stage.tallies:  # It is hashed.
        return None
    values, filled = stage.tallies[feature.table].totals()
    if values == 1 and filled == stage.rows:
        return "constant"
    if feature.name in stage.row_ids or values == filled == stage.rows:
        return "a row id: no value occurs twice"
    return None if values else "always empty"


def _fault_of_numbers(at: int, stage: Stage) -> str | None:
    if np.isnan(stage.lowest[at]):
        return "always empty"
    return None if stage.lowest[at] < stage.highest[at] or stage.has_gaps[at] else "constant"


def _fit_statistics(plan: Plan, stage: Stage) -> None:
    schema, samples = plan.schema, stage.writer.sample_numbers()
    for number, sample, has_gaps in zip(schema.numbers, samples, stage.has_gaps, strict=True):
        fit_scaling(number, sample)
        _fit_buckets(number, sample, plan, stage.rows, bool(has_gaps))
    for feature, items in zip(schema.lists, stage.items, strict=True):
        feature.mean_length = float(items / stage.rows)
    for label, (mean, square) in zip(schema.labels, stage.label_sums.T / stage.rows, strict=True):
        # Rounded, since the sums' last bits depend on how the rows were cut into chunks.
        label.mean, label.std = np.array([mean, max(square - mean**2, 0) ** 0.5], "f4").tolist()


def _fit_buckets(number: Number, sample: Singles, plan: Plan, rows: int, has_gaps: bool) -> None:
    buckets = plan.buckets[number.name]
    crossed = any(number.name in cross.features for cross in plan.schema.crosses)
    few = len(np.unique(sample)) <= min(FEW_VALUES, rows // 20)
    if number.part in PART_VALUES:
        number.edges = [float(value) for value in PART_VALUES[number.part][1:]]
    elif buckets:
        number.edges = fit_edges(sample, buckets)
    elif few and (buckets is None or crossed):
        number.edges = fit_edges(sample, FEW_VALUES)
    elif crossed:
        number.edges = fit_edges(sample, int(np.clip(rows**0.5 / 10, 4, 64)))
    elif not has_gaps:  # With gaps, a table with one bucket tells missing from average.
        number.table = None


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
