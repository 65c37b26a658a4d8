"""A model gets, by keyword, those of `Batch.fields` that its `forward` names."""

from collections.abc import Mapping
from inspect import Parameter, signature
from typing import Any

from torch import nn

_ALL = "**"


def named_inputs(model: nn.Module) -> tuple[str, ...]:
    """What `forward` takes after the dense and sparse features. `**kwargs` takes every field."""
    parameters = list(signature(getattr(model, "forward", model)).parameters.values())
    if parameters and parameters[0].kind is Parameter.VAR_POSITIONAL:
        # A wrapper, such as torch.compile's or DistributedDataParallel, passes on what it gets.
        inner = list(model.children()) if isinstance(model, nn.Module) else []
        return named_inputs(inner[0]) if len(inner) == 1 else ()
    return tuple(_ALL if p.kind is Parameter.VAR_KEYWORD else p.name for p in parameters[2:])


def pick(fields: Mapping[str, Any] | None, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in (fields or {}).items() if name in names or _ALL in names}
