"""A column's role, from its name and a sample of its cells.

The sample is read as text whatever the file's format, so Parquet and CSV give the same roles.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.data.features.integers import are_quantities
from serrate.data.settings import Role
from serrate.data.values.cells import (
    DAY_FIRST,
    MISSING_NUMBERS,
    MONTH_FIRST,
    BadCell,
    Notation,
    items_of,
    moment_of,
    show,
)
from serrate.data.values.columns import BadCells, Floats, as_numbers, as_texts, is_list
from serrate.errors import SerrateError

_MOST = 0.9  # A column that is this much numbers or dates is one, and its other cells are bad.
_ID_WORDS = (
    "id|uid|uuid|guid|sku|code|zip|zipcode|postcode|key|idx|type|category|cat|class|hash|sparse"
)
_THINGS = (
    "user|item|movie|product|customer|session|ad|campaign|publisher|advertiser|site|app|device|shop"
    "|store|brand|author|artist|city|country|region|state|occupation|gender|genre|channel|ip|os|pos"
)
_QUANTITY_WORDS = (
    "n|num|count|counts|cnt|total|sum|amount|price|cost|age|qty|quantity|duration|length|size|score"
    "|income|salary|balance|distance|days|hours|minutes|seconds|views|clicks|dense"
)
_TIME_WORDS = "time|timestamp|ts|date|datetime|dt|epoch|created|updated|at|day|hour"
_DATE = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?![\d.])"
    r"|\d\d?[- ][A-Z][a-z]+[- ]\d{4}|[A-Z][a-z]+ \d\d?, \d{4}"
)
_FRAME_INDEX = re.compile(r"unnamed_0|Unnamed: 0(\.\d)?|__index_level_0__|index")
_SERIAL_REMARK = "looks like a spreadsheet's dates; if so, give it the role timestamp in a recipe"
_MARKED = ".*[%:].*"  # A percentage or a duration.
_WITH_UNIT = re.compile(r"-?[\d.,]+ [^\W\d]{1,3}")


@dataclass(frozen=True)
class Guess:
    role: Role
    separator: str = "|"
    format: str | None = None
    remark: str = ""  # Why it is left out, or what is doubtful.


def guess_role(
    name: str, parts: Sequence[pa.Array], target: Floats | None, date_format: str | None
) -> Guess:
    """`target` is the first label of the same rows, if known. It only breaks ties."""
    # Files may differ in format, and a part with no values has no type to speak of.
    typed = max(
        parts, key=lambda part: (pa.types.is_nested(part.type), part.null_count < len(part))
    )
    kind = typed.type
    if is_list(kind):
        return _guess_list(typed.flatten(), "|")
    if pa.types.is_nested(kind):
        return Guess("ignore", remark="nested fields are not read; save each as a column")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return Guess("timestamp")
    texts = join_texts(parts)
    common = commonest(texts)
    if not common or pa.types.is_dictionary(kind):
        return Guess("categorical")
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    if _share(common, r"\[.*\]") >= _MOST or _share(common, r'\[".*"\]') > 0.2:
        return _guess_list(pa.array([i for text in common for i in _items(text)], pa.string()), "|")
    named = bool(re.search(rf"\b({_TIME_WORDS})\b", words))
    if dated := guess_timestamp(name, texts, common, date_format, named):
        return dated
    if (numbers := _as_column_of_numbers(texts, common)) is not None:
        if _FRAME_INDEX.fullmatch(name):
            return Guess("ignore", remark="a data frame's index")
        role: Role = "numeric" if _is_numeric(words, common, numbers, target) else "categorical"
        if not _may_be_serial_days(words, numbers):
            return Guess(role)
        if re.search(r"\b(date|datetime|timestamp)\b|\b(at|dt|ts)$", words):
            return Guess("timestamp")
        return Guess(role, remark=_SERIAL_REMARK)
    if len(common) > 10 and _share(common, r"-?[\d.,]+ ?%|\d+:\d\d:\d\d") > 0.5:
        return Guess("categorical", remark="looks like numbers, some in another form; mend those")
    if separator := guess_separator(common):
        return Guess("list", separator)
    if len(common) > 10 and _share(common, r"\d\d([-/.])\d\d\1\d\d.*") >= _MOST:
        return Guess("categorical", remark="looks like dates; give their form with --date-format")
    if len(common) > 10 and _share(common, _WITH_UNIT.pattern) > 0.2:
        return Guess("categorical", remark="looks like numbers with units; remove them")
    if len(common) > 100 and _share(common, r"\d+:[0-5]\d") >= _MOST:
        return Guess("categorical", remark="looks like times; as H:MM:SS they are read as numbers")
    if _share(common, r"\S+ \S+ \S.*") > 0.2 and len(texts.unique()) > max(len(texts) / 2, 50):
        return Guess("categorical", remark='looks like free text; separator = " " makes it a list')
    return Guess("categorical")


def join_texts(parts: Sequence[pa.Array]) -> pa.Array:
    texts = pa.concat_arrays([as_texts(part).cast(pa.large_string()) for part in parts])
    return pc.utf8_trim_whitespace(texts).fill_null("")


def commonest(texts: pa.Array, count: int = 300) -> list[str]:
    """The most frequent distinct texts that are not marks of a missing value."""
    counted = pc.value_counts(texts)
    order = np.argsort(-counted.field("counts").to_numpy(), kind="stable")[:count]
    found = counted.field("values").take(order).to_pylist()
    return [text for text in found if text.lower() not in MISSING_NUMBERS]


def guess_separator(common: list[str]) -> str | None:
    """`|` is taken at its word. Commas and spaces occur in names too, and need more evidence."""
    if sum("|" in text for text in common) >= max(1, len(common) / 50):
        return "|"
    for separator in filter("".join(common).__contains__, ";, "):
        lists = [[item.strip() for item in text.split(separator)] for text in common]
        items = {item for found in lists for item in found}
        lengths = set(map(len, lists))
        if np.mean([len(found) > 1 for found in lists]) <= 0.2:
            continue
        uneven, are_ids = len(lengths) > 1, _share(list(items), r"[^\W\d]*\d[\w.:-]*") == 1
        if are_ids and max(lengths) > (2 if uneven else 3):
            return separator
        if uneven and separator != " " and len(items) < len(common):
            return separator
    return None


def guess_timestamp(
    name: str, texts: pa.Array, common: list[str], date_format: str | None, named: bool
) -> Guess | None:
    """How to read the texts as moments, if they are. Bare digits need a name that says so."""
    if date_format and _share_of_dates(common, date_format) > _share_of_dates(common, None):
        return Guess("timestamp", format=date_format)
    if _share(common, r"(9\d{8}|[12]\d{9})(\d{3}){0,3}(\.\d+)?") == 1:
        return Guess("timestamp") if named or _is_unnamed_clock(name, _numbers(texts)) else None
    if named and _share(common, r"\d{8}") == 1:
        forms: Sequence[str | None] = ["%Y%m%d"] * (_share(common, "(19|20).*") == 1) + ["%y%m%d%H"]
        form = next((form for form in forms if _share_of_dates(common, form) == 1), None)
        return Guess("timestamp", format=form) if form else None
    if _share(common, f"({_DATE.pattern}).*") < _MOST:
        return None
    if _share_of_dates(common, None) >= _MOST:
        return Guess("timestamp")
    days = commonest(pc.list_element(pc.split_pattern(texts, " "), 0), 3000)
    if _share(days, r"\d\d\.\d\d\.\d\d") == 1 == _share_of_dates(days, "%d.%m.%y"):
        return Guess("timestamp", format="%d.%m.%y")
    for day_first, month_first in zip(DAY_FIRST, MONTH_FIRST, strict=True):
        by_day, by_month = _share_of_dates(days, day_first), _share_of_dates(days, month_first)
        if by_day == by_month >= _MOST:
            raise SerrateError(
                f"Column {name!r} holds dates such as {show(common[0])}, which may be day first or"
                f" month first. Say which with --date-format '{day_first}' or '{month_first}'."
            )
        if max(by_day, by_month) >= _MOST:
            return Guess("timestamp", format=day_first if by_day > by_month else month_first)
    return None


def _is_unnamed_clock(name: str, times: Floats) -> bool:
    """Unix times are mostly distinct, far apart, and within a few years of each other."""
    low, high = np.nanmin(times), np.nanmax(times)
    spread = len(np.unique(times)) > len(times) / 2 and 100 * len(times) < high - low < low / 2
    return bool(spread and re.fullmatch(r"c\d+", name))


def _may_be_serial_days(words: str, numbers: Floats) -> bool:
    """Whether they all lie between 1990 and 2040, as a spreadsheet counts days. So may prices."""
    if _is_named_as_id(words) or re.search(rf"\b({_QUANTITY_WORDS})\b", words):
        return False
    return bool(32_874 <= np.nanmin(numbers) < np.nanmax(numbers) < 51_136)


def _is_named_as_id(words: str) -> bool:
    return bool(re.fullmatch(rf"{_ID_WORDS}|({_THINGS})id", words.rpartition(" ")[2]))


def _as_column_of_numbers(texts: pa.Array, common: list[str]) -> Floats | None:
    if (
        np.isnan(first := _numbers(pa.array(common[:50]))).mean() > 0.5
        or not np.isfinite(first).any()
    ):
        return None
    numbers = _numbers(texts)
    unread = texts.filter(np.isnan(numbers))
    others = np.sum(~np.asarray(pc.is_in(pc.utf8_lower(unread), pa.array(MISSING_NUMBERS))))
    few = others and len(np.unique(numbers)) <= 10  # Such as 1, 2, 3 and "more".
    lists = any(text.count(",") > 4 for text in common)  # Not thousands, but 101,102,103,...
    mostly = others <= (1 - _MOST) * (len(texts) - len(unread) + others)
    # Such as 55:10 among 1:02:03, or <1% among 12%: no mistakes, and so not to be refused.
    forms = others and _are_marked(common) and _share(commonest(unread), _MARKED)
    return numbers if mostly and not (few or lists or forms) else None


def _are_marked(common: list[str]) -> bool:
    return _share(common, _MARKED) > 0.5


def _guess_list(items: pa.Array, separator: str) -> Guess:
    if pa.types.is_nested(items.type):
        return Guess("ignore", remark=f"lists of {items.type} cannot be read")
    if _share(commonest(join_texts([items])), r"-?\d+\.\d*[1-9]\d*(e-?\d+)?") > 0.5:
        return Guess("ignore", remark="lists of fractions can only be another list's weights")
    return Guess("list", separator)


def _is_numeric(words: str, common: list[str], numbers: Floats, target: Floats | None) -> bool:
    known = np.isfinite(numbers)
    values = numbers[known]
    last = words.rpartition(" ")[2]
    spelled_as_ids = _share(common, r"0\d+|\d+e\d+|(?i:true|false)")
    if spelled_as_ids or _is_named_as_id(words):
        return False
    if _are_marked(common) or (values != np.round(values)).any():
        return True
    if np.abs(values).max() >= 2**53:
        return False
    if re.search(rf"\b({_QUANTITY_WORDS})\b", words):
        return len(np.unique(values)) != 2
    if re.fullmatch(_THINGS, last):
        return False
    return are_quantities(values, None if target is None else target[known])


def _numbers(texts: pa.Array) -> Floats:
    """The texts as numbers, with NaN for those that are not."""
    lenient = Notation(comma="thousands")
    try:
        return as_numbers(texts, lenient)
    except BadCells as bad:
        unread = np.isin(np.arange(len(texts)), bad.positions)
        return as_numbers(pc.if_else(unread, None, texts), lenient)


def _items(text: str) -> list[str]:
    try:
        return items_of(text, "|")
    except BadCell:  # It is named, with its line, when the column is read.
        return []


def _share(texts: list[str], pattern: str) -> float:
    matches = re.compile(pattern, re.DOTALL).fullmatch
    return sum(map(bool, map(matches, texts))) / max(len(texts), 1)


def _share_of_dates(texts: list[str], date_format: str | None) -> float:
    read = 0
    for text in texts:
        try:
            moment_of(text, date_format)
        except BadCell:
            continue
        read += 1
    return read / max(len(texts), 1)
