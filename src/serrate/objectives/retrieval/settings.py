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
_MANY_EVENTS = 500_000  # Fewer are learnt by heart without more dropout.
_FEW_ITEMS = 50_000  # Wide vectors for more would slow each request.
_BUDGET, _UNORDERED_BUDGET = 12e6, 4.5e6  # events to learn, over all epochs
_STEPS = 800  # that a small log needs
_STEP_EVENTS, _LEAST_STEPS = 3500, 16  # in a step, and in an epoch
_JUDGES = 100  # Fewer held events would pick an epoch almost at random.


class Settings(Section):
    """The keys of `[model]` that are not arguments of its class."""

    max_length: int = Field(ge=1, le=1 << 16)
    windows: int = Field(ge=0)
    negatives: int = Field(ge=0)
    popularity: float = Field(ge=0, le=1)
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
    dense = len(events.items) >= _DENSE * np.count_nonzero(events.lengths)
    # Times that only number a user's events tell nothing more.
    timed = context.clock and (
        context.clock.dated or np.ptp(events.times) > 10 * events.lengths.max()
    )
    name = recipe.model.name or ("hstu" if timed else "sasrec" if context.clock else "two_tower")
    sequential = name.lower() in ("hstu", "sasrec")
    if sequential and not context.clock:
        raise SerrateError(f"{name} reads events in order. Give --time, or use --model two_tower.")
    pairs = np.sort(events.rows * len(stored.items) + events.items)
    wide = sequential and not dense and len(stored.items) <= _FEW_ITEMS
    model: dict[str, Any] = {
        "name": name,
        "width": 128 if wide else 64,
        "init_std": 0.02 if sequential else 0.1,
        "max_length": (200 if dense else 50) if context.clock else 500,
        "windows": 0,
        "negatives": 512 if dense and sequential else 1024,
        "popularity": 0.7 if dense and sequential else 0.5,
        "id_dropout": 0.1 if has_features(prepared.encoder) else 0.0,
        "repeats": bool(np.count_nonzero(pairs[1:] == pairs[:-1]) >= _REPEATING * len(pairs)),
    }
    if sequential and dense:
        dropout = 0.1 if len(events.items) >= _MANY_EVENTS else 0.3
        model |= {"blocks": 2, "heads": 1, "dropout": dropout, "temperature": 0.0}
    elif sequential:
        model |= {"blocks": 1, "heads": 1, "dropout": 0.5, "temperature": 0.07}
    elif name.lower() == "two_tower":
        model |= {"dropout": 0.0, "temperature": 0.07}
    if name.lower() == "hstu":
        model["timed"] = bool(timed)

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
    epochs = min(
        (_BUDGET if sequential else _UNORDERED_BUDGET) / targets, _within(_STEPS / steps, 20, 40)
    )
    epochs = _within(100 / steps if earlier_batch_size else epochs, 3, 40)
    cached = recipe.training.cache_folder or any(t.cache_rows for t in recipe.tables.values())
    training = {
        "seed": recipe.training.seed,
        "batch_size": batch_size,
        "epochs": epochs,
        "metric": MAIN,
        "patience": _within(200 / steps, 4, 10) * (prepared.summary.valid_rows >= _JUDGES),
        "average": 0.0 if cached else round(1 - 1 / _within(steps / 4, 10, 1000), 4),
    }
    rates = (0.006, 0.006 if dense else 0.002) if sequential else (0.05, 0.004)
    optimizers = {
        key: {"name": "Adam", "lr": lr, "betas": [0.9, 0.98]}
        for key, lr in zip(("tables", "dense"), rates, strict=True)
        if (getattr(recipe.optimizer, key).name or "adam").lower() == "adam"
    }
    decay = {"name": "linear", "warmup": 0.01, "hold": 0.5, "final": 0.02}
    schedule = {} if recipe.schedule.name or recipe.schedule.options else decay
    return {"model": model, "training": training, "optimizer": optimizers, "schedule": schedule}


def _within(value: float, least: int, most: int) -> int:
    return min(max(round(value), least), most)
