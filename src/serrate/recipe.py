"""The recipe: all that a user can say about a run. What it leaves unset follows from the data."""

import difflib
import inspect
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from serrate.data.limits import MAX_TABLE_ROWS
from serrate.data.settings import DataSettings, FeatureSettings, Mask
from serrate.errors import SerrateError

RecipeSource = str | os.PathLike[str] | Mapping[str, Any] | None

MAX_WIDTH = 1 << 16
Pooling = Literal["mean", "sum"]
TablePrecision = Literal["fp32", "fp16", "bf16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Named(Section):
    """A class, by name. Any key that is not a field is an argument of its constructor."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Model(Named):
    width: int | None = Field(default=None, ge=1, le=MAX_WIDTH)
    pooling: Pooling = "mean"
    precision: TablePrecision = "fp32"
    init_std: float | None = Field(default=None, ge=0)
    numeric_bins: int | None = Field(default=None, ge=0, le=1024)


class Table(Section):
    width: int | None = Field(default=None, ge=1, le=MAX_WIDTH)
    pooling: Pooling | None = None
    precision: TablePrecision | None = None
    weight_decay: float | None = Field(default=None, ge=0)
    sharding: str | None = None
    cache_rows: int | None = Field(default=None, ge=1, le=MAX_TABLE_ROWS)


class Training(Section):
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    metric: str | None = None
    patience: int | None = Field(default=None, ge=0)
    average: float | None = Field(default=None, ge=0, lt=1)
    evaluate_every: PositiveInt | None = None
    time_limit: PositiveFloat | None = None
    accumulate: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    precision: Literal["fp32", "bf16"] = "fp32"
    ahead: Literal["copy", "ids", "rows", "lookup", "stale_lookup"] = "ids"
    cache_folder: str | None = Field(default=None, min_length=1)
    masks: list[Mask] = []
    # These are on by default, which a run records. A stored run that lacks one does without it.
    learn_held_out: bool | None = None
    calibrate: bool | None = None
    keep_earlier: bool | None = None
    carry_counts: bool | None = None


class Optimizers(Section):
    tables: Named = Named()
    dense: Named = Named()


class Checkpoints(Section):
    every_seconds: PositiveFloat = 300
    every_steps: PositiveInt | None = None
    keep: PositiveInt = 2


class NamedHook(Named):
    name: str


class Recipe(Section):
    data: DataSettings = DataSettings()
    features: dict[str, FeatureSettings] = {}
    model: Model = Model()
    tables: dict[str, Table] = {}
    training: Training = Training()
    optimizer: Optimizers = Optimizers()
    schedule: Named = Named()
    checkpoints: Checkpoints = Checkpoints()
    hooks: list[NamedHook] = []

    def given(self) -> dict[str, Any]:
        """The keys that were set, as TOML would hold them."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)


def read_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a TOML file, or a dict of the same shape, and lay `overrides` over it.

    A user's `file.py:Class` is looked for beside the recipe, and comes back as an absolute path.
    """
    if source is None or isinstance(source, Mapping):
        base = _anchored(parse_recipe(source or {}, "the recipe"), Path())
    else:
        base = _anchored(parse_recipe(_read_toml(Path(source)), str(source)), Path(source).parent)
    top = _anchored(parse_recipe(_without_none(overrides or {}), "the options"), Path())
    return parse_recipe(overlay(base, top), "the recipe")


def parse_recipe(keys: Mapping[str, Any], where: str) -> Recipe:
    try:
        return Recipe.model_validate(dict(keys))
    except ValidationError as error:
        faults = [_describe(fault) for fault in error.errors()]
        raise SerrateError(f"{where}: {' '.join(faults[:5])}") from None


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sections key by key; any other value of `top`, a list too, replaces that of `base`."""
    merged = dict(base)
    for key, value in top.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = overlay(merged[key], value) if nested else value
    return merged


def check_options(
    section: Named, make: Callable[..., Any], where: str, given: int, also: Collection[str] = ()
) -> None:
    """Refuse an option that `make` does not take after the `given` arguments that we pass."""
    parameters = list(inspect.signature(make).parameters.values())
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    known = [*(parameter.name for parameter in parameters[given:]), *also]
    for key in section.options:
        if key not in known:
            hint = suggest(key, [*type(section).model_fields, *known])
            raise SerrateError(f"[{where}] {section.name!r} has no option {key!r}. {hint}")


def suggest(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(known)}."


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise SerrateError(f"there is no recipe {path}. Check the path.") from None
    except ValueError as error:
        raise SerrateError(f"{path} is not TOML in UTF-8: {error}. Mend it.") from None


def _anchored(recipe: Recipe, folder: Path) -> dict[str, Any]:
    keys = recipe.given()
    for section in [keys.get("model", {}), *keys.get("hooks", [])]:
        file, _, name = section.get("name", "").rpartition(":")
        if file.endswith(".py"):
            section["name"] = f"{(folder / file).resolve()}:{name}"
    return keys


def _without_none(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_none(value) if isinstance(value, Mapping) else value
        for key, value in keys.items()
        if value is not None
    }


def _describe(fault: Mapping[str, Any]) -> str:
    path = ".".join(map(str, fault["loc"]))
    if fault["type"] == "missing":
        return f"{path} is missing. Add it."
    if fault["type"] != "extra_forbidden":
        rule = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        rule = "it should be a [section]" if fault["type"] == "model_type" else rule
        return f"{path} is {fault['input']!r}, but {rule}."
    *parents, key = fault["loc"]
    own = _section_at(parents).model_fields
    sections = [name for name in Recipe.model_fields if key in _section_at([name]).model_fields]
    if sections and not difflib.get_close_matches(key, own, cutoff=0.9):
        return f"{path} is not a known key. Did you mean {key!r} under [{sections[0]}]?"
    return f"{path} is not a known key. {suggest(key, own)}"


def _section_at(path: list[Any]) -> type[BaseModel]:
    """The class of the section at a path such as `["features", "age"]`."""
    section: Any = Recipe
    for part in path:
        if field := section.model_fields.get(part):
            section = (get_args(field.annotation) or [field.annotation])[-1]
        if section in (FeatureSettings, Table):  # What follows is a user's name, not a field.
            break
    found: type[BaseModel] = section
    return found
