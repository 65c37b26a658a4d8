"""From the user's settings and the first rows to a schema that is ready to be fitted."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow.compute as pc

from serrate.data.features import KINDS
from serrate.data.features.category import Category, truth_of
from serrate.data.features.feature import Feature, Lookup
from serrate.data.features.plan import Plan, Settings, check_keys
from serrate.data.features.sample import Guess, Sample
from serrate.data.features.vocabulary import plan_vocabulary
from serrate.data.schema import Schema
from serrate.data.settings import LISTED_ROLES, DataSettings, FeatureSettings
from serrate.data.sources import Source, find_jobs, natural_order
from serrate.data.sources.source import HEAD_ROWS, date_form, read_filled, read_head, title_of
from serrate.data.sources.threads import in_order
from serrate.data.targets import Label, as_labels, divides, fit_label, is_settled
from serrate.data.values.chunks import Chunk, find_column, fold
from serrate.data.values.columns import BadCells, Floats, as_texts
from serrate.errors import SerrateError


def plan_schema(
    sources: Sequence[Source], data: DataSettings, features: Mapping[str, FeatureSettings]
) -> tuple[Schema, Plan]:
    plan = Plan(list(sources[0].columns), title_of(sources[0]), data.model_dump())
    schema = Schema(respelled=True, rules=data.rules)
    places = sum(name == f"c{at}" for at, name in enumerate(plan.columns))
    schema.headerless_width = places if sources[0].headerless else None
    schema.weight = plan.column(data.weight) if data.weight else None
    schema.group = plan.column(data.group) if data.group else None
    labels = list(dict.fromkeys(map(plan.column, data.label)))
    derived = _gather_settings(plan, features, labels)
    if schema.weight in labels:
        raise SerrateError(f"Column {schema.weight!r} cannot be both label and weight.")

    used = _choose_columns(plan, sources, labels, schema.weight)
    head = read_head(sources, [*labels, *used], together=data.rules > 1)
    if not head:
        raise SerrateError(f"{sources[0].name} has no rows. Check the step that wrote it.")
    schema.labels = _plan_labels(plan, sources, head, labels)
    samples = _sample(plan, sources, head, used, schema.labels)
    guesses = in_order(partial(_choose_role, plan, sample) for sample in samples)
    planned = list(zip(samples, guesses, strict=True))
    schema.add(f for sample, guess in planned for f in _plan_column(plan, sample.name, guess))
    if data.rules >= 2:
        plan.sources = sources
        plan.guessed = {s.name: (s, guess) for s, guess in planned if s.name not in plan.required}
        categories = (sample for sample, guess in planned if guess.role == Category.role)
        schema.truths = {sample.name: truth for sample in categories if (truth := truth_of(sample))}

    plan.settings |= derived
    for kind in KINDS:
        schema.add(kind.derive(schema.features, plan))
    given: dict[str, list[Settings]] = {}
    for feature in schema.of(Lookup):
        given.setdefault(feature.table, []).append(plan.settings.get(feature.name, {}))
    schema.vocabularies = [plan_vocabulary(*each, plan.data) for each in given.items()]
    return schema, plan


def continue_schema(sources: Sequence[Source], base: Schema) -> tuple[Schema, Plan]:
    """An earlier run's features, all kept, and no others."""
    plan = Plan(list(sources[0].columns), title_of(sources[0]))
    plan.required = {feature.name for feature in base.features}
    used = set(map(fold, [*base.inputs(), *base.targets()]))
    unused = [name for name in plan.columns if fold(name) not in used]
    plan.left_out = dict.fromkeys(unused, "the earlier run does not use it")
    return copy.deepcopy(base), plan


def guess_role(sample: Sample) -> Guess:
    """The first answer of any kind. `Category` takes whatever is left."""
    kinds = KINDS[::-1]
    rules = [kind.by_type for kind in kinds] + [kind.by_text for kind in kinds]
    return next(filter(None, (rule(sample) for rule in rules)))


def _gather_settings(
    plan: Plan, features: Mapping[str, FeatureSettings], labels: list[str]
) -> dict[str, Settings]:
    """Put each column's settings under its own name, and give those of the derived features.

    The lists of roles override the sections.
    """
    sections = {name: each.model_dump(exclude_none=True) for name, each in features.items()}
    deriving = {kind.derived_by for kind in KINDS}
    derived: dict[str, Settings] = {n: s for n, s in sections.items() if deriving & set(s)}
    plan.settings = {plan.column(n): s for n, s in sections.items() if n not in derived}
    listed = dict.fromkeys(labels, "label")
    for role in LISTED_ROLES:
        for name in map(plan.column, plan.data[role]):
            if listed.setdefault(name, role) != role:
                raise SerrateError(
                    f"Column {name!r} is given to both --{listed[name]} and --{role}. Drop one."
                )
            plan.settings[name] = {**plan.settings.get(name, {}), "role": role}
    return derived


def _choose_columns(
    plan: Plan, sources: Sequence[Source], labels: list[str], weight: str | None
) -> list[str]:
    """The columns that may become features."""
    weights = {plan.column(s["weights"]) for s in plan.settings.values() if s.get("weights")}
    used = []
    for name in plan.columns:
        role = plan.settings.get(name, {}).get("role")
        if name in labels or name in weights or (name == weight and not role):
            continue
        lacking = [source for source in sources[1:] if not find_column(name, source.columns)]
        if role == "ignore":
            plan.left_out[name] = "ignored on request"
        elif lacking and name not in plan.settings:
            plan.left_out[name] = f"not in {lacking[0].name}"
        else:
            used.append(name)
    if not used:
        raise SerrateError(f"{plan.title} has no column to learn from. Add some.")
    return used


