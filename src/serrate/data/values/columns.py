"""Whole Arrow columns as texts, numbers, moments and lists, with the meaning that `cells` gives."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serrate.data.values import cells
from serrate.data.values.cells import BLANKS, BadCell, Notation, respell, text_of
from serrate.data.values.keys import Cells, Keys
from serrate.data.values.plain_numbers import read_plain_numbers

Column = Any  # An Arrow array, which has no type stubs, `Cells`, or `Values`.
Floats = NDArray[np.float64]
Singles = NDArray[np.float32]

LARGEST = float(np.finfo(np.float32).max)

_SPELLED_BY_ARROW = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
_NUMBERS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
_PRINTED = ("[", "{", "(", "array(", "tensor(")  # How a printed list begins.
_EITHER_ORDER = r"^\s*(?P<date>\d\d?/\d\d?/\d{2,4}|\d\d?-\d\d?-\d{4})"
_TICKS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class BadCells(ValueError):
    """The positions of the cells that cannot be read, and what is wrong with the first."""

    def __init__(self, positions: NDArray[np.integer], reason: str, column: str = "") -> None:
        super().__init__(reason)
        self.positions, self.column = positions, column


class Values(NamedTuple):
    """Texts with their keys."""

    cells: Cells
    keys: Keys

    @classmethod
    def of(cls, column: Column, respelled: bool) -> "Values":
        if isinstance(column, Values):
            return column
        cells = as_cells(column)
        keys, in_doubt = cells.keys_and_doubt()
        if not (respelled and in_doubt):
            return cls(cells, keys)
        texts = as_texts(column).cast(pa.large_binary())  # Parquet's may not be valid UTF-8.
        texts = for_each_value(texts, lambda text: respell(text_of(text)), pa.large_string())
        return cls.of(texts, respelled=False)


def refuse(bad: NDArray[np.bool_], reason: str, column: str = "") -> None:
    if bad.any():
        raise BadCells(np.flatnonzero(bad), reason, column)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_array(column: Column) -> pa.Array:
    if isinstance(column, Cells | Values):
        return as_cells(column).to_arrow()
    return column.cast(_without_views(column.type)) if "_view" in str(column.type) else column


def as_cells(column: Column) -> Cells:
    if isinstance(column, Cells | Values):
        return column if isinstance(column, Cells) else column.cells
    if pa.types.is_signed_integer(column.type):
        return Cells.from_integers(column)
    return Cells.from_arrow(as_texts(column))


def as_texts(column: Column) -> pa.Array:
    column = plain(column)
    kind = column.type
    if is_text(kind):
        return column
    if any(is_kind(kind) for is_kind in _SPELLED_BY_ARROW):
        return column.cast(pa.large_string())
    if pa.types.is_nested(kind):
        filled = np.asarray(column.is_valid())
        refuse(filled, f"a {kind} is not a single value. Give a text, a number or null")
        return pa.nulls(len(column), pa.large_string())
    if pa.types.is_floating(kind):  # NumPy prints a float32 by its own digits: 0.1.
        distinct, indices = np.unique(column.to_numpy(zero_copy_only=False), return_inverse=True)
        return pa.array(map(cells.text_of, distinct), pa.large_string()).take(indices)
    return for_each_value(column, cells.text_of, pa.large_string())


def as_numbers(column: Column, notation: Notation, truths: list[str] | None = None) -> Floats:
    """True and false are read as 1 and 0, and leave `truths` non-empty."""
    truths = [] if truths is None else truths

    def number_of(text: str | None) -> float:
        if text and cells.is_truth(text):
            truths.append(text)
        return cells.number_of(text, notation)

    if not isinstance(column, Cells):
        column = plain(column)
        if pa.types.is_boolean(column.type):
            truths.append("true")
        if any(is_kind(column.type) for is_kind in _NUMBERS):
            return _floats(column)
        column = as_texts(column)
    mark = "." if notation.point == "decimal" else "," if notation.comma == "decimal" else None
    numbers = read_plain_numbers(as_cells(column), mark)
    if (others := np.isinf(numbers)).any():
        rest = pc.if_else(others, as_array(column), None)
        rest = for_each_value(rest, number_of, pa.float64())
        numbers[others] = _floats(rest)[others]
    return numbers


def as_moments(
    column: Column, date_format: str | None, settle: Callable[[], str | None] = lambda: None
) -> Floats:
    """`settle` gives the form of dates that may be day first or month first, if they have none."""
    column = plain(column)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        return _floats(column.cast(pa.int64())) / _TICKS[column.type.unit]
    if (
        pa.types.is_integer(column.type)
        and not date_format
        and (pc.min(column).as_py() or 0) >= 1e8
    ):
        return np.asarray(cells.seconds_of_epoch(_floats(column)))
    column = as_texts(column)
    for kind in () if date_format else (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            column[:16].cast(kind)  # A cast is slow to fail, so try it on a few cells first.
            return as_moments(column.cast(kind), None)
    if not date_format and pc.all(pc.match_substring_regex(column, r"^[1-9]\d{8,18}$")).as_py():
        return np.asarray(cells.seconds_of_epoch(_floats(column)))
    if not date_format and pc.any(pc.match_substring_regex(column, _EITHER_ORDER)).as_py():
        date_format = settle()
    moments = for_each_value(column, lambda text: cells.moment_of(text, date_format), pa.float64())
    return _floats(moments)


def settle_dates(parts: Iterable[Column]) -> str | None:
    """Day first or month first, by the first part of a column that has a day above 12."""
    for part in map(plain, parts):
        if is_text(part.type):
            dates = pc.extract_regex(part, _EITHER_ORDER).drop_null().field("date").unique()
            if forms := Counter(filter(None, map(cells.form_of, dates.to_pylist()))):
                return forms.most_common(1)[0][0]
    return None


def as_lists(column: Column, separator: str, rules: int = 2) -> tuple[pa.Array, NDArray[np.int64]]:
    """All the lists' items in one array, and each list's length."""
    column = plain(column)
    if not is_list(column.type):
        texts = pc.utf8_trim(as_texts(column), BLANKS)
        if any(pc.any(pc.starts_with(texts, start)).as_py() for start in _PRINTED):
            kind = pa.large_list(pa.large_string())
            column = for_each_value(
                texts, lambda text: cells.items_of(text, separator, rules), kind
            )
        else:
            column = pc.split_pattern(pc.if_else(pc.equal(texts, ""), None, texts), separator)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    try:
        cells.check_length(lengths.max(initial=0))
    except BadCell as error:
        refuse(lengths == lengths.max(), str(error))
    return column.flatten(), lengths


def for_each_value(column: pa.Array, convert: Callable[[Any], Any], kind: pa.DataType) -> pa.Array:
    """Call `convert` once for each distinct value of a column."""
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    distinct, indices = encoded.dictionary, encoded.indices
    results, reasons = [], {}
    for index, value in enumerate(values_of(distinct)):
        try:
            results.append(convert(value))
        except BadCell as error:
            reasons[index] = str(error)
    if reasons:  # Distinct values come in the order of their first cells.
        refuse(np.isin(indices.to_numpy(), list(reasons)), reasons[min(reasons)])
    return pa.array(results, kind).take(indices)


def values_of(column: pa.Array) -> list[Any]:
    """As Python's values, with text for those that it cannot hold, such as the year 10,000."""
    try:
        return list(column.to_pylist())
    except (OverflowError, ValueError):
        column = plain(column)
    if len(column) > 1:
        return [values_of(column[at : at + 1])[0] for at in range(len(column))]
    if pa.types.is_struct(column.type):
        return [{field.name: values_of(column.field(field.name))[0] for field in column.type}]
    if is_list(column.type):
        return [values_of(column[0].values)]
    return [cells.text_of(column.cast(pa.large_string()).cast(pa.large_binary())[0].as_py())]


def plain(column: Column) -> pa.Array:
    """The values themselves, without a dictionary or an extension type around them."""
    column = as_array(column)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    if isinstance(column.type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if pa.types.is_duration(column.type):
        return pa.array(_floats(column.cast(pa.int64())) / _TICKS[column.type.unit])
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    return column


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars hands over its texts as views, which few of Arrow's kernels take."""
    if is_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(
        kind, kind
    )


def _floats(column: pa.Array) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
