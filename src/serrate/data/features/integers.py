"""Whether whole numbers are quantities or ids, when their column's name does not say.

Neighbouring quantities behave alike: they are about as frequent, and have about the same labels.
Neighbouring ids have nothing to do with each other. A wrong answer costs little for a column with
few values, as each then has its own row either way, in a vocabulary or as a bucket.
"""

import numpy as np

from serrate.data.values.columns import Floats
from serrate.data.values.keys import Longs

FEW_VALUES = 128


def are_quantities(values: Floats, target: Floats | None) -> bool:
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    span = distinct[-1] - distinct[0] + 1
    if len(distinct) <= 2:
        return len(distinct) == 1
    if len(distinct) == len(values) and (span <= 2 * len(values) or (np.diff(values) > 0).all()):
        return False  # Row numbers.
    if _are_counts(distinct, counts):
        return True
    if len(distinct) <= 16 or _roughness(distinct, counts) > 0.15:
        return False
    if target is not None and len(distinct) > FEW_VALUES:
        trend, scatter, doubt = _effects(codes, target)
        if trend > 3 * max(scatter, 1):
            return True
        if scatter > 1 + 4 * doubt:
            return False
    evenness = np.abs(np.cumsum(counts) / len(values) - (distinct - distinct[0] + 1) / span).max()
    if evenness < max(0.03, 2 / len(values) ** 0.5):  # Ids are dealt evenly; few quantities are.
        return len(distinct) <= FEW_VALUES or (len(distinct) > 0.9 * len(values) and span < 1e7)
    return True


def are_long_ids(values: Floats) -> bool:
    """Quantities of seven digits and more do not repeat, unless they are round or are times."""
    distinct = np.unique(values)
    if len(distinct) <= 2 or (distinct % 1).any() or np.quantile(distinct, 0.1) < 1e6:
        return False
    low, high = distinct[0], distinct[-1]
    clock = low > 6e8 and high - low < low / 2 and len(distinct) > max(len(values) / 2, FEW_VALUES)
    sparse = high - low > 100 * len(values)  # Chance alone would then repeat one in 200.
    repeats = len(distinct) < (0.95 if sparse else 0.5) * len(values)
    return bool(repeats and not clock and np.mean(distinct % 10 == 0) < 0.5)


def _are_counts(distinct: Floats, counts: Longs) -> bool:
    """Counts and amounts pile up at or near zero, and thin out from there."""
    mode = int(counts.argmax())
    if not -1 <= distinct[mode] <= 2 or len(distinct) < mode + 4:
        return False
    if distinct[mode] == 0 and counts[mode] > counts.sum() / 2 and len(distinct) > 64:
        return True
    following = slice(mode + 1, mode + 4)
    steps = np.diff(distinct[mode : mode + 4])
    thinning = (np.diff(counts[following]) <= 2 * np.sqrt(counts[following][1:])).all()
    tail = distinct[-1] - distinct[0] >= 1.1 * len(distinct) or len(distinct) <= FEW_VALUES
    return bool((steps == 1).all() and thinning and tail and counts[mode] > 3 * np.median(counts))


def _roughness(distinct: Floats, counts: Longs) -> float:
    """The share of rows whose value is much more or less frequent than the next, beyond chance."""
    plain = counts[distinct % 5 != 0]  # People round amounts.
    steps, pairs = np.abs(np.diff(plain)), plain[1:] + plain[:-1]
    jumps = (steps > 2.5 * np.sqrt(pairs)) & (steps > pairs / 4)
    return float(pairs[jumps].sum() / max(pairs.sum(), 1))


def _effects(codes: Longs, target: Floats) -> tuple[float, float, float]:
    """How much the label varies between sixteen ranges of values, and between the values within a
    range, each as a multiple of what chance gives; and the standard error of the second."""
    counts = np.bincount(codes)
    ranges = ((np.cumsum(counts) - counts) * 16 // len(codes))[codes]
    noise = target - target.mean()

    def explained(groups: Longs) -> tuple[float, int]:
        sizes = np.bincount(groups)
        sums = np.bincount(groups, noise)[sizes > 0]
        return float((sums**2 / sizes[sizes > 0]).sum()), len(sums)

    (coarse, bands), (fine, values) = explained(ranges), explained(codes)
    variance = float(noise.var()) or 1.0
    within = max(values - bands, 1)
    return (
        coarse / max(bands - 1, 1) / variance,
        (fine - coarse) / within / variance,
        (2 / within) ** 0.5,
    )
