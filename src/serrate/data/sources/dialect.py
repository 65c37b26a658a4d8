"""How a delimited file is laid out, found from its first lines.

DuckDB's sniffer names the separator, the escape and the header. It is not asked for the rest,
which it gets wrong in silence: it takes `'` for a quote, `#` for a comment, a title with empty
cells after it for the header, and a short first row for a title. It never looks for a decimal mark.
"""

import csv
import io
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from serrate.data.limits import MAX_COLUMNS, MAX_LINE_BYTES
from serrate.data.sources.files import File
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import EmptyFile, check_width
from serrate.data.sources.textfiles import not_text, read_blocks
from serrate.data.values.cells import MISSING_NUMBERS, Notation, number_of
from serrate.data.values.chunks import fold
from serrate.errors import SerrateError

STAND_IN = "\x1f"  # Takes the place of a separator of several characters, which parsers lack.

_HEAD_BYTES, _HEAD_LINES, _TITLE_LINES = 1 << 16, 200, 20
_MISSING = ["", "NA", "N/A", "NaN", "null", "NULL", "None", "?", "-", "\\N"]
_PHRASE = re.compile(r"^#|[^\W\d]{2}:? +\S")
_UNSPLIT = re.compile(r"::|\S +\S+ +\S")
# A label, and then `index:value` or `field:index:value` any number of times.
_SPARSE_LINES = {
    name: re.compile(rf"[-+\d.,]+([ \t]+{item}:[-+\d.eE]+)*\s*(#.*\n?)?")
    for name, item in (("libsvm", r"(qid|\d+)"), ("libffm", r"\d+:\d+"))
}
_DECIMAL = {
    mark: re.compile(rf"-?(0|\d{{4,}})[{mark}]\d+|-?[\d{other}]+[{mark}](\d\d?|\d{{4,}})")
    for mark, other in (".,", ",.")
}

Rows = list[list[str]]


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str | None
    escape: str | None
    title_lines: int
    skip: int  # The lines above the first row: the title and the header.
    header: bool
    names: list[str]  # Empty for a column that is there only because lines end in a separator.
    open_ended: bool  # Whether the last column is empty, as when lines end in a separator.
    empty: bool  # Whether there is a header and nothing else.
    notation: Notation

    def __str__(self) -> str:
        facts = [f"separator {self.separator!r}", "header" if self.header else "no header"]
        facts += [f"{self.title_lines} line(s) skipped at the top"] * bool(self.title_lines)
        return ", ".join(facts + ["decimal comma"] * (self.notation.point == "thousands"))


