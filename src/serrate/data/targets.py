"""What an objective may ask of the data beside its features: labels, sample weights and groups.

Data may be prepared with none of them.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.values.cells import BadCell, Notation, number_of, respell, show
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import (
    LARGEST,
    Column,
    Floats,
    Singles,
    Values,
    as_numbers,
    as_texts,
    for_each_value,
    refuse,
)
from serrate.data.values.doubts import doubt
from serrate.data.values.keys import Cells, Longs
from serrate.data.values.plain_numbers import read_plain_numbers
from serrate.errors import SerrateError

_TRUTHS = dict.fromkeys(["yes", "y", "t"], 1.0) | dict.fromkeys(["no", "n", "f"], 0.0)
_USUAL_PAIRS = ({0.0, 1.0}, {-1.0, 1.0})
_MISSING = "the label is missing. Fill it in"
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    ">=": operator.ge, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
    ">": operator.gt, "<": operator.lt, "=": operator.eq,
}  # fmt: skip

Loss = Literal["squared", "poisson"]
LABEL_SUMS = 5


@dataclass
class Label:
    """What is predicted. A binary label with no `negative` is `positive` against all the rest.

    If it is `compared`, `positive` is a comparison such as `>=4`. A regression takes the squared
    error unless its `loss` is Poisson's, which `fit` chooses for a skewed one if none is given.
    """

    name: str
    kind: Literal["binary", "regression"]
    positive: str | None = None
    negative: str | None = None
    mean: float = 0.0
    std: float = 1.0
    compared: bool = False
    loss: Loss | None = None

    def fit(self, sums: Floats) -> None:
        """From its column of `label_sums`."""
        rows, *powers, negatives = sums
        if not rows:
            raise SerrateError(f"The label {self.name!r} is empty in every training row. Drop it.")
        mean, square, cube = (power / rows for power in powers)
        # Rounded, since the sums' last bits depend on how the rows were cut into chunks.
        self.mean, self.std = np.array([mean, max(square - mean**2, 0) ** 0.5], "f4").tolist()
        if self.compared and not self.std:
            raise SerrateError(
                f"The label {self.name!r} is {'always' if mean else 'never'} {self.positive} in the"
                " training rows, so there is nothing to learn. Change --positive."
            )
        skewed = cube - 3 * mean * square + 2 * mean**3 > self.std**3 and self.std > mean / 2
        suits = self.kind == "regression" and skewed and not negatives
        self.loss = "poisson" if self.loss == "poisson" or (suits and not self.loss) else None

    def state(self) -> dict[str, Any]:
        """The stored form, which names the later fields only where they are set."""
        return {k: v for k, v in asdict(self).items() if v or k not in ("compared", "loss")}

    def describe(self) -> str:
        if self.kind == "regression":
            loss = ", Poisson loss" * (self.loss == "poisson")
            return f"regression, mean {self.mean:.4g}, deviation {self.std:.4g}{loss}"
        negative = "all others" if self.negative is None else show(self.negative)
        return f"{show(self.positive)} is positive ({self.mean:.1%}), {negative} negative"


class Targets(NamedTuple):
    labels: Singles  # [B, K], and NaN where a row has none for a task
    weights: Singles | None
    groups: Longs | None

    def select(self, rows: slice) -> "Targets":
        return Targets._make(None if part is None else part[rows] for part in self)


def read_targets(
    chunk: Chunk,
    labels: Sequence[Label],
    weight: str | None,
    group: str | None,
    respelled: bool,
    gaps: bool = False,
) -> Targets:
    """With `gaps`, an empty label is no fault."""
    values, notation = np.empty((len(chunk), len(labels)), np.float32), chunk.notation
    for at, label in enumerate(labels):
        values[:, at] = chunk.read(label.name, partial(as_labels, label=label, notation=notation))
        if not gaps:
            refuse(np.isnan(values[:, at]), _MISSING, label.name)
        if label.kind == "regression":
            _doubt_outliers(label, values[:, at])
    weights = np.ones(len(chunk), np.float32) if weight else None
    if weight and weight not in chunk.skipped.absent:
        weights = chunk.read(weight, partial(_as_weights, notation=notation))
    keys = chunk.read(group, partial(Values.of, respelled=respelled)).keys if group else None
    return Targets(values, weights, None if keys is None else (keys >> 1).astype(np.int64))


def label_sums(labels: Singles, training: NDArray[np.bool_]) -> Floats:
    """[LABEL_SUMS, K]: each label's training values to the powers 0 to 3, and how many of all its
    values are negative."""
    values = labels[training].astype(np.float64)
    gaps = np.isnan(values)
    values[gaps] = 0
    squares = np.square(values)
    return np.stack([x.sum(0) for x in (~gaps, values, squares, squares * values, labels < 0)])


def meaning_of(text: str | None) -> float | str | None:
    """What labels are compared by: `1`, `1.0`, `TRUE` and `yes` are one value."""
    word = respell(text or "").strip().casefold()
    try:
        number = _TRUTHS[word] if word in _TRUTHS else number_of(word, Notation(comma="decimal"))
    except BadCell:
        return word
    return number if not math.isnan(number) else word if word in ("none", "-") else None


def is_settled(counts: Mapping[str | None, int]) -> bool:
    """Whether more rows could not change what `fit_label` decides from these."""
    return len(counts) > 1000 or set(map(meaning_of, counts)) - {None} in _USUAL_PAIRS


def divides(positive: str | None, counts: Mapping[str | None, int], comparing: bool) -> bool:
    """Whether `positive` is one of a label's values, or else holds for just some of them."""
    meanings = set(map(meaning_of, counts))
    if meaning_of(positive) in meanings:
        return True
    if not (comparing and (comparison := _comparison(positive))):
        return False
    holds, bound = comparison
    return len({holds(each, bound) for each in meanings if type(each) is type(bound)}) > 1


