"""CSV and TSV files. Every cell is read as text, so `007` stays `007` until its role is known."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from serrate.data.cells import show
from serrate.data.chunks import SKIP_HINT, Chunk, Skipped
from serrate.data.dialect import STAND_IN, sniff
from serrate.data.plain_text import split_plain
from serrate.data.settings import Reading
from serrate.data.textfiles import read_blocks
from serrate.errors import SerrateError

BLOCK_BYTES = 1 << 22

_CACHED_BYTES = 1 << 18  # Arrow passes over its input once a column, so it should stay in cache.


class Delimited:
    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self._path, self._reading = str(path), path, reading
        self._dialect = sniff(path, reading)
        self._named = [at for at, name in enumerate(self._dialect.names) if name]
        self.columns = [self._dialect.names[at] for at in self._named]
        self.headerless = not self._dialect.header
        self.description = f"text, {self._dialect}"
        separator = self._dialect.separator
        self._delimiter = separator if len(separator.encode()) == 1 else STAND_IN

    def jobs(self, columns: Mapping[str, int]) -> Iterator[Callable[[], Chunk]]:
        dialect, encoding = self._dialect, self._reading.encoding
        for block in read_blocks(self._path, encoding, BLOCK_BYTES, dialect.skip, dialect.quote):
            yield partial(self._parse, columns, *block)

    def _parse(self, wanted: Mapping[str, int], first: int, count: int, data: bytes) -> Chunk:
        if self._delimiter == STAND_IN:
            data = data.replace(self._dialect.separator.encode(), STAND_IN.encode())
        cells, ragged = self._split(data, count)
        rows = len(cells[0])
        regular = np.ones(rows + len(ragged), np.bool_)
        regular[[row.number - 1 for row in ragged]] = False
        spans = np.ones(len(regular), np.int64)
        if len(regular) != count:  # Some quoted cells run over several lines.
            spans[regular] += sum(map(_line_breaks, cells))
            spans[~regular] += _line_breaks(pa.array([row.text for row in ragged], pa.string()))
        lines = first + np.cumsum(spans) - spans
        if len(regular) != count and self._reading.quote is None:
            self._refuse_merged_rows(cells, lines[regular])

        skipped = Skipped()
        for row, line, span in zip(ragged, lines[~regular], spans[~regular], strict=True):
            skipped += self._pass_over(row, line, span)
        columns = {name: cells[self._named[at]] for name, at in wanted.items()}
        if self._delimiter == STAND_IN:  # A quoted cell may hold the separator.
            restore = partial(
                pc.replace_substring, pattern=STAND_IN, replacement=self._dialect.separator
            )
            columns = {name: restore(column) for name, column in columns.items()}
        blank = _blank_rows(cells)
        skipped.blank += int(blank.sum())
        chunk = Chunk(
            columns, lines[regular], f"{self.name}, line", self._dialect.notation, skipped
        )
        return chunk.select(~blank) if blank.any() else chunk

    def _split(self, data: bytes, lines: int) -> tuple[list[pa.Array], list[csv.InvalidRow]]:
        """The columns of the rows that have the right number of cells, and the other rows."""
        dialect = self._dialect
        if not any(mark and mark.encode() in data for mark in (dialect.quote, dialect.escape)):
            bare_returns = b"\r" in data and data.count(b"\n") != lines
            width = len(dialect.names)
            if not bare_returns and (cells := split_plain(data, lines, width, self._delimiter)):
                return cells, []
        try:
            return self._split_any(data, _CACHED_BYTES)
        except pa.ArrowInvalid:  # A row is longer than that.
            return self._split_any(data, len(data) + 1)

    def _split_any(self, data: bytes, step: int) -> tuple[list[pa.Array], list[csv.InvalidRow]]:
        dialect, ragged = self._dialect, []

        def set_aside(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        names = [str(at) for at in range(len(dialect.names))]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=step),
            csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char=dialect.quote or False,
                escape_char=dialect.escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table], ragged

    def _pass_over(self, row: csv.InvalidRow, line: int, span: int) -> Skipped:
        if not row.text.replace(self._delimiter, "").strip():
            return Skipped(blank=1)
        fault = (
            f"{self.name}, line {line}: the row has {row.actual_columns} cell(s), not"
            f" {row.expected_columns}: {show(row.text.replace(STAND_IN, self._dialect.separator))}."
        )
        if span > 1:  # Skipping it would lose the good rows that the quote swallowed.
            raise SerrateError(f"{fault} A quote in it is not closed. Mend it, or pass --quote ''.")
        if not self._reading.skip_bad_rows:
            raise SerrateError(
                f"{fault} The file was read with {self._dialect}. Mend the row, correct that with"
                f" --separator or --skip-lines, {SKIP_HINT}."
            )
        return Skipped(bad=1, first=fault)

    def _refuse_merged_rows(self, cells: list[pa.Array], lines: NDArray[np.int64]) -> None:
        """Two stray quotes in one column turn the rows between them into one well-formed cell.

        Such a cell gives itself away: it holds a row's worth of separators for each line break.
        """
        for name, column in zip(self._dialect.names, cells, strict=True):
            column = pc.utf8_rtrim(column, "\r\n")
            breaks = _line_breaks(column)
            # The comma of prose has a space after it.
            separators = (
                _count(column, ",[^ ]|,$")
                if self._delimiter == ","
                else _count(column, f"\\x{ord(self._delimiter):02x}")
            )
            merged = (breaks > 0) & (separators >= breaks * (len(cells) - 1)) & (len(cells) > 1)
            if merged.any():
                raise SerrateError(
                    f"{self.name}, line {lines[merged][0]}, column {name!r}: a quote opens a cell"
                    f" that swallows the next {breaks[merged][0]} line(s), which look like rows."
                    """ Pass --quote '' if quotes are plain text here, or --quote '"' if the cell"""
                    " really is that long."
                )


def _count(column: pa.Array, pattern: str) -> NDArray[np.int32]:
    return np.asarray(pc.count_substring_regex(column, pattern).fill_null(0))


def _line_breaks(column: pa.Array) -> NDArray[np.int32]:
    return _count(column, r"\r\n|\r|\n")


def _blank_rows(cells: list[pa.Array]) -> NDArray[np.bool_]:
    blank = np.ones(len(cells[0]), np.bool_)
    for column in sorted(cells, key=lambda column: column.null_count):
        blank &= pc.ascii_is_space(column).fill_null(True).to_numpy(zero_copy_only=False)
        if not blank.any():
            break
    return blank
