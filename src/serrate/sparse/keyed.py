"""Dense features side by side in one tensor: what a pooled lookup returns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.sparse.bundle import Bundle, describe

T = TypeVar("T")
_FAN = 6


class KeyedTensor(Bundle):
    """Key `i` owns the next `length_per_key[i]` entries of `values` along `key_dim`.

    >>> KeyedTensor(["a", "b"], [1, 2], tensor([[1, 2, 3]]))["b"]
    tensor([[2, 3]])
    """

    _tensor_names = ("_values",)
    _static_names = ("_keys", "_length_per_key", "_key_dim")
    # With many keys: the values, the keys' positions and offsets, and views of runs of keys.
    _index: tuple[Tensor, dict[str, int], list[int], dict[tuple[int, int], Tensor]] | None = None

    def __init__(
        self,
        keys: Sequence[str],
        length_per_key: Sequence[int],
        values: Tensor,
        key_dim: int = 1,
        offset_per_key: Sequence[int] | None = None,
        index_per_key: Mapping[str, int] | None = None,
    ) -> None:
        self._keys = list(keys)
        self._length_per_key = list(length_per_key)
        self._values = values
        self._key_dim = key_dim
        fits = -values.dim() <= key_dim < values.dim() and len(keys) == len(length_per_key)
        if keys and not (fits and sum(length_per_key) == values.shape[key_dim]):
            raise SerrateError(
                f"length_per_key must share dimension {key_dim} of the values among the keys, but"
                f" is {self._length_per_key} for {len(keys)} keys and {describe(values)}."
            )

    @staticmethod
    def from_tensor_list(
        keys: Sequence[str], tensors: Sequence[Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> KeyedTensor:
        lengths = [tensor.shape[key_dim] for tensor in tensors]
        return KeyedTensor(keys, lengths, torch.cat(list(tensors), cat_dim), key_dim)

    @staticmethod
    def regroup(
        keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]]
    ) -> list[Tensor]:
        """For each group, its keys side by side, whichever of `keyed_tensors` holds them."""
        keys = [key for keyed in keyed_tensors for key in keyed._keys]
        tensors = [part for keyed in keyed_tensors for part in keyed._parts()]
        places = iter(positions_in(keys, [key for group in groups for key in group]))
        return [
            torch.cat([tensors[next(places)] for _ in group], keyed_tensors[0]._key_dim)
            for group in groups
        ]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, Tensor]:
        if len(groups) != len(keys):
            raise SerrateError(f"{len(groups)} groups need as many names, not {len(keys)}.")
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def key_dim(self) -> int:
        return self._key_dim

    def device(self) -> torch.device:
        return self._values.device

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return [0, *accumulate(self._length_per_key)]

    def __getitem__(self, key: str) -> Tensor:
        keys, values, dim = self._keys, self._values, self._key_dim
        if len(keys) <= 2 * _FAN or torch.compiler.is_compiling():
            index = position_of(key, keys)
            start = sum(self._length_per_key[:index])
            return values.narrow(dim, start, self._length_per_key[index])
        if self._index is None or self._index[0] is not values:
            self._index = values, _positions(keys), self.offset_per_key(), {}
        _, positions, offsets, runs = self._index
        index = positions[key] if key in positions else position_of(key, keys)
        # A view's gradient is as large as what it is cut from. Cut from ever shorter runs of keys,
        # all the views cost backward a few passes over the values, and not one each.
        start, size = 0, _FAN ** int(math.log(len(keys) / 2, _FAN))
        while size > 1 and values.requires_grad and torch.is_grad_enabled():
            first = index // size * size
            if (first, size) not in runs:
                length = offsets[min(first + size, len(keys))] - offsets[first]
                runs[first, size] = values.narrow(dim, offsets[first] - start, length)
            values, start, size = runs[first, size], offsets[first], size // _FAN
        return values.narrow(dim, offsets[index] - start, self._length_per_key[index])

    def to_dict(self) -> dict[str, Tensor]:
        return by_key(self._keys, self._parts())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    def _parts(self) -> Sequence[Tensor]:
        return self._values.split(self._length_per_key, self._key_dim) if self._keys else ()

    def __repr__(self) -> str:
        lengths = dict(zip(self._keys, self._length_per_key, strict=True))
        return f"KeyedTensor({lengths}, values={self._values})"


class MissingKey(SerrateError, KeyError):
    """Also a KeyError, which is what code written for dictionaries or TorchRec catches."""

    __str__ = SerrateError.__str__  # KeyError's would put the message in quotes.


def position_of(key: str, keys: Sequence[str]) -> int:
    if key not in keys:
        raise MissingKey(f"there is no feature {key!r}. The features here are {list(keys)}.")
    if keys.count(key) > 1:
        raise SerrateError(
            f"feature {key!r} is there {keys.count(key)} times, so its name does not say which is"
            " meant. Give each its own key, or keep one with permute."
        )
    return keys.index(key)


def positions_in(keys: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """`position_of` for each, in one pass."""
    positions = _positions(keys)
    return [positions[key] if key in positions else position_of(key, keys) for key in wanted]


def _positions(keys: Sequence[str]) -> dict[str, int]:
    """Empty if a key is repeated."""
    positions = {key: position for position, key in enumerate(keys)}
    return positions if len(positions) == len(keys) else {}


def by_key(keys: Sequence[str], parts: Sequence[T]) -> dict[str, T]:
    """A dictionary, which a repeated key does not silently shorten."""
    named = dict(zip(keys, parts, strict=True))
    for key in keys if len(named) < len(keys) else ():
        position_of(key, keys)
    return named
