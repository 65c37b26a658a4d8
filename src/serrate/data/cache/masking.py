"""Shows some training rows as scoring will meet them: with a new id, or with nothing known of it.

Which rows follows from the seed, the epoch and a row's position alone, so it is the same after a
resume and for any number of ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serrate.data.arrays import Bags
from serrate.data.encoder import Encoder
from serrate.data.features.feature import IdFeature, ScalarFeature
from serrate.data.features.vocabulary import MISSING, UNKNOWN
from serrate.data.settings import Mask
from serrate.data.values.columns import Singles
from serrate.data.values.keys import Longs, mixed
from serrate.errors import SerrateError


class Masking:
    """`numbers_of` gives the numbers [N, B] of any of the set's `rows`."""

    def __init__(
        self,
        masks: Sequence[Mask],
        encoder: Encoder,
        seed: int,
        rows: int,
        numbers_of: Callable[[Longs], Singles],
    ) -> None:
        schema, context = encoder.schema, encoder.context
        self._masks, self._seed, self._rows, self._numbers_of = masks, seed, rows, numbers_of
        self._ids = {feature.name: at for at, feature in enumerate(schema.of(IdFeature))}
        self._numbers = {feature.name: at for at, feature in enumerate(schema.of(ScalarFeature))}
        # A history that is missing has a count of 0, for one.
        self._blanks = context.fill([dict.fromkeys(context.needed)])[0] if context else {}
        allowed = {
            "unknown": with_unknown_rows(encoder),
            "missing": [feature.name for feature in schema.features if feature.inputs()],
            "swapped": list(self._numbers),
        }
        for key, names in allowed.items():
            for name in (n for mask in masks for n in getattr(mask, key) if n not in names):
                raise SerrateError(
                    f"[[training.masks]] has {name!r} under `{key}`, which takes only {names}."
                    " Remove it."
                )

    def apply(
        self,
        positions: Longs,
        epoch: int,
        ids: list[Longs],
        bags: dict[str, Bags],
        numbers: Singles,
        arrays: Mapping[str, NDArray[Any]],
    ) -> None:
        """Change the rows at these positions in place, as `Encoder.assemble` will take them."""
        keys = np.random.SeedSequence([self._seed % 2**64, epoch, 1])
        rows = mixed(positions.astype(np.uint64))
        for mask, key in zip(self._masks, keys.generate_state(len(self._masks), "u8"), strict=True):
            draws = mixed(rows + key)
            hit = draws >> 32 < int(mask.rate * 2**32)
            if mask.swapped:
                others = self._numbers_of((mixed(draws[hit]) % self._rows).astype(np.int64))
                for at in map(self._numbers.__getitem__, mask.swapped):
                    numbers[at, hit] = others[at]
            for name in mask.unknown:
                ids[self._ids[name]][hit] = UNKNOWN
            for name in mask.missing:
                blank = np.nan if self._blanks.get(name) is None else self._blanks[name]
                if name in self._ids:
                    ids[self._ids[name]][hit] = MISSING
                elif name in self._numbers:
                    numbers[self._numbers[name], hit] = blank
                elif name in arrays:
                    arrays[name][hit] = blank
                else:
                    bags[name] = _emptied(bags[name], hit)


def with_unknown_rows(encoder: Encoder) -> list[str]:
    """The categories whose new values share a row. In a hashed or dynamic table they do not."""
    counted = {v.table for v in encoder.schema.vocabularies if not v.hash}
    return [feature.name for feature in encoder.schema.of(IdFeature) if feature.table in counted]


def _emptied(bags: Bags, rows: NDArray[np.bool_]) -> Bags:
    kept = np.repeat(~rows, bags.lengths)
    weights = None if bags.weights is None else bags.weights[kept]
    return Bags(bags.ids[kept], bags.lengths * ~rows, weights)
