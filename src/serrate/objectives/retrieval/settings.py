"""A recommender's settings, and those that follow from the data wherever a recipe is silent."""

import math
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from serrate.errors import SerrateError
from serrate.objectives.retrieval.judging import MAIN
from serrate.objectives.retrieval.preparation import PreparedEvents
from serrate.objectives.retrieval.reading import has_features
from serrate.objectives.retrieval.sequences import Sequences, context_of
from serrate.recipe import Recipe, Section

_DENSE = 40  # events for each user, from which a log has enough to learn long histories
_REPEATING = 0.1  # the share of events that are of an item which their user has had
_BUDGET = 24e6  # events to learn, over all epochs
_STEP_EVENTS, _LEAST_STEPS = 7000, 16  # in a step, and in an epoch
_JUDGES = 100  # Fewer held events would pick an epoch almost at random.


class Settings(Section):
    """The keys of `[model]` that are not arguments of its class."""

    max_length: int = Field(ge=1, le=1 << 16)
    windows: int = Field(ge=0)
    negatives: int = Field(ge=0)
    id_dropout: float = Field(ge=0, lt=1)
    repeats: bool
    blend: float | None = Field(default=None, ge=0)

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Settings":
        try:
            return cls(**{key: options[key] for key in cls.model_fields if key in options})
        except ValidationError as error:
            fault = error.errors()[0]
            rule = fault["msg"].replace("Input should", "it should")
            raise SerrateError(
                f"model.{fault['loc'][0]} is {fault['input']!r}, but {rule}."
            ) from None


def windows_of(events: Sequences, settings: Settings) -> tuple[Any, Any]:
    """The starts and ends of the spans that have something to learn, each user's last first.

    A span's first event is no target, so it is also the last of the span before.
    """
    length, users = settings.max_length, np.arange(len(events))
    counts = (-(-(events.lengths - 1) // length)).clip(0, settings.windows or None)
    back = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    users = np.repeat(users, counts)
    ends = events.offsets[users + 1] - back * length
    starts = np.maximum(ends - length - 1, events.offsets[users])
    counted = np.append(0, (events.weights > 0).cumsum())
    useful = counted[ends] > counted[starts + 1]
    return starts[useful], ends[useful]


def retriever_defaults(
    recipe: Recipe, prepared: PreparedEvents, earlier_batch_size: int | None
) -> dict[str, Any]:
    events, (context, stored) = prepared.train, context_of(prepared.encoder)
    name = recipe.model.name or ("hstu" if context.clock else "two_tower")
    sequential = name.lower() in ("hstu", "sasrec")
    if sequential and not context.clock:
        raise SerrateError(f"{name} reads events in order. Give --time, or use --model two_tower.")
    dense = len(events.items) >= _DENSE * np.count_nonzero(events.lengths)
    pairs = len(np.unique(events.rows * len(stored.items) + events.items))
    model: dict[str, Any] = {
        "name": name,
        "width": 64,
        "init_std": 0.02,
        "max_length": (200 if dense else 50) if context.clock else 500,
        "windows": 0,
        "negatives": 512 if dense else 1024,
        "id_dropout": 0.1 if has_features(prepared.encoder) else 0.0,
        "repeats": bool(pairs <= (1 - _REPEATING) * len(events.items)),
    }
    if sequential:
        model |= {"blocks": 2, "heads": 1, "dropout": 0.2 if dense else 0.5, "temperature": 0.05}
    elif name.lower() == "two_tower":
        model |= {"dropout": 0.0, "temperature": 0.1}
    if name.lower() == "hstu":  # Times that only number a user's events tell nothing more.
        assert context.clock
        spread = np.ptp(events.times) > 10 * events.lengths.max()
        model["timed"] = bool(context.clock.dated or spread)

    starts, ends = windows_of(events, Settings.of(model | recipe.model.options))
    if not len(starts):
        raise SerrateError(
            "no user has two events to learn from. Check --user, or give a longer log."
        )
    targets = int((ends - starts - 1).sum())
    usual = min(_STEP_EVENTS * len(starts) / targets, len(starts) / _LEAST_STEPS)
    batch_size = (
        recipe.training.batch_size or earlier_batch_size or 2 ** round(math.log2(max(usual, 1)))
    )
    steps = math.ceil(len(starts) / (batch_size * recipe.training.accumulate))
    epochs = (
        _within(100 / steps, 3, 40) if earlier_batch_size else _within(_BUDGET / targets, 3, 40)
    )
    cached = recipe.training.cache_folder or any(t.cache_rows for t in recipe.tables.values())
    training = {
        "seed": recipe.training.seed,
        "batch_size": batch_size,
        "epochs": epochs,
        "metric": MAIN,
        "patience": _within(200 / steps, 4, 10) * (prepared.summary.valid_rows >= _JUDGES),
        "average": 0.0 if cached else round(1 - 1 / _within(steps, 10, 1000), 4),
    }
    optimizers = {
        key: {"name": "Adam", "lr": lr, "betas": [0.9, 0.98]}
        for key, lr in {"tables": 0.004 if sequential else 0.01, "dense": 0.004}.items()
        if (getattr(recipe.optimizer, key).name or "adam").lower() == "adam"
    }
    return {"model": model, "training": training, "optimizer": optimizers}


def _within(value: float, least: int, most: int) -> int:
    return min(max(round(value), least), most)
