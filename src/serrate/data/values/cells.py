"""What one cell means as a category, a number, a moment or a list.

These functions are the definition. A record goes through them directly; a column takes Arrow's
kernels for the common spellings and comes here for the rest.
"""

import json
import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

import numpy as np

from serrate.data.limits import MAX_LIST_LENGTH

BLANKS = " \t\r\n\u00a0"
DASHES = ["--", "---", *"\u2010\u2011\u2012\u2013\u2014\u2015\uff0d"]  # The first rules lack these.
MISSING_NUMBERS = frozenset(
    ["", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "?", "-", "\\n", *DASHES]
)
TRUTHS = {"true": 1.0, "false": 0.0}
DAY_FIRST = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y")
SERIAL_DAYS = 25_569, 73_051  # 1970 and 2100, as spreadsheets count days.

_PLAIN_DATES = (
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%d %B %Y",
    "%B %d, %Y",
)
_CLOCKS = ("", " %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S%z")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = re.compile(
    r"([-+]?[1-9]\d{0,2}([., '\u00a0\u202f])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d*))?"
)
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_WIDE = re.compile("[\uff01-\uff5e]")  # As East Asian keyboards type digits and marks.
_NEGATIVE = re.compile(r"\((\d[\d.,]*)\)|(\d[\d.,]*)-")  # As accountants write them.
_DECORATION = str.maketrans("\u2212", "-", "$€£¥")
_TYPESET = str.maketrans("\u00a0\u202f\u2018\u2019\u201c\u201d\u2013\u2014", "  ''\"\"--")
_EXPONENT = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]{2}")  # With no +, it may be hexadecimal.
_ITEM = re.compile(r""" "((?:[^"\\]|\\.)*)" | '((?:[^'\\]|\\.)*)' | ([^,\s][^,]*) """, re.VERBOSE)
_SCALAR = re.compile(  # As NumPy and torch print an item.
    r"""\b(?:np\.\w+|tensor)\(("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^()]*)\)|np\.(True|False)_"""
)
_WRAPPED = re.compile(
    r"(?:array|tensor)\(\[(.*)\][^]]*\)|\{([^:|]*)\}|\(([^|]*,[^|]*)\)", re.DOTALL
)

Meaning = Literal["decimal", "thousands"] | None


class BadCell(ValueError):
    """A value that its column's role cannot take. Whoever catches this knows where it stood."""


@dataclass(frozen=True)
class Notation:
    """How one file settles the spellings that can be read in two ways."""

    point: Meaning = "decimal"  # in 1.234
    comma: Meaning = None  # in 1,234
    date_format: str | None = None

    @classmethod
    def of(cls, decimal: str | None, date_format: str | None) -> "Notation":
        if decimal == ",":
            return cls("thousands", "decimal", date_format)
        return cls("decimal", "thousands" if decimal else None, date_format)


PLAIN = Notation()


def show(value: object) -> str:
    """A value as a message quotes it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def text_of(value: Any) -> str:
    """A value as a CSV file would hold it; a missing one is empty."""
    if isinstance(value, str):
        return value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer | date | time | np.datetime64 | UUID):
        return str(value)
    if isinstance(value, Decimal):
        return f"{value:f}"  # `str` spells a zero of ten places 0E-10.
    if isinstance(value, timedelta):
        return text_of(value.total_seconds())
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    raise BadCell(f"{show(value)} is not a single value. Give a text, a number or null")


def respell(text: str) -> str:
    """A category in one spelling, where systems and editors change it without being asked.

    >>> respell("Co\\u0302te\\u00a0d\\u2019Ivoire"), respell("1e+16")
    ("Côte d'Ivoire", '10000000000000000')
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_TYPESET))
    if "+" in text and _EXPONENT.fullmatch(bare := text.strip(BLANKS)) and float(bare).is_integer():
        return text_of(float(bare))
    return text


def is_truth(value: Any) -> bool:
    return text_of(value).strip().lower() in TRUTHS