class Sniffer:
    """Finds the dialect of one file after another. DuckDB takes far longer than a small file does
    to read, so it is not asked again about a file that is plainly like an earlier one."""

    def __init__(self, reading: Reading, expected: Collection[str]) -> None:
        """A row that has all the `expected` names is the header, whatever it looks like."""
        self._reading, self._expected = reading, expected
        self._quote = '"' if reading.quote is None else reading.quote or None
        self._known: dict[str, Dialect] = {}  # By header line; "" for none.

    def sniff(self, path: File) -> Dialect:
        lines = _head(path, self._reading.encoding, self._reading.skip_lines or 0)
        if not _filled(lines):
            raise EmptyFile(path)
        if self._reading.rules > 1 and not self._reading.separator:
            _refuse_sparse_lines(path, lines)
        known = self._known.get(lines[0]) or self._known.get("")
        if known and "\\" not in "".join(lines):  # Which might be an escape.
            rows, ends = _split(lines, known.separator, self._quote, None)
            if set(map(len, rows)) == {len(known.names)} and len(known.names) > 1:
                return self._lay_out(path, rows, ends, known.separator, None, known.header or None)
        dialect = self._lay_out(path, *self._find_cells(lines))
        if dialect.title_lines == (self._reading.skip_lines or 0) and not dialect.empty:
            self._known[lines[0] if dialect.header else ""] = dialect
        return dialect

    def _find_cells(self, lines: list[str]) -> tuple[Rows, list[int], str, str | None]:
        quote, given = self._quote, self._reading.separator
        separator, escape = _sniff_separator(lines, quote, given)
        rows, ends = _split(lines, separator, quote, escape)
        if quote and not given and any(f"{separator} {quote}" in line for line in lines):
            spaced, _ = _split(lines, f"{separator} ", quote, escape)  # As in `1, "a, b", 2`.
            if 1 < _usual_width(spaced) <= _usual_width(rows):
                separator += " "
                rows, ends = _split(lines, separator, quote, escape)
        return rows, ends, separator, escape

    def _lay_out(
        self,
        path: File,
        rows: Rows,
        ends: list[int],
        separator: str,
        escape: str | None,
        header: bool | None = None,
    ) -> Dialect:
        """With `header`, the first row is known to be one."""
        reading, skipped = self._reading, self._reading.skip_lines or 0
        if not any(map(_filled, rows)):
            raise EmptyFile(path)
        top = next(at for at, row in enumerate(rows) if _filled(row))
        if not header:
            searching = reading.skip_lines is None and reading.header is not False
            named = _row_with(self._expected, rows[: top + (_TITLE_LINES if searching else 1)])
            if searching:
                top = _below_title(rows, top) if named is None else named
            if (header := reading.header) is None:
                header = named is not None or _is_header(rows[top:])
        body = list(filter(_filled, rows[top + header :]))
        names = _name_columns(rows[top] if header else None, body)
        check_width(str(path), len(names))
        if len(names) == 1 and not reading.separator and _UNSPLIT.search(rows[top][0]):
            raise SerrateError(
                f"{path} reads as one column, starting {rows[top][0][:60]!r}. Name what stands"
                " between its cells with --separator."
            )
        title = skipped + (ends[top - 1] if top else 0)
        skip = skipped + ends[top] if header else title
        open_ended = not _filled(row[-1] for row in body)
        empty = not body and ends[-1] < _HEAD_LINES and path.size < _HEAD_BYTES
        layout = title, skip, header, names, open_ended, empty
        return Dialect(separator, self._quote, escape, *layout, _notation(body, separator, reading))


def _refuse_sparse_lines(path: File, lines: list[str]) -> None:
    """Split at spaces, these would be learnt as categories that change from line to line."""
    for name, form in _SPARSE_LINES.items():
        rows = (line for line in lines if line.strip() and line[0] != "#")
        if all(map(form.fullmatch, rows)) and any(re.match("[^#]*:", line) for line in lines):
            raise SerrateError(
                f"{path} is in the {name} format, whose lines have no fixed columns. Give the table"
                " that it was made from, or write it with a column for each field, as CSV or"
                " Parquet. If spaces do separate its columns, pass --separator ' '."
            )


def _head(path: File, encoding: str, skip: int) -> list[str]:
    lines: list[str] = []
    size = 0
    for _, _, data in read_blocks(path, encoding, _HEAD_BYTES, skip):
        lines += io.StringIO(data.decode(), newline=None)
        size += len(data)
        if len(lines) >= _HEAD_LINES or size > MAX_LINE_BYTES:
            break
    if lines and "\0" in lines[0]:
        raise not_text(f"{path}, line 1", encoding)
    return lines[:_HEAD_LINES]