def _comparison(text: str | None) -> tuple[Callable[[Any, Any], Any], float | str] | None:
    """The operator and the bound of a text such as `>=4`. Words are only equal or not."""
    if not (found := re.fullmatch(rf"\s*(?!=[<>])({'|'.join(_COMPARISONS)})(.+)", text or "")):
        return None
    holds, bound = _COMPARISONS[found[1]], meaning_of(found[2])
    comparable = isinstance(bound, float) or holds in (operator.eq, operator.ne)
    return (holds, bound) if comparable and bound is not None else None


def fit_label(
    name: str, counts: Mapping[str | None, int], positive: str | None, task: str | None
) -> Label:
    """Choose a label's kind and classes from how often each of its texts occurs."""
    values, spelled = Counter[Any](), dict[Any, str]()
    for text, count in counts.items():
        if text and (meaning := meaning_of(text)) is not None:
            values[meaning] += count
            spelled.setdefault(meaning, text.strip())
    ranked = sorted(values, key=lambda value: (-values[value], str(value)))
    listed = ", ".join(show(spelled[value]) for value in ranked[:8]) + ", ..." * (len(ranked) > 8)
    numbers = [value for value in ranked if isinstance(value, float)]
    if len(ranked) < 2:
        held = f"is {listed} in every row" if ranked else "is empty"
        raise SerrateError(
            f"The label {name!r} {held}, so there is nothing to learn. Check --label."
        )
    if task == "regression" and positive is not None:
        raise SerrateError(
            f"The label {name!r} is a regression, so it has no --positive. Drop one."
        )
    if task == "regression":
        return Label(name, "regression")
    if positive is not None:
        if (chosen := meaning_of(positive)) not in values:
            comparison = _comparison(positive)
            if comparison and (numbers or isinstance(comparison[1], str)):
                return Label(name, "binary", positive.strip(), compared=True)
            raise SerrateError(
                f"The label {name!r} is never {positive!r}. Give --positive one of: {listed}"
                f"{'; or a comparison, such as >=4, in quotes' * bool(numbers)}."
            )
        rest = [spelled[value] for value in ranked if value != chosen]
        return Label(name, "binary", spelled[chosen], rest[0] if len(rest) == 1 else None)

    # A few stray values do not make another kind of label: they are bad cells, named when met.
    pair = numbers if len(numbers) == 2 else ranked[:2]
    share = sum(values[value] for value in pair) / values.total()
    if share >= 0.5 if pair is numbers else share >= 0.98 and len(ranked) <= 4:
        negative, chosen = sorted(pair) if set(pair) <= set(numbers) else pair
        inverted = len(numbers) < 2 and (chosen == 0 or negative == 1)
        if inverted or _denies(str(chosen), str(negative)):
            negative, chosen = chosen, negative
        return Label(name, "binary", spelled[chosen], spelled[negative])
    if task is None and len(numbers) > 3 and sum(values[n] for n in numbers) > values.total() / 2:
        return Label(name, "regression")
    raise SerrateError(
        f"The label {name!r} has more than two values: {listed}. Say which one counts as 1 with"
        f" --positive{', or predict it as a number with --task regression' * (len(numbers) > 2)}."
    )


