"""Finding a collection's features within a batch, and telling whether they have changed."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.utils import _pytree as pytree

from serrate.sparse import KeyedJaggedTensor
from serrate.sparse.pytrees import Path, walk


class Stamp:
    """Equal to another only if both saw the same tensors, with no edit in place between."""

    def __init__(self, *things: object) -> None:
        self._things = things  # Held, so that no other tensor can take over an id.
        self._marks = [
            (id(thing), _version(thing)) if isinstance(thing, Tensor) else thing for thing in things
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stamp) and self._marks == other._marks


def stamp_features(features: object, keys: Sequence[str]) -> Stamp | None:
    """None if `features` is not something that a collection with these keys could read."""
    if isinstance(features, KeyedJaggedTensor):
        layout = (*features.keys(), *features.stride_per_key())
        return Stamp(*layout, *pytree.tree_leaves(features))
    if isinstance(features, Mapping) and set(keys) <= set(features.keys()):
        return Stamp(*[leaf for key in keys for leaf in pytree.tree_leaves(features[key])])
    return None


def find(batch: object, features: object, keys: Sequence[str]) -> Path | None:
    """The way from a batch to a part of it that holds the very tensors of `features`."""
    stamp = stamp_features(features, keys)
    found = (path for path, part in walk(batch) if stamp_features(part, keys) == stamp)
    return next(found, None) if stamp else None


def _version(tensor: Tensor) -> object:
    # An inference tensor does not count its edits, so it matches nothing.
    return object() if tensor.is_inference() else tensor._version