def _sniff_separator(
    lines: list[str], quote: str | None, given: str | None
) -> tuple[str, str | None]:
    """The separator and the escape. Leading lines are dropped until the sniffer's answer fits the
    file as a whole, since a title misleads it."""
    if given and len(given) > 1:
        return given, None
    filled = [line for line in lines if line.strip()]
    for top, line in enumerate(filled[:_TITLE_LINES]):
        if sum(map(line.count, ",;\t|")) > 4 * MAX_COLUMNS:  # Too wide to sniff quickly.
            return given or max(",;\t|", key=line.count), None
        part = filled[top : top + 50]
        # The sniffer prefers whatever gives most columns, such as the commas of a list.
        bare = [re.sub(".*?".join([re.escape(quote or "")] * 2), "", each) for each in part]
        known = given or _on_lines(bare, "\t;\x01", 0.9) or _on_lines(bare, ",")
        options = {"quote": quote or "", "all_varchar": True} | ({"delim": known} if known else {})
        text = "".join(part)
        if (
            known
            and _on_lines(bare, known)
            and "\\" not in text
            and (quote or "\\") not in "".join(bare)
        ):
            found = {
                "Delimiter": known,
                "Escape": "",
            }  # DuckDB, which is slow to load, would agree.
        elif len((found := _ask_duckdb(text, **options)).get("Columns", ())) < 2:
            continue
        separator, escape = found["Delimiter"], "\\" if found["Escape"] == "\\" else None
        rows, _ = _split(filled, separator, quote, escape)
        if _usual_width(rows[1:] or rows) > 1:
            if not given and separator in ",|":
                _check_unrivalled(filled[top:], quote, escape)
            return separator, escape
    return given or _on_lines(filled, ("::", " ")) or ",", None


def _ask_duckdb(text: str, **options: Any) -> dict[str, Any]:
    """What `sniff_csv` finds with these options; nothing if no dialect fits."""
    import duckdb

    options |= {"comment": "", "ignore_errors": True, "max_line_size": 2 * MAX_LINE_BYTES}
    call = f"FROM sniff_csv($path, {', '.join(f'{name} = ${name}' for name in options)})"
    settings: dict[str, Any] = {f"auto{x}_known_extensions": False for x in ("install", "load")}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=settings) as database:
        (sample := Path(folder, "head.csv")).write_text(text, encoding="utf-8")
        try:
            found = database.execute(call, {"path": str(sample), **options}).fetchall()[0]
        except duckdb.Error:
            return {}
        return dict(zip([column[0] for column in database.description], found, strict=True))


def _check_unrivalled(lines: list[str], quote: str | None, escape: str | None) -> None:
    """Without a header, `a|b,c|d` is as likely to hold lists between commas as the reverse."""
    splits = (_split(lines, mark, quote, escape)[0] for mark in ",|")
    widths = [{len(row) for row in rows} for rows in splits]
    if all(len(found) == 1 and found != {1} for found in widths):
        raise SerrateError(
            f"the line {lines[0].strip()[:60]!r} and those below it split evenly at both ',' and"
            " '|'. Name what stands between cells with --separator."
        )


def _on_lines(lines: list[str], marks: Iterable[str], share: float = 1) -> str | None:
    """The first of the marks that the top line has, and this share of the lines equally often."""
    for mark in marks if lines else ():
        counts = [line.strip(" \n").count(mark) for line in lines]
        if counts[0] and counts.count(counts[0]) >= share * len(lines):
            return mark
    return None


def _split(
    lines: list[str], separator: str, quote: str | None, escape: str | None
) -> tuple[Rows, list[int]]:
    """The rows that the lines hold, and the number of lines up to the end of each."""
    if len(separator.encode()) > 1:
        lines, separator = [line.replace(separator, STAND_IN) for line in lines], STAND_IN
    if separator in (quote, "\n", "\r"):
        raise SerrateError(f"{separator!r} cannot separate cells. Give another --separator.")
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    reader = csv.reader(
        lines,
        delimiter=separator,
        quotechar=quote,
        escapechar=escape,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    )
    found = [(row, reader.line_num) for row in reader]
    return [row for row, _ in found], [end for _, end in found]


def _filled(row: Iterable[str]) -> bool:
    return any(map(str.strip, row))