def _denies(word: str, other: str) -> bool:
    """As `no_click` and `nein` do, or `unclicked` beside `clicked`."""
    form = (
        rf"(no|non|not|un)[\W_].*|neg.*|nein|non|falsch|faux|(no|non|not|un|dis){re.escape(other)}"
    )
    return bool(re.fullmatch(form, word))


def as_labels(column: Column, label: Label, notation: Notation) -> Floats:
    """An empty one is NaN."""
    if label.kind == "regression":
        numbers = as_numbers(column, notation)
        refuse(np.abs(numbers) > LARGEST**0.5, "the label is infinite, or its square is. Mend it")
        if label.loss == "poisson":
            refuse(numbers < 0, "the label is negative. Mend it, train with --loss squared")
        return numbers
    if label.compared and (comparison := _comparison(label.positive)):
        return _compare(column, notation, *comparison)
    classes = meaning_of(label.negative), meaning_of(label.positive)
    if isinstance(column, Cells) and classes == (0, 1):  # Nearly every log, so worth a short cut.
        numbers = read_plain_numbers(column, None)
        if ((numbers == 0) | (numbers == 1)).all():
            return numbers
    return np.asarray(for_each_value(as_texts(column), partial(_class_of, label), pa.float64()))


def _doubt_outliers(label: Label, values: Singles) -> None:
    known = values[~np.isnan(values)]
    gaps = np.abs(known - np.median(known)) if len(known) else known
    if gaps.any() and gaps.max() > 1e5 * np.quantile(gaps[gaps > 0], 0.9, method="lower"):
        doubt(
            f"some values of the label {label.name!r} lie over 100,000 times as far out as nine in"
            " ten, and will swamp the loss. Mend them, or take the label's logarithm."
        )


def _compare(
    column: Column, notation: Notation, holds: Callable[[Any, Any], Any], bound: float | str
) -> Floats:
    def outcome(text: str | None) -> float:
        return math.nan if (meaning := meaning_of(text)) is None else float(holds(meaning, bound))

    if isinstance(bound, str):
        return np.asarray(for_each_value(as_texts(column), outcome, pa.float64()))
    if not isinstance(column, Cells) and column.type == pa.float32():
        bound = float(np.float32(bound))  # Its 0.7 lies below a double's.
    numbers = as_numbers(column, notation)
    return np.where(np.isnan(numbers), np.nan, holds(numbers, bound))


def _class_of(label: Label, text: str | None) -> float:
    meaning = meaning_of(text)
    if meaning is None:
        return math.nan
    if meaning == meaning_of(label.positive):
        return 1.0
    if label.negative is None or meaning == meaning_of(label.negative):
        return 0.0
    raise BadCell(
        f"the label is {show(text)}, which is neither {label.positive!r} nor {label.negative!r}."
        " Mend it, train with --positive or --task regression"
    )


def _as_weights(column: Column, notation: Notation) -> Singles:
    weights = as_numbers(column, notation)
    valid = (weights >= 0) & (weights <= LARGEST)
    refuse(~valid, "a sample weight must be a finite number, 0 or more. Mend it")
    return weights.astype(np.float32)
