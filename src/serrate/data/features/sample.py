"""The first cells of a column, from which the kinds of feature recognise their own.

They are read as text whatever the file's format, so Parquet and CSV give the same roles.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.values.cells import DASHES, MISSING_NUMBERS, Notation
from serrate.data.values.chunks import DECLARED_TYPE
from serrate.data.values.columns import BadCells, Floats, as_numbers, as_texts

MOST = 0.9  # A column that is this much numbers or dates is one, and its other cells are bad.

_MARKED = ".*[%:].*"  # A percentage or a duration.


@dataclass(frozen=True)
class Guess:
    role: str
    remark: str = ""  # Why it is left out, or what is doubtful.
    settings: Mapping[str, Any] = field(default_factory=dict)  # For those that the user left unset.


@dataclass
class Sample:
    name: str
    parts: Sequence[pa.Array]  # One for each chunk.
    target: Floats | None = None  # The first label of the same rows, which only breaks ties.
    date_format: str | None = None
    rules: int = 2  # See `Reading.rules`.
    settle: Callable[[], str | None] = lambda: None  # The form of its dates, by all its rows.

    @cached_property
    def typed(self) -> pa.Array:
        """The part whose type counts. Files may differ, and one with no values has no say."""
        return max(
            self.parts,
            key=lambda part: (pa.types.is_nested(part.type), part.null_count < len(part)),
        )

    @property
    def nested(self) -> bool:
        """Whether it holds lists or records. If so, it has no texts."""
        return bool(pa.types.is_nested(self.typed.type))

    @property
    def declared(self) -> str | None:
        """The type in a header such as `genre:token_seq`."""
        found = DECLARED_TYPE.search(self.name)
        return found[1] if found and self.rules >= 2 else None

    @cached_property
    def words(self) -> str:
        """The name in plain words: `user id` for `userID`."""
        name = self.name.rpartition(":")[0] if self.declared else self.name
        return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()

    @cached_property
    def texts(self) -> pa.Array:
        texts = pa.concat_arrays([as_texts(part).cast(pa.large_string()) for part in self.parts])
        texts = pc.utf8_trim_whitespace(texts).fill_null("")
        if self.rules < 2:  # Then they were words like any other.
            return pc.if_else(pc.is_in(texts, pa.array(DASHES)), "dash", texts)
        return texts

    @cached_property
    def common(self) -> list[str]:
        return commonest(self.texts)

    @cached_property
    def numbers(self) -> Floats | None:
        """The cells as numbers, if this is a column of them."""
        texts, common = self.texts, self.common
        first = lenient_numbers(pa.array(common[:50]))
        if np.isnan(first).mean() > 0.5 or not np.isfinite(first).any():
            return None
        numbers = lenient_numbers(texts)
        unread = texts.filter(np.isnan(numbers))
        others = np.sum(~np.asarray(pc.is_in(pc.utf8_lower(unread), pa.array(MISSING_NUMBERS))))
        few = others and len(np.unique(numbers)) <= 10  # Such as 1, 2, 3 and "more".
        lists = any(text.count(",") > 4 for text in common)  # Not thousands, but 101,102,103,...
        mostly = others <= (1 - MOST) * (len(texts) - len(unread) + others)
        # Such as 55:10 among 1:02:03, or <1% among 12%: no mistakes, and so not to be refused.
        forms = others and are_marked(common) and share(commonest(unread), _MARKED)
        codes = self.rules >= 2 and others and _are_codes(commonest(unread), numbers)
        return numbers if mostly and not (few or lists or forms or codes) else None


def _are_codes(others: list[str], numbers: Floats) -> bool:
    """Whether the texts among numbers are such as 43965136X, 10.1.2 or 7|12, and so no slips."""
    if len(others) > 1 and share(others, r"\d+(\.\d+){2,}|\d+([|^]\d+)+") > 0.5:
        return True
    whole = not (numbers[np.isfinite(numbers)] % 1).any()
    return whole and share(others, r"(?=.*\d{3})(?=.*[A-Z])[A-Z\d_-]+|\d{4,}[a-z]") > 0.5


def commonest(texts: pa.Array, count: int = 300) -> list[str]:
    """The most frequent distinct texts that are not marks of a missing value."""
    counted = pc.value_counts(texts)
    order = np.argsort(-counted.field("counts").to_numpy(), kind="stable")[:count]
    found = counted.field("values").take(order).to_pylist()
    return [text for text in found if text.lower() not in MISSING_NUMBERS]


def share(texts: list[str], pattern: str) -> float:
    matches = re.compile(pattern, re.DOTALL).fullmatch
    return sum(map(bool, map(matches, texts))) / max(len(texts), 1)


def are_marked(common: list[str]) -> bool:
    return share(common, _MARKED) > 0.5


def lenient_numbers(texts: pa.Array) -> Floats:
    """The texts as numbers, with NaN for those that are not."""
    lenient = Notation(comma="thousands")
    try:
        return as_numbers(texts, lenient)
    except BadCells as bad:
        unread = np.isin(np.arange(len(texts)), bad.positions)
        return as_numbers(pc.if_else(unread, None, texts), lenient)