def _usual_width(rows: Rows) -> int:
    widths = Counter(map(len, filter(_filled, rows)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _row_with(names: Collection[str], rows: Rows) -> int | None:
    wanted = set(map(fold, names))
    for at, row in enumerate(rows if any(wanted) else ()):
        if _filled(row[1:]) and wanted <= set(map(fold, row)):
            return at
    return None


def _below_title(rows: Rows, top: int) -> int:
    """The table's first row, if only a title or notes stand above it; otherwise `top`."""
    width = _usual_width(rows)
    used = _used_columns(rows, width)
    for at, row in enumerate(rows[top : top + _TITLE_LINES], top):
        named = _used_columns([row], len(row))
        # pandas leaves its index column without a name.
        if len(named) > 1 and named | {0} >= used and not row[0].startswith("# "):
            has_numbers = any(_is_number(cell) for row in rows[top:at] for cell in row[:1])
            if at == top or (rows[at + 1 :] and not has_numbers and _is_header(rows[at:])):
                return at
            break
    # With no header to stop at, only a lone phrase is sure not to be a row.
    for at, row in enumerate(rows[top : top + _TITLE_LINES], top):
        if _filled(row) and (width < 3 or _filled(row[1:]) or not _PHRASE.search(row[0])):
            return at if len(row) == width else top
    return top


def _used_columns(rows: Rows, width: int) -> set[int]:
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return {at for at, cells in enumerate(columns) if _filled(cells)}


def _is_header(rows: Rows) -> bool:
    """DuckDB's answer for the first row. Among texts it takes any row for names, so a number (but
    for several years) or a cell that is met again below overrules it."""
    first, *body = ([cell.strip() for cell in row] for row in rows[:50] if _filled(row))
    if first == [str(at) for at in range(max(len(first), 4))]:  # As pandas names columns.
        return True
    years = {cell for cell in first if re.fullmatch(r"(19|20)\d\d", cell)}
    for cell, *below in zip_longest(first, *body):
        if cell and (cell in below or (_is_number(cell) and not {cell} < years)):
            return False
    csv.writer(text := io.StringIO()).writerows([first, *body])
    found = _ask_duckdb(text.getvalue(), delim=",", nullstr=_MISSING)
    return bool(found.get("HasHeader", True))


def _is_number(cell: str) -> bool:
    try:
        number_of(cell, Notation(comma="decimal"))
    except ValueError:
        return False
    return cell.strip().lower() not in MISSING_NUMBERS


def _name_columns(header: list[str] | None, body: Rows) -> list[str]:
    if header is None:
        return [f"c{at}" for at in range(_usual_width(body))]
    names = [cell.strip() for cell in header]
    if all(names) and set(map(len, body)) == {len(names)}:
        return names
    width = _usual_width(body)
    used = _used_columns(body, width)
    if body and not any(names[width:]) and all(at < len(names) for at in used):
        names = (names + [""] * width)[:width]  # Only one of the two ends in a separator.
    return [name or (f"unnamed_{at}" if at in used else "") for at, name in enumerate(names)]


def _notation(body: Rows, separator: str, reading: Reading) -> Notation:
    """Settle 1.234 and 1,234 by the numbers, such as 1.5 or 0,25, that can mean only one thing."""
    cells = set(chain.from_iterable(body))
    seen = [
        mark
        for mark, form in _DECIMAL.items()
        if any(form.fullmatch(cell.strip()) for cell in cells if mark in cell and len(cell) < 40)
    ]
    semicolons = separator.startswith(";")
    if not reading.decimal and "." in seen and (semicolons or "," in seen):
        # The points may be those of a version or a month: they settle only their own column.
        for column in zip(*body, strict=False):
            own = any(_DECIMAL["."].fullmatch(cell.strip()) for cell in column)
            if not own and _may_group_by_points(column):
                return Notation(None, "decimal" if "," in seen else None, reading.date_format)
    if reading.decimal or seen == ["."] or (seen == [","] and semicolons):
        return Notation.of(reading.decimal or seen[0], reading.date_format)
    if semicolons or seen == [","]:
        return Notation("decimal" if "." in seen else None, "decimal", reading.date_format)
    if (
        not seen
        and "." in "".join(cells)
        and any(map(_may_group_by_points, zip(*body, strict=False)))
    ):
        return Notation(None, None, reading.date_format)
    return Notation.of(None, reading.date_format)


def _may_group_by_points(cells: Iterable[str]) -> bool:
    """As in 575, 2.085, 12: several bare counts, and several numbers with three more digits."""
    found = (re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})?", cell.strip()) for cell in cells)
    pointed = Counter(bool(match[1]) for match in found if match)
    return min(pointed[True], pointed[False]) >= 5
