"""Checks on a run's settings: that they make sense, and are those that it was started with."""

import json
import math
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from serrate.errors import SerrateError


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise SerrateError(f"{name} is {value!r}. Use a whole number of {least} or more.")


def require_number(name: str, value: object, least: float = 0, most: float = math.inf) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most:
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise SerrateError(f"{name} is {value!r}. Use a number {span}.")


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they will read back: tuples become lists, and paths become text."""
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return plain


def require_same(saved: Mapping[str, Any], current: Mapping[str, Any], where: str | Path) -> None:
    """Refuse to resume what was started with other settings, naming each that differs."""
    if differences := list(_differences(as_json(saved), as_json(current), "")):
        raise SerrateError(
            f"cannot resume {where}: {'; '.join(differences)}. Resume with the same data and"
            " settings, or start a new run in another folder."
        )


def _differences(saved: Any, current: Any, name: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in saved | current:
            yield from _differences(saved.get(key), current.get(key), f"{name}.{key}")
    elif saved != current and _shown(saved) != _shown(current):  # NaN differs from itself.
        yield f"{name[1:]} was {_shown(saved)} and is now {_shown(current)}"


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(value)
