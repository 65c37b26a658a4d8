"""A profile of a run's training data, as JSON, and what has moved since an earlier one.

A change is named only if it is both large and far beyond chance.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.cache.dataset import Dataset
from serrate.data.features.feature import Lookup, ScalarFeature
from serrate.data.features.timestamp import Timestamp
from serrate.data.features.vocabulary import MISSING, RESERVED, UNKNOWN
from serrate.data.values.cells import show
from serrate.data.values.chunks import find_column

Profile = Mapping[str, Any]

SAMPLED_ROWS = 20_000
_SAMPLED_LABELS = 500_000
_ERRORS = 4  # standard errors, from which a change is no chance
# The least change of each that is named.
_MEAN, _MISSING, _NEW, _SHAPE, _STEP = 0.15, 0.1, 0.5, 0.25, 0.1
_COMMON = 0.01  # The share from which a value is followed by itself.


class Label(NamedTuple):
    values: NDArray[Any]
    binary: bool

    def profile(self, former: Profile) -> Profile:
        known = self.values[~np.isnan(self.values)].astype(np.float64)
        moments = {"mean": known.mean(), "deviation": known.std()} if len(known) else {}
        return {"rows": len(self.values), "missing": 1 - len(known) / len(self.values), **moments}

    def changes(self, former: Profile, own: Profile) -> Iterator[str]:
        if "mean" in former and "mean" in own:
            old, new = former["mean"], own["mean"]
            error = math.hypot(*(p["deviation"] / p["rows"] ** 0.5 for p in (former, own)))
            scale = min(old, 1 - old) if self.binary else former["deviation"]
            if abs(new - old) > max(_MEAN * scale, _ERRORS * error):
                name, form = ("rate of positives", ".2%") if self.binary else ("mean", ".4g")
                yield f"its {name} went from {old:{form}} to {new:{form}}"


class Numbers(NamedTuple):
    values: NDArray[Any]

    def profile(self, former: Profile) -> Profile:
        known = self._known()
        points = known[np.arange(1, 20) * len(known) // 20] if len(known) else known
        shape = {"points": points.tolist(), "shares": self._shares(points).tolist()}
        return {"rows": len(self.values), "missing": 1 - len(known) / len(self.values), **shape}

    def changes(self, former: Profile, own: Profile) -> Iterator[str]:
        if former["points"] and own["points"]:
            gap = np.abs(self._shares(former["points"]) - former["shares"]).max()
            if gap > max(_SHAPE, _chance(0.5, former, own)):
                old, new = (
                    "{1:.4g} (most from {0:.4g} to {2:.4g})".format(*p["points"][1::8])
                    for p in (former, own)
                )
                yield f"its median went from {old} to {new}"

    def _known(self) -> NDArray[Any]:
        return np.sort(self.values[~np.isnan(self.values)])

    def _shares(self, points: Any) -> NDArray[Any]:
        """Of the values below each point, and of those up to it."""
        known = self._known()
        below = np.searchsorted(known, points, "left"), np.searchsorted(known, points, "right")
        return np.asarray(np.divide(below, max(len(known), 1)))


class Categories(NamedTuple):
    """A value keeps its code from day to day, and new ones follow. `texts` has those below `size`,
    but for any reserved codes at the start. A list that is empty counts as one missing value."""

    codes: NDArray[Any]
    size: int | None  # None if the codes are hashes, and so never new.
    texts: pa.Array | None

    def profile(self, former: Profile) -> Profile:
        reserved = self._reserved()
        codes = self.codes[self.codes != MISSING] if reserved else self.codes
        new = (codes >= (former.get("size") or math.inf)) | ((codes == UNKNOWN) & bool(reserved))
        values, counts = np.unique(codes[codes >= reserved], return_counts=True)
        shares = counts / max(len(codes), 1)
        common = zip(values[shares >= _COMMON].tolist(), shares[shares >= _COMMON], strict=True)
        return {
            "rows": len(self.codes),
            "missing": 1 - len(codes) / len(self.codes),
            "size": self.size,
            "new": new.sum() / max(len(codes), 1),
            "shares": {str(code): share for code, share in common},
        }

    def changes(self, former: Profile, own: Profile) -> Iterator[str]:
        if own["new"] - former["new"] > max(_NEW, _chance(0.5, former, own)):
            yield f"{own['new']:.0%} of its values are new ({former['new']:.0%} before)"
        old, new = former["shares"], own["shares"]
        pairs = {code: (old.get(code, 0), new.get(code, 0)) for code in old | new}
        gaps = {c: b - a for c, (a, b) in pairs.items() if _differ(a, b, _COMMON, former, own)}
        moved = max(sum(max(sign * gap, 0) for gap in gaps.values()) for sign in (1, -1))
        steep = any(abs(gap) > _STEP for gap in gaps.values())  # Not just another day's visitors.
        if moved > _SHAPE and steep and 1 not in (former["missing"], own["missing"]):
            code = max(gaps, key=lambda code: abs(gaps[code]))
            text = self.texts and show(self.texts[int(code) - self._reserved()].as_py())
            before, now = pairs[code]
            yield f"{text or 'one value'} went from {before:.0%} to {now:.0%} of its values"

    def _reserved(self) -> int:
        return self.size - len(self.texts) if self.size and self.texts is not None else RESERVED


Observed = Label | Numbers | Categories


def observe(rows: Dataset) -> dict[str, Observed]:
    """Each label, category, list and number. Times, and what histories give, always move."""
    encoder, (numbers, labels) = rows.encoder, rows.spread(_SAMPLED_LABELS)
    found: dict[str, Observed] = {
        label.name: Label(values, label.kind == "binary")
        for label, values in zip(encoder.labels, labels, strict=True)
    }
    derived = encoder.context.derived if encoder.context else []
    for feature, values in zip(encoder.schema.of(ScalarFeature), numbers, strict=True):
        if not isinstance(feature, Timestamp) and feature.name not in derived:
            found[feature.name] = Numbers(values[:: len(values) // SAMPLED_ROWS + 1])
    sample = rows.sample(SAMPLED_ROWS)[0]
    lengths = sample.lengths.reshape(-1, len(sample.dense))
    bags = np.split(sample.values, lengths.sum(axis=1).cumsum())
    for lookup in encoder.schema.of(Lookup):
        at, texts = encoder.keys.index(lookup.name), encoder.vocabularies.get(lookup.table)
        codes = np.append(bags[at], np.full(np.count_nonzero(lengths[at] == 0), MISSING))
        found[lookup.name] = Categories(codes, None, None)
        if texts:
            size, buffers = len(texts.offsets) - 1, map(pa.py_buffer, (texts.offsets, texts.data))
            known = pa.LargeStringArray.from_buffers(size, *buffers)
            found[lookup.name] = Categories(codes, RESERVED + size, known)
    return found


def compare(
    columns: Sequence[str], observed: Mapping[str, Observed], former: Profile | None
) -> tuple[Profile, dict[str, str]]:
    """The profile of data with these `columns`, and what has moved in each since the `former`."""
    profiles, moved = {}, dict[str, str]()
    before = former["profiles"] if former else {}
    for name, column in observed.items():
        profiles[name] = own = column.profile(old := before.get(name, {}))
        changes = list(column.changes(old, own)) if old else []
        if old and _differ(old["missing"], own["missing"], _MISSING, old, own):
            changes.insert(
                0, f"{own['missing']:.0%} of it is missing ({old['missing']:.0%} before)"
            )
        moved |= {name: "; ".join(changes)} if changes else {}
    if earlier := former and former.get("columns"):
        moved |= {name: "it is gone" for name in earlier if not find_column(name, columns)}
        new = (name for name in columns if not find_column(name, earlier))
        moved |= {name: "it is new, and is not read" for name in new if name not in observed}
    return {"columns": columns, "profiles": profiles}, moved


def _differ(old: float, new: float, least: float, *profiles: Profile) -> bool:
    return abs(new - old) > max(least, _chance((old + new) / 2, *profiles))


def _chance(share: float, *profiles: Profile) -> float:
    """How far two samples' shares may differ by chance."""
    return _ERRORS * math.sqrt(share * (1 - share) * sum(1 / each["rows"] for each in profiles))
