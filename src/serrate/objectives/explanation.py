"""What `explain` finds, and rows whose columns come from several others, by which it finds it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from serrate.data.encoder import Encoder
from serrate.data.values.columns import Floats
from serrate.data.values.keys import Longs
from serrate.objectives.base import Bar, Bars
from serrate.sparse import Batch, KeyedJaggedTensor

Write = Callable[[Any, pa.Table], None]  # some rows' scores, and the columns before them

EXAMPLES, SHOWN = 3, 10  # rows, and the effects of each
_MOST_BARS = 15


class Example(NamedTuple):
    name: str
    score: float
    effects: dict[str, float]  # by what had them, the largest first


@dataclass
class Explanation:
    rows: int
    unit: str  # of the importances and the effects
    importance: dict[str, float]
    examples: list[Example]
    notes: list[str] = field(default_factory=list)

    def exhibits(self) -> Iterator[Bars]:
        section = "What moves the scores"
        bars = [Bar(*each) for each in self.importance.items()][:_MOST_BARS]
        yield Bars(section, "Importance", "mean change, if shuffled", bars)
        for name, score, effects in self.examples:
            bars = [Bar(*each) for each in effects.items()]
            yield Bars(section, f"Why {name}", f"score {score:.3g}; effects on {self.unit}", bars)


def ranked(values: Mapping[str, Any], most: int | None = None) -> dict[str, float]:
    return {k: float(v) for k, v in sorted(values.items(), key=lambda kv: -abs(kv[1]))[:most]}


def columns_of(encoder: Encoder) -> tuple[list[str], dict[str, str]]:
    """The column behind each dense value, and behind each feature. A cross stands for itself."""
    features = encoder.schema.features
    named = {feature.name: feature.main_column() for feature in features}
    return [named[feature.name] for feature in features for _ in feature.dense()], named


class Mixer:
    """Makes rows in which each column is that of another of the batch's rows."""

    def __init__(self, batch: Batch, dense: Sequence[str], named: Mapping[str, str]) -> None:
        """`dense` and `named` are as from `columns_of`."""
        self.batch, keys = batch, batch.sparse_features.keys()
        parts = dense, *([named.get(n, n) for n in own] for own in (keys, batch.fields or ()))
        self.columns = list(dict.fromkeys(name for part in parts for name in part))
        places = {name: at for at, name in enumerate(self.columns)}
        self._dense, self._sparse, self._fields = ([places[n] for n in part] for part in parts)
        values = len(batch.sparse_features.values()) + batch.dense_features.numel()
        self.values_a_row = max(values // len(batch), 1)

    def mix(self, rows: Longs) -> Batch:
        """`rows[c, i]` is the row from which row `i` takes column `c`."""
        batch, sparse, picked = self.batch, self.batch.sparse_features, torch.from_numpy(rows)
        bags = (rows[self._sparse] + len(batch) * np.arange(len(self._sparse))[:, None]).ravel()
        lengths, starts = sparse.lengths().numpy()[bags], sparse.offsets().numpy()[bags]
        places = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
        weights = sparse.weights_or_none()
        parts = sparse.values()[places], None if weights is None else weights[places]
        mixed = KeyedJaggedTensor(
            sparse.keys(), *parts, torch.from_numpy(lengths), stride=rows.shape[1]
        )
        fields = {
            name: part[picked[at]]
            if isinstance(part, torch.Tensor)
            else part.select_rows(picked[at])
            for (name, part), at in zip((batch.fields or {}).items(), self._fields, strict=True)
        }
        return Batch(
            batch.dense_features.gather(0, picked[self._dense].T), mixed, fields=fields or None
        )

    def importance(
        self, score: Callable[[Batch], Floats], own: Longs, other: Longs
    ) -> dict[str, float]:
        """How far each column moves the `own` rows' scores, if taken from the `other` ones."""
        plain, found = np.tile(own, (len(self.columns), 1)), {}
        before = score(self.mix(plain))
        for at, name in enumerate(self.columns):
            plain[at] = other
            found[name], plain[at] = float(np.abs(score(self.mix(plain)) - before).mean()), own
        return found
