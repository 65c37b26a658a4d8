"""Nested state as JSON plus flat tensors, so that it can be stored without pickle."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serrate.errors import SerrateError

_CONTAINERS = {"tuple": tuple, "set": set}


def pack(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """Return `value` as JSON, moving its arrays into `tensors`. Each JSON object is a tag.

    >>> pack({3: (1.5, torch.ones(2))}, tensors, "state")
    {'dict': [[3, {'tuple': [1.5, {'tensor': '0', 'device': 'cpu'}]}]]}
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {"tensor": name, "device": value.device.type}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": pack(torch.from_numpy(value.copy()), tensors, where)}
    if isinstance(value, Mapping):
        pairs = value.items()
        return {"dict": [pack([key, item], tensors, f"{where}[{key!r}]") for key, item in pairs]}
    if isinstance(value, list):
        return [pack(item, tensors, where) for item in value]
    if isinstance(value, deque):
        return {"deque": pack(list(value), tensors, where), "maxlen": value.maxlen}
    for tag, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {tag: pack(list(value), tensors, where)}
    raise SerrateError(
        f"cannot save {where}, which holds a {type(value).__name__}. Saved state is made of"
        " numbers, text, tensors, numeric arrays, lists, tuples, sets and dicts."
    )


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    tag, contents = next(iter(packed.items()))
    if tag == "tensor":
        at_hand = packed["device"] != "cpu" and torch.accelerator.is_available()
        device = torch.accelerator.current_accelerator() if at_hand else "cpu"
        return tensors[contents].to(device, copy=True)  # It may be a view of a file.
    contents = unpack(contents, tensors)
    if tag == "array":
        return contents.numpy()
    if tag == "deque":
        return deque(contents, packed["maxlen"])
    return dict(contents) if tag == "dict" else _CONTAINERS[tag](contents)
