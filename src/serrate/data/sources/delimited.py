"""CSV and TSV files. Every cell is read as text, so `007` stays `007` until its role is known."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from serrate.data.sources.dialect import STAND_IN, Sniffer
from serrate.data.sources.files import File
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import Jobs
from serrate.data.sources.textfiles import (
    Block,
    as_bytes,
    compression_of,
    end_of_lines,
    read_blocks,
)
from serrate.data.sources.totals import find_units_and_totals, may_have_units_or_totals
from serrate.data.values.cells import show
from serrate.data.values.chunks import SKIP_HINT, Chunk, Skipped
from serrate.data.values.compiling import affords, kernel
from serrate.data.values.keys import Bytes
from serrate.errors import SerrateError

BLOCK_BYTES = 1 << 22


class Delimited:
    def __init__(self, path: File, reading: Reading, sniffer: Sniffer) -> None:
        self.name, self._path, self._reading = str(path), path, reading
        self._dialect = sniffer.sniff(path)
        self.empty = self._dialect.empty
        self.text_bytes = None if compression_of(path.path) else path.size
        self._named = [at for at, name in enumerate(self._dialect.names) if name]
        self.columns = [self._dialect.names[at] for at in self._named]
        self.headerless, self.open_ended = not self._dialect.header, self._dialect.open_ended
        self.description = f"text, {self._dialect}"
        separator = self._dialect.separator
        self._delimiter = separator if len(separator.encode()) == 1 else STAND_IN

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        wanted = {name: self._named[at] for name, at in columns.items()}
        encoding, skip = self._reading.encoding, self._dialect.skip
        for block in read_blocks(self._path, encoding, BLOCK_BYTES, skip, self._end_of_rows):
            yield partial(self._parse, wanted, block)

    def _is_quoted(self, data: bytearray) -> bool:
        marks = self._dialect.quote, self._dialect.escape
        return any(mark.encode() in data for mark in marks if mark)

    def _end_of_rows(self, data: bytearray) -> int:
        end, dialect = end_of_lines(data), self._dialect
        if not self._is_quoted(data):
            return end
        marks = dialect.separator, dialect.quote, dialect.escape
        return int(
            _end_outside_quotes(as_bytes(data)[:end], *(m.encode()[-1] if m else -1 for m in marks))
        )

    def _parse(self, wanted: Mapping[str, int], block: Block) -> Chunk:
        dialect, place = self._dialect, f"{self.name}, line"
        if self._delimiter == STAND_IN:
            data = block.data.replace(dialect.separator.encode(), STAND_IN.encode())
            block = block._replace(data=data)
        data = block.data
        if not (affords(len(data)) or self._is_quoted(data) or may_have_units_or_totals(data)):
            from serrate.data.sources.plain_text import split_plain  # It loads Numba.

            if split := split_plain(block, len(dialect.names), self._delimiter):
                found = {name: split[at] for name, at in wanted.items()}
                return Chunk(found, block.first + np.arange(block.lines), place, dialect.notation)
        cells, lines, skipped = self._split_any(block)
        columns = {name: cells[at] for name, at in wanted.items()}
        if self._delimiter == STAND_IN:  # A quoted cell may hold the separator.
            columns = {
                name: pc.replace_substring(column, STAND_IN, dialect.separator)
                for name, column in columns.items()
            }
        kept = ~_blank_rows(cells)
        skipped.blank += int((~kept).sum())
        filled = np.flatnonzero(kept)
        cells = cells if kept.all() else [column.take(filled) for column in cells]
        below_header = dialect.header and block.first == dialect.skip + 1
        for at, kind in find_units_and_totals(cells, dialect.notation, below_header):
            fault = f"{place} {lines[filled[at]]}: this is a row of {kind}, not of data."
            if not self._reading.skip_bad_rows:
                raise SerrateError(f"{fault} Delete it, {SKIP_HINT}.")
            kept[filled[at]] = False
            skipped += Skipped(bad=1, first=fault)
        chunk = Chunk(columns, lines, place, dialect.notation, skipped)
        return chunk if kept.all() else chunk.select(kept)

    def _split_any(self, block: Block) -> tuple[list[pa.Array], NDArray[np.int64], Skipped]:
        """The columns and line numbers of the rows that have the right number of cells."""
        first, count, data = block
        cells, ragged = self._read_csv(data)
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
        return cells, lines[regular], skipped

    def _read_csv(self, data: bytearray) -> tuple[list[pa.Array], list[csv.InvalidRow]]:
        dialect, ragged = self._dialect, []

        def set_aside(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        names = [str(at) for at in range(len(dialect.names))]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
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


@kernel
def _end_outside_quotes(data: Bytes, separator: int, quote: int, escape: int) -> int:
    """Where the last whole row ends. A quote opens a cell only at its start: 5" is plain text."""
    end, inside, escaped, may_open = 0, False, False, True
    for at, byte in enumerate(data):
        if escaped or byte == escape:
            escaped, may_open = not escaped, False
        elif byte == quote and (inside or may_open):
            inside, may_open = not inside, True  # As in "", where it opens again.
        elif not inside:
            is_end = byte == 0x0A or byte == 0x0D
            end, may_open = at + 1 if is_end else end, is_end or byte == separator
    return end


_end_outside_quotes.or_plainly(lambda data, *_: len(data))