def number_of(value: Any, notation: Notation = PLAIN) -> float:
    """A value as a number; a missing one is NaN."""
    if type(value) is float:
        return value
    written = unicodedata.normalize("NFKC", text) if _WIDE.search(text := text_of(value)) else text
    text = written.translate(_DECORATION).strip().lower() or written.strip()  # A bare $ is a unit.
    if text in MISSING_NUMBERS:
        return math.nan
    if text in TRUTHS:
        return TRUTHS[text]
    if span := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, span.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    whole = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").rstrip()
    if negative := _NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    if either := _EITHER_MARK.fullmatch(text):
        meaning = notation.point if either[1] == "." else notation.comma
        if meaning is None:
            raise BadCell(
                f"the {either[1]!r} in {show(value)} may mark decimals or thousands."
                " Name the decimal mark with --decimal '.' or --decimal ','"
            )
        text = text.replace(either[1], "." if meaning == "decimal" else "")
    elif grouped := _GROUPED.fullmatch(text):
        text = f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}"
    try:
        if "_" not in text:  # Python alone reads 1_000.
            return float(text.replace(",", ".")) / whole
    except ValueError:
        pass
    raise BadCell(
        f"{show(value)} is not a number. Mend it, or train with the column in --categorical"
    )


def moment_of(value: Any, date_format: str | None = None) -> float:
    """A value as seconds since 1970 in UTC; a missing one is NaN."""
    text = text_of(value).strip()
    if text.lower() in MISSING_NUMBERS:
        return math.nan
    moment = _parse_date(text, [date_format] if date_format else [])
    if moment is None:
        try:
            count = float(text.replace(",", "."))
        except ValueError:
            count = math.nan
        if count == 0 or 1e8 <= abs(count) < 1e19:
            return float(seconds_of_epoch(count))
        if SERIAL_DAYS[0] <= count < SERIAL_DAYS[1]:
            return round((count - SERIAL_DAYS[0]) * 86400, 3)
        try:
            moment = datetime.fromisoformat(text.removesuffix(" UTC"))
        except ValueError:
            moment = _parse_date(text, _PLAIN_DATES)
    if moment is None:
        raise BadCell(
            f"{show(value)} is not {f'a date of the form {date_format!r}, ' if date_format else ''}"
            "an ISO 8601 date or a Unix time. Give its form with --date-format, such as"
            " '%d/%m/%Y' for day first or '%m/%d/%Y' for month first"
        )
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def form_of(date: str) -> str | None:
    """The form of a date such as 25/03/2026, if it reads in only one order."""
    forms = [form for form in (*DAY_FIRST, *MONTH_FIRST) if _parse_date(date, [form])]
    return forms[0] if len(forms) == 1 else None


def seconds_of_epoch(count: Any) -> Any:
    """Unix times as seconds. Between 1973 and 2286, the size tells seconds from ms, µs and ns."""
    size = abs(count)
    return count / 1000.0 ** (1 * (size >= 1e11) + 1 * (size >= 1e14) + 1 * (size >= 1e17))


def bracketed(text: str) -> str:
    """A printed list in square brackets alone, whatever wrapped it or its items.

    >>> bracketed("[np.int64(37), np.str_('a')]"), bracketed("{1,2}"), bracketed("array([1, 2])")
    ("[37, 'a']", '[1,2]', '[1, 2]')
    """
    if wrapped := _WRAPPED.fullmatch(text):
        text = f"[{''.join(wrapped.groups(''))}]"
    return _SCALAR.sub(r"\1\2", text) if text.startswith("[") else text


def items_of(value: Any, separator: str, rules: int = 2) -> list[str]:
    """A value as a list: a real one, `a|b`, or one that JSON, Python or NumPy wrote in brackets."""
    if isinstance(value, list | tuple | np.ndarray):
        check_length(len(value))
        return [item if type(item) is str else text_of(item) for item in value]
    text = text_of(value).strip(BLANKS)
    text = bracketed(text) if rules >= 2 else text
    if not (text.startswith("[") and text.endswith("]")):
        items = text.split(separator) if text else []
    else:
        try:
            items = [text_of(item) for item in json.loads(text)]
        except (ValueError, RecursionError):
            items = _printed_items(text[1:-1])
    check_length(len(items))
    return items


def check_length(length: int) -> None:
    if length > MAX_LIST_LENGTH:
        raise BadCell(f"a list has {length:,} items, and the limit is {MAX_LIST_LENGTH:,}. Cut it")


def _printed_items(text: str) -> list[str]:
    if re.fullmatch(r"[-+\d.e\s]*", text):
        return text.split()
    if re.search(r"\s\.\.\.\s", text) and "," not in text:
        raise BadCell("a list was cut short with '...' when it was saved. Save it as a|b|c")
    found = _ITEM.findall(text)
    return [re.sub(r"\\(.)", r"\1", double or single) or bare for double, single, bare in found]


def _parse_date(text: str, formats: Iterable[str]) -> datetime | None:
    for form in formats:
        for clock in ("",) if "%H" in form or "%I" in form else _CLOCKS:
            try:
                return datetime.strptime(text, form + clock)
            except (ValueError, re.error):
                continue
    return None