def _plan_labels(
    plan: Plan, sources: Sequence[Source], head: list[Chunk], names: list[str]
) -> list[Label]:
    """Of several labels, `--positive` applies to those that it divides."""
    counts = {name: _count_labels(sources, name, head) for name in names}
    positive, strict, taking = plan.data["positive"], plan.data["rules"] >= 2, names
    if positive and len(names) > 1:
        taking = [name for name in names if divides(positive, counts[name], comparing=strict)]
        if strict and not taking:
            raise SerrateError(f"--positive {positive!r} fits none of the labels. Check it.")
    return [_plan_label(plan, n, counts[n], positive if n in taking else None) for n in names]


def _plan_label(plan: Plan, name: str, counts: Counter[str | None], shared: str | None) -> Label:
    settings = plan.settings.get(name, {})
    check_keys(name, settings, "label", ("positive", "task", "loss"))
    positive, task = settings.get("positive") or shared, settings.get("task") or plan.data["task"]
    loss = settings.get("loss") or plan.data["loss"]
    if loss and ("loss" in settings or len(plan.data["label"]) == 1):  # Else regressions share it.
        task = task or "regression"
    label = fit_label(name, counts, positive, task)
    if label.kind == "regression":
        label.loss = loss or (None if plan.data["rules"] >= 2 else "squared")
    return label


def _count_labels(
    sources: Sequence[Source], name: str, head: Sequence[Chunk]
) -> Counter[str | None]:
    """How often each text occurs: in the head if that settles the label, else in all the rows,
    since a file may be sorted by it."""

    def count(chunk: Chunk) -> Counter[str | None]:
        _, texts = chunk.attempt(lambda chunk: chunk.read(name, as_texts), skip_bad_rows=False)
        return Counter({row["values"]: row["counts"] for row in pc.value_counts(texts).to_pylist()})

    counts = sum(map(count, head), Counter[str | None]())
    if sum(map(len, head)) == HEAD_ROWS and not is_settled(counts):
        counts.clear()
        for job in find_jobs(sources, [name]):
            counts += count(job())
            if len(counts) > 1000:
                break
    return counts


def _sample(
    plan: Plan, sources: Sequence[Source], head: list[Chunk], names: list[str], labels: list[Label]
) -> list[Sample]:
    """A sample of each column, sorted by name so that the columns' order changes nothing."""
    target = _target(head, labels[0]) if labels else None
    parts = {name: [chunk.columns[name] for chunk in head] for name in names}
    empty = [name for name in names if all(p.null_count == len(p) for p in parts[name])]
    if sum(map(len, head)) == HEAD_ROWS:
        parts |= {name: found for name, found in read_filled(sources, empty).items() if found}
    samples = []
    for name in sorted(names, key=natural_order):
        date_format = plan.settings.get(name, {}).get("format") or plan.data["date_format"]
        known = None if name in empty else target
        settle = partial(date_form, sources if plan.data["rules"] >= 2 else [], name)
        samples.append(Sample(name, parts[name], known, date_format, plan.data["rules"], settle))
    return samples


def _target(head: list[Chunk], label: Label) -> Floats | None:
    with suppress(BadCells):  # A bad label is named, or skipped, when the rows are read.
        values = np.concatenate([as_labels(c.columns[label.name], label, c.notation) for c in head])
        if not (gaps := np.isnan(values)).all():
            return np.where(gaps, values[~gaps].mean(), values)
    return None


def _choose_role(plan: Plan, sample: Sample) -> Guess:
    """The role that the settings give or imply, or else the one that the sample suggests."""
    settings, shared = plan.settings.get(sample.name, {}), _is_shared(plan, sample.name)
    if sample.name not in plan.settings and not shared:
        return guess_role(sample)
    if "role" in settings:
        allowed = [kind for kind in KINDS if kind.role == settings["role"]]
    else:
        allowed = [kind for kind in KINDS if not kind.derived_by and set(settings) <= kind.keys]
        allowed = [kind for kind in allowed if shared and issubclass(kind, Lookup)] or allowed
    if len(allowed) != 1 or allowed[0].guesses_settings:
        guess = guess_role(sample)
        if not allowed or guess.role in [kind.role for kind in allowed]:
            return guess
    return allowed[0].assume(sample)


def _plan_column(plan: Plan, name: str, guess: Guess) -> list[Feature]:
    if _is_shared(plan, name) or name in plan.settings:
        plan.required.add(name)
    if guess.role == "ignore":
        plan.left_out[name] = guess.remark
        return []
    kind = next(kind for kind in KINDS if kind.role == guess.role)
    settings = plan.settings.get(name, {})
    check_keys(name, settings, kind.role, kind.keys)
    if guess.remark:
        plan.notes.append(f"Column {name!r} is read as {guess.role}, but {guess.remark}.")
    guessed = {key: value for key, value in guess.settings.items() if not settings.get(key)}
    return list(kind.plan(name, {**settings, **guessed}, plan))


def _is_shared(plan: Plan, name: str) -> bool:
    """Whether another column is to use this one's table."""
    return any(s.get("table") and find_column(s["table"], [name]) for s in plan.settings.values())
