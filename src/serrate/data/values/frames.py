"""Data frames and Python values as Arrow."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from serrate.data.values.cells import BadCell, text_of

# From a Delta table, an Arrow dataset or scanner, an Iceberg scan or a lazy Polars frame.
_STEPS = "to_pyarrow_dataset", "scanner", "to_reader", "to_arrow_batch_reader", "collect_batches"
# Left to itself, Arrow reads up to a gigabyte ahead.
_FRUGAL = {"use_threads": False, "batch_readahead": 1, "fragment_readahead": 1}


def is_frame(value: object) -> bool:
    """Whether this is a table: Arrow's, pandas' or Polars', a stream, or a list of dicts."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping)
    return hasattr(value, "__arrow_c_stream__") or any(hasattr(type(value), s) for s in _STEPS)


def as_stream(frame: Any) -> Any:
    """What has `__arrow_c_stream__`."""
    for step in _STEPS:
        if hasattr(type(frame), step) and not hasattr(frame, "__arrow_c_stream__"):
            frame = getattr(frame, step)(**_FRUGAL if step == "scanner" else {})
    return frame


def as_arrow(frame: Any) -> pa.Table:
    if isinstance(frame, list):
        names = list({name: 0 for record in frame for name in record})
        columns = [column_of([record.get(name) for record in frame]) for name in names]
    elif hasattr(frame, "iloc"):  # pandas would bring its index along, and fail on mixed columns.
        names, columns = list(frame.columns), [_from_pandas(series) for _, series in frame.items()]
    else:
        return pa.table(as_stream(frame))
    return pa.table(columns, names=[str(name) for name in names])


def column_of(values: Sequence[Any]) -> pa.Array:
    """Python values as one column, of their own type if they share one, and otherwise as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        items = column_of([item for value in values for item in value or ()])
        lengths = pa.array([0, *(len(value or ()) for value in values)], pa.int64())
        return pa.LargeListArray.from_arrays(lengths.to_numpy().cumsum(), items)
    if len(kinds) == 1 or kinds == {int, float}:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass  # Such as an id past 64 bits.
    return pa.array(list(map(_as_bytes, values)), pa.large_string())


def _from_pandas(series: Any) -> pa.Array:
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        return column_of(series.astype(object).where(series.notna(), None).tolist())


def _as_bytes(value: Any) -> bytes | None:
    try:
        text = text_of(value)
    except BadCell:
        text = json.dumps(value, default=str)
    return text.encode(errors="replace") or None
