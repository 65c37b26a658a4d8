"""Lists: any number of texts a row, such as tags or a history, perhaps with a weight for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.features.feature import (
    JSON_SCALAR,
    BagFeature,
    Description,
    Feature,
    Items,
    Observed,
    Record,
    SparseFeature,
)
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import MOST, Guess, Sample, share
from serrate.data.features.vocabulary import VOCABULARY_KEYS
from serrate.data.values.cells import BLANKS, BadCell, Notation, bracketed, items_of, number_of
from serrate.data.values.chunks import Chunk
from serrate.data.values.columns import (
    LARGEST,
    BadCells,
    Floats,
    Values,
    as_lists,
    as_numbers,
    as_texts,
    is_list,
    refuse,
)
from serrate.data.values.keys import Cells
from serrate.errors import SerrateError

_BAD_WEIGHT = "an item's weight is missing or infinite. Mend it"
_UNEVEN_WEIGHTS = "the list and its weights differ in length. Give each item one weight"
_OWN_KEYS = ("separator", "ordered", "max_length", "weights", "weight_separator")


@dataclass
class List(BagFeature):
    separator: str = "|"
    ordered: bool = False
    max_length: int | None = None  # The last items are kept.
    weights: str | None = None  # A column with a weight for each item,
    weight_separator: str | None = None  # or what stands between an item and its weight.
    mean_length: float = 1.0

    role, section = "list", "lists"
    keys = VOCABULARY_KEYS | {"table", *_OWN_KEYS}
    guesses_settings = True
    json_schema: ClassVar[Record] = {
        "type": ["array", *JSON_SCALAR["type"]],
        "items": JSON_SCALAR,
        "description": "A list, or its items as delimited text.",
    }

    @property
    def weighted(self) -> bool:
        return bool(self.weights or self.weight_separator)

    @classmethod
    def by_type(cls, sample: Sample) -> Guess | None:
        if is_list(sample.typed.type):
            items = sample.typed.flatten()
        elif sample.nested or sample.declared == "token":
            return None
        elif sample.declared == "token_seq":
            found = _guess_separator(sample)
            spaced = found not in ("|", "^") and " " in "".join(sample.common)
            return Guess(cls.role, settings={"separator": " " if spaced or not found else found})
        elif not pa.types.is_dictionary(sample.typed.type) and _are_printed(sample):
            found_items = (item for text in sample.common for item in _items(text, sample.rules))
            items = pa.array(found_items, pa.string())
        else:
            return None
        if pa.types.is_nested(items.type):
            return Guess("ignore", f"lists of {items.type} cannot be read")
        if share(Sample(sample.name, [items]).common, r"-?\d+\.\d*[1-9]\d*(e-?\d+)?") > 0.5:
            return Guess("ignore", "lists of fractions can only be another list's weights")
        return Guess(cls.role)

    @classmethod
    def by_text(cls, sample: Sample) -> Guess | None:
        separator = _guess_separator(sample)
        return Guess(cls.role, settings={"separator": separator}) if separator else None

    @classmethod
    def assume(cls, sample: Sample) -> Guess:
        return (None if sample.nested else cls.by_text(sample)) or Guess(cls.role)

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> list[Self]:
        given = {key: settings[key] for key in _OWN_KEYS if key in settings}
        feature = cls(name, plan.vocabulary(name, settings), **given)
        if feature.weights and feature.weight_separator:
            raise SerrateError(f"[features.{name}] has weights and weight_separator. Drop one.")
        feature.weights = feature.weights and plan.column(feature.weights)
        return [feature]

    def inputs(self) -> dict[str, str]:
        return {name: self.role for name in (self.name, self.weights) if name}

    def parse(self, chunk: Chunk, respelled: bool) -> Items:
        split = partial(as_lists, separator=self.separator, rules=self.rules)
        items, lengths = chunk.read(self.name, split)
        rows = np.repeat(np.arange(len(lengths)), lengths)

        def read(name: str, convert: Callable[[], Any]) -> Any:
            """Convert the items, and blame a bad one on its row."""
            try:
                return convert()
            except BadCells as cells:
                raise BadCells(rows[cells.positions], str(cells), name) from None

        texts, weights = read(self.name, partial(as_texts, items)), None
        if self.weights:
            given, counts = chunk.read(self.weights, split)
            refuse(counts != lengths, _UNEVEN_WEIGHTS, self.weights)
        elif self.weight_separator:
            texts, given = _split_weights(texts, self.weight_separator)
        if self.weighted:
            weights = read(self.weights or self.name, partial(_as_weights, given, chunk.notation))
        kept = np.asarray(pc.binary_length(pc.utf8_trim(texts, BLANKS)).fill_null(0)) > 0
        if self.max_length:
            ends = np.cumsum(np.bincount(rows[kept], minlength=len(lengths)))
            kept &= ends[rows] - np.cumsum(kept) < self.max_length
        return Items(
            Values.of(texts if kept.all() else texts.filter(pa.array(kept)), respelled),
            np.bincount(rows[kept], minlength=len(lengths)),
            None if weights is None else weights[kept].astype(np.float32),
        )

    def parse_record(self, record: Record) -> tuple[list[str], list[float]]:
        items, given = items_of(record[self.name], self.separator, self.rules), []
        if self.weights:
            given = items_of(record[self.weights], self.separator, self.rules)
            if len(given) != len(items):
                raise BadCell(_UNEVEN_WEIGHTS)
        elif self.weight_separator:
            pairs = [[*item.rsplit(self.weight_separator, 1), "1"] for item in items]
            items, given = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        elif all(map(str.strip, items)):  # No item is blank.
            return items[-(self.max_length or 0) :], []
        weights = list(map(number_of, given))
        if not all(abs(weight) <= LARGEST for weight in weights):
            raise BadCell(_BAD_WEIGHT)
        kept = [at for at, item in enumerate(items) if item.strip(BLANKS)]
        kept = kept[-(self.max_length or 0) :]
        return [items[at] for at in kept], [weights[at] for at in kept] if weights else []

    def fit(self, observed: Observed, plan: Plan) -> None:
        self.mean_length = observed.items / observed.rows

    def sparse(self, earlier: Mapping[str, SparseFeature]) -> SparseFeature:
        shape = self.ordered, self.weighted, self.mean_length
        return SparseFeature(self.name, self.table, "list", tuple(self.inputs()), *shape)

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        details = [f"{self.mean_length:.1f} items a row"]
        details += ["in order"] * self.ordered + ["weighted"] * self.weighted
        beside = [Description(self.weights, "weights", [f"of {self.name}"])] if self.weights else []
        return [Description(self.name, self.role, details, self.table, self.name), *beside]

    def recipe(self, features: Sequence[Feature]) -> Settings:
        return {"separator": self.separator}


def _are_printed(sample: Sample) -> bool:
    common = sample.common
    if sample.rules >= 2 and "," in "".join(common):
        common = list(map(bracketed, common))
    return share(common, r"\[.*\]") >= MOST or share(common, r'\[".*"\]') > 0.2


def _guess_separator(sample: Sample) -> str | None:
    """`|` is taken at its word. Commas and spaces occur in names too, and need more evidence."""
    common, later = sample.common, sample.rules >= 2
    if sum("|" in text for text in common) >= max(1, len(common) / 50):
        return "|"
    written = Cells.from_arrow(sample.texts).data  # The commonest cells may all be single items.
    for separator in (mark for mark in "|^\x02" if later and ord(mark) in written):
        between = pc.match_substring_regex(sample.texts, rf"\S\x{ord(separator):02x}[\pL\d]")
        if between.true_count >= max(1, pc.not_equal(sample.texts, "").true_count / 50):
            return separator
    for separator in filter("".join(common).__contains__, ";, #~" if later else ";, "):
        lists = [[item.strip() for item in text.split(separator)] for text in common]
        items = {item for found in lists for item in found}
        lengths = set(map(len, lists))
        if np.mean([len(found) > 1 for found in lists]) <= 0.2:
            continue
        uneven, are_ids = len(lengths) > 1, share(list(items), r"[^\W\d]*\d[\w.:-]*") == 1
        if are_ids and max(lengths) > (2 if uneven else 3):
            return separator
        if uneven and separator in ";," and len(items) < len(common):
            return separator
    return None


def _items(text: str, rules: int) -> list[str]:
    try:
        return items_of(text, "|", rules)
    except BadCell:  # It is named, with its line, when the column is read.
        return []


def _split_weights(texts: pa.Array, separator: str) -> tuple[pa.Array, pa.Array]:
    pairs = pc.split_pattern(texts.fill_null(""), separator, max_splits=1, reverse=True)
    has_weight = pc.list_value_length(pairs).to_numpy() == 2
    lasts = pairs.flatten().take(pairs.offsets.to_numpy()[1:] - 1)
    return pc.list_element(pairs, 0), pc.if_else(has_weight, lasts, "1")


def _as_weights(column: pa.Array, notation: Notation) -> Floats:
    weights = as_numbers(column, notation)
    refuse(~(np.abs(weights) <= LARGEST), _BAD_WEIGHT)
    return weights
