"""A run of rows from one source, which knows where each of them stood."""

import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from serrate.data.values.cells import PLAIN, Notation, respell, show
from serrate.data.values.columns import BadCells, Column, as_array, settle_dates
from serrate.data.values.doubts import hearing
from serrate.errors import SerrateError

T = TypeVar("T")

SKIP_HINT = "or pass --skip-bad-rows"
DECLARED_TYPE = re.compile(r"(?<=.):((?:token|float)(?:_seq)?)$")  # As in RecBole's headers.


class CellError(SerrateError):
    """A cell that its column's role cannot take."""

    column: str


class RecordError(CellError):
    """A value that cannot be encoded, in rows that came from memory. Rows count from 0."""

    def __init__(self, row: int, column: str, reason: str) -> None:
        super().__init__(f"row {row}, field {column!r}: {reason}.")
        self.row, self.column, self.reason = row, column, reason


@dataclass
class Skipped:
    """The rows that were passed over, and those that lacked a column."""

    bad: int = 0
    blank: int = 0
    first: str = ""
    absent: dict[str, tuple[int, str]] = field(default_factory=dict)  # Rows, and the first file.
    doubts: list[str] = field(default_factory=list, kw_only=True)  # about rows that were kept
    columns: list[str] = field(default_factory=list, kw_only=True)  # that had the bad cells

    def __add__(self, other: "Skipped") -> "Skipped":
        absent = dict(self.absent)
        for name, (rows, file) in other.absent.items():
            earlier, file = absent.get(name, (0, file))
            absent[name] = earlier + rows, file
        first, doubts = self.first or other.first, sorted({*self.doubts, *other.doubts})
        counts = self.bad + other.bad, self.blank + other.blank
        columns = sorted({*self.columns, *other.columns})
        return Skipped(*counts, first, absent, doubts=doubts, columns=columns)

    def notes(self, weight: str | None = None) -> list[str]:
        """`weight` is the column of sample weights."""
        notes = [f"Skipped {self.bad:,} bad row(s), such as {self.first}"] if self.bad else []
        notes += [f"Warning: {text}" for text in self.doubts]
        notes += [
            f"Column {name!r} is absent from {rows:,} row(s), first in {file}:"
            f" {'each has a weight of 1' if name == weight else 'it is missing there'}."
            for name, (rows, file) in self.absent.items()
        ]
        return notes + ([f"Passed over {self.blank:,} blank row(s)."] if self.blank else [])


@dataclass
class Chunk:
    columns: dict[str, Column]
    positions: NDArray[np.int64]
    place: str | None = None  # What a position counts, as "log.csv, line"; None in memory.
    notation: Notation = PLAIN
    skipped: Skipped = field(default_factory=Skipped)
    settle: Callable[[str], str | None] | None = None  # `date_form`, if there are more rows.

    def __len__(self) -> int:
        return len(self.positions)

    def array(self, name: str) -> pa.Array:
        return as_array(self.columns[name])

    def date_form(self, name: str) -> str | None:
        """Whether a column's dates are day first or month first, if any of its rows tells."""
        return self.settle(name) if self.settle else settle_dates([self.columns[name]])

    def select(self, rows: NDArray[np.bool_]) -> "Chunk":
        mask = pa.array(rows)
        columns = {name: self.array(name).filter(mask) for name in self.columns}
        return replace(self, columns=columns, positions=self.positions[rows])

    def read(self, name: str, convert: Callable[[Column], T]) -> T:
        """Convert a column. For use within `attempt`, which deals with bad cells."""
        try:
            return convert(self.columns[name])
        except BadCells as cells:
            cells.column = name
            raise

    def attempt(self, parse: Callable[["Chunk"], T], skip_bad_rows: bool) -> tuple["Chunk", T]:
        """Parse the rows. A bad cell is raised by place or, on request, its row is left out."""
        chunk = self
        while True:
            try:
                with hearing() as doubts:
                    parsed = parse(chunk)
                chunk.skipped += Skipped(doubts=doubts)
                return chunk, parsed
            except BadCells as bad:
                position = int(chunk.positions[bad.positions[0]])
                where = f"{chunk.place or 'row'} {position}, column {bad.column!r}"
                if not skip_bad_rows and chunk.place:
                    error = CellError(f"{where}: {bad}, {SKIP_HINT}.")
                    error.column = bad.column
                    raise error from None
                if not skip_bad_rows:
                    raise RecordError(position, bad.column, str(bad)) from None
                good = np.ones(len(chunk), np.bool_)
                good[bad.positions] = False
                chunk = chunk.select(good)
                lost = len(good) - len(chunk)
                chunk.skipped += Skipped(lost, first=f"{where}: {bad}.", columns=[bad.column])


def fold(name: object) -> str:
    """A column's name without what people change in it: `User ID` is `user_id`."""
    return re.sub(r"[\s_\-]", "", DECLARED_TYPE.sub("", respell(str(name)))).casefold()


def find_column(name: str, columns: Sequence[str], taken: Iterable[str] = ()) -> list[int]:
    """Where a name stands: exactly or, failing that, loosely, among the columns not `taken`."""
    exact = [at for at, column in enumerate(columns) if column == name]
    return exact or [
        at
        for at, column in enumerate(columns)
        if fold(column) == fold(name) and column not in taken
    ]


def locate(
    names: Iterable[str], columns: Sequence[str], source: str, fix: str = ""
) -> dict[str, int]:
    """The position of each named column, or an error that says what the source does have."""
    wanted, first = dict.fromkeys(names), dict[str, list[int]]()
    for at, column in enumerate(columns):
        first.setdefault(column, []).append(at)
    positions = {}
    for name in wanted:
        found = first.get(name) or find_column(name, columns, wanted)
        if len(found) > 1:
            raise SerrateError(f"{source} has {len(found)} columns named {name!r}. Rename them.")
        if not found:
            close = difflib.get_close_matches(name, columns, n=1)
            listed = ", ".join(map(show, columns[:50])) + (", ..." if len(columns) > 50 else "")
            hint = f"Did you mean {close[0]!r}? " if close and close[0] not in wanted else ""
            fault = f"{source} has no column {name!r}. {hint}Its columns: {listed}."
            raise SerrateError(f"{fault} {fix}".rstrip())
        positions[name] = found[0]
    return positions
