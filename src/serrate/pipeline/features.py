"""Finding a collection's features within a batch, and telling whether they have changed."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from serrate.sparse import KeyedJaggedTensor
from serrate.sparse.pytrees import Path, walk
from serrate.torch_private import pytree, version_of


class Fingerprint:
    """Equal to another only if both saw the same tensors, with no edit in place between."""

    def __init__(self, *things: object) -> None:
        self._things = things  # Held, so that no other tensor can take over an id.
        self._marks = [
            (id(thing), _version(thing)) if isinstance(thing, Tensor) else thing for thing in things
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self._marks == other._marks


def fingerprint_of(features: object, keys: Sequence[str]) -> Fingerprint | None:
    """None if `features` is not something that a collection with these keys could read."""
    if isinstance(features, KeyedJaggedTensor):
        layout = (*features.keys(), *features.stride_per_key())
        return Fingerprint(*layout, *pytree.tree_leaves(features))
    if isinstance(features, Mapping) and set(keys) <= set(features.keys()):
        return Fingerprint(*[leaf for key in keys for leaf in pytree.tree_leaves(features[key])])
    return None


def find(batch: object, features: object, keys: Sequence[str]) -> Path | None:
    """The way from a batch to a part of it that holds the very tensors of `features`."""
    fingerprint = fingerprint_of(features, keys)
    found = (path for path, part in walk(batch) if fingerprint_of(part, keys) == fingerprint)
    return next(found, None) if fingerprint else None


def _version(tensor: Tensor) -> object:
    # An inference tensor does not count its edits, so it matches nothing.
    return object() if tensor.is_inference() else version_of(tensor)
