"""Between TensorDict and KeyedJaggedTensor. Only the way back needs the tensordict package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.sparse.bags import positions_of
from serrate.sparse.bundle import describe
from serrate.sparse.jagged import JaggedTensor
from serrate.sparse.keyed import positions_in
from serrate.sparse.keyed_jagged import KeyedJaggedTensor, from_features

if TYPE_CHECKING:
    from tensordict import TensorDict


def maybe_td_to_kjt(
    features: KeyedJaggedTensor | TensorDict | Mapping[str, Any], keys: Sequence[str] | None = None
) -> KeyedJaggedTensor:
    """Join the entries of a TensorDict or a dictionary; a KeyedJaggedTensor passes through.

    `keys` orders, selects or repeats entries. An entry is a nested tensor, a dense `[B]` or
    `[B, L]` tensor of ids, a JaggedTensor, or two such tensors under the names `ids` and `weights`.
    """
    if isinstance(features, KeyedJaggedTensor):
        return features
    if not isinstance(features, Mapping):
        kind = type(features)
        raise SerrateError(
            "sparse features must be a serrate.KeyedJaggedTensor or a TensorDict, not a"
            f" {kind.__module__}.{kind.__qualname__}."
        )
    present = list(features.keys())
    keys = present if keys is None else keys
    entries = [_feature(present[at], features[present[at]]) for at in positions_in(present, keys)]
    for key, entry in zip(keys, entries, strict=True):
        if entry._bag_count() != entries[0]._bag_count():
            raise SerrateError(
                f"features must have the same number of rows, but {keys[0]!r} has"
                f" {entries[0]._bag_count()} and {key!r} has {entry._bag_count()}."
            )
    stride = (*getattr(features, "batch_size", ()), 0)[0]
    return from_features(keys, [[entry] for entry in entries], stride)


def kjt_to_td(features: KeyedJaggedTensor) -> TensorDict:
    try:
        from tensordict import TensorDict
    except ImportError as error:
        raise SerrateError("this needs TensorDict: pip install 'serrate[tensordict]'.") from error
    if features.variable_stride_per_key() or features.inverse_indices_or_none():
        features = features.select_rows(slice(None))
    entries: dict[str, Any] = {}
    for key, bags in features.to_dict().items():
        entries[key] = ids = torch.nested.nested_tensor_from_jagged(bags.values(), bags.offsets())
        if bags.weights_or_none() is not None:
            weights = torch.nested.nested_tensor_from_jagged(bags.weights(), bags.offsets())
            entries[key] = {"ids": ids, "weights": weights}
    return TensorDict(entries, batch_size=[features.stride()])


def _feature(key: str, entry: Any) -> JaggedTensor:
    if isinstance(entry, Mapping) and set(entry.keys()) == {"ids", "weights"}:
        ids, weights = _feature(key, entry["ids"]), _bags(key, entry["weights"])
        unread = torch.compiler.is_compiling() or ids.values().is_meta
        if not (unread or ids.lengths().equal(weights.lengths())):
            raise SerrateError(f"feature {key!r} must have one weight an id, in every row.")
        return JaggedTensor(ids.values(), weights.values(), ids.checked_lengths())
    bags = _bags(key, entry)
    values = bags.values()
    if not values.is_floating_point():
        return bags
    if values.numel():  # Joined with floats, the other features' large ids would be rounded.
        raise SerrateError(
            f"feature {key!r} is {describe(values)}, but ids are integers. Convert it, or leave it"
            " out with keys=."
        )
    return JaggedTensor(values.long(), bags.weights_or_none(), bags.lengths())


def _bags(key: str, entry: Any) -> JaggedTensor:
    if isinstance(entry, JaggedTensor):
        return entry
    if not isinstance(entry, Tensor) or entry.dim() not in (1, 2):
        found = f"{entry.dim()}-dimensional" if isinstance(entry, Tensor) else type(entry).__name__
        raise SerrateError(
            f"feature {key!r} must be a nested tensor or a tensor of shape [B] or [B, L], but is"
            f" {found}."
        )
    if not entry.is_nested:
        length = entry.shape[1] if entry.dim() == 2 else 1
        lengths = torch.full(entry.shape[:1], length, dtype=torch.int64, device=entry.device)
        return JaggedTensor(entry.reshape(-1), lengths=lengths)
    if entry.layout != torch.jagged:
        return JaggedTensor.from_dense(entry.unbind())
    nested: Any = entry  # Tensor's annotations lack the jagged layout's accessors.
    values, offsets, lengths = nested.values(), nested.offsets(), nested.lengths()
    if lengths is not None:  # With both, there may be gaps between the bags.
        return JaggedTensor(values[positions_of(offsets[:-1], lengths)], lengths=lengths)
    if not (torch.compiler.is_compiling() or offsets.is_meta):
        values = values[int(offsets[0]) : int(offsets[-1])]
    return JaggedTensor(values, lengths=offsets.diff())
