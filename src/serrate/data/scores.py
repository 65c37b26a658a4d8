"""The file of scores that `predict` writes."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from serrate.data.encoder import Encoder
from serrate.data.sources.textfiles import COMPRESSIONS, suffix_of
from serrate.data.values.cells import BadCell, text_of
from serrate.data.values.columns import values_of
from serrate.errors import SerrateError
from serrate.storage import output

Write = Callable[[pa.Table], None]

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s*")


@contextmanager
def write_scores(
    path: Path, encoder: Encoder | None
) -> Iterator[Callable[[NDArray[Any], pa.Table], None]]:
    """Yield a function that appends scores, [B] or [B, K], after the kept columns of their rows.

    The file appears, or replaces an older one, only if the block succeeds.
    """
    labels, suffix = [label.name for label in encoder.labels] if encoder else [], suffix_of(path)
    names = [f"score_{label}" for label in labels] if len(labels) > 1 else ["score"]
    parquet = path.suffix.lower() in (".parquet", ".pq")
    if not parquet and suffix not in _SEPARATORS:
        raise SerrateError(
            f"Scores cannot be written as {path.name}. Name it .csv, .tsv or .parquet."
        )
    if path.exists() and not path.is_file():
        raise SerrateError(f"{path} is not a regular file. Name a file for the scores.")
    with output(path) as draft, ExitStack() as stack:
        append: Write | None = None

        def write(scores: NDArray[Any], kept: pa.Table) -> None:
            nonlocal append
            if clash := set(names) & set(kept.column_names):
                raise SerrateError(f"The scores take the name {min(clash)!r}. Drop it from --keep.")
            columns = np.asarray(scores, np.float32).reshape(len(scores), len(names)).T
            table = pa.table([*kept.columns, *columns], [*kept.column_names, *names])
            start = _open_parquet if parquet else _open_text
            append = append or start(draft, table.schema, stack)
            append(table)

        yield write
        if append is None:
            write(np.empty(0), pa.table({}))


def _open_parquet(path: Path, schema: pa.Schema, stack: ExitStack) -> Write:
    # A column that starts with nulls alone has no type yet; text can take whatever follows.
    schema = pa.schema(f.with_type(pa.string()) if f.type == pa.null() else f for f in schema)
    writer = stack.enter_context(pq.ParquetWriter(path, schema))

    def append(table: pa.Table) -> None:
        for field, column in zip(schema, table.columns, strict=True):
            kinds = {field.type, column.type} - {pa.null()}
            if len(kinds) > 1 and not _survives(column, field.type):
                raise SerrateError(
                    f"The kept column {field.name!r} is {field.type} in some rows and {column.type}"
                    " in others. Write the scores as .csv, or score the files one at a time."
                )
        writer.write_table(table.cast(schema))

    return append


def _survives(column: pa.ChunkedArray, kind: pa.DataType) -> bool:
    try:
        return bool(column.cast(kind).cast(column.type).equals(column))
    except pa.ArrowException:
        return False


def _open_text(path: Path, schema: pa.Schema, stack: ExitStack) -> Write:
    binary = pa.output_stream(str(path), COMPRESSIONS.get(path.suffix.lower()), 1 << 16)
    file = stack.enter_context(io.TextIOWrapper(binary, "utf-8", newline=""))
    # Rows end with a line feed. Told to do so, `csv` would stop quoting carriage returns.
    lines = SimpleNamespace(write=lambda row: file.write(row[:-2] + "\n"))
    writer = csv.writer(lines, delimiter=_SEPARATORS[suffix_of(path)])
    writer.writerow(map(_cell, schema.names))

    def append(table: pa.Table) -> None:
        writer.writerows(zip(*map(_cells, table.columns), strict=True))

    return append


def _cells(column: pa.ChunkedArray) -> list[str | None]:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return list(column.cast(pa.string()).to_pylist())
    return list(map(_cell, values_of(column.combine_chunks())))


def _cell(value: Any) -> str:
    """A spreadsheet runs a cell that starts like a formula; after an apostrophe it stays text."""
    try:
        text = text_of(value)
    except BadCell:
        text = json.dumps(value, default=str, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
