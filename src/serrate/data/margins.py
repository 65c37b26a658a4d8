"""The rows that a spreadsheet's table has around its data: units above it, and totals below.

Their cells may all be readable, so that they would be scored, or learnt as a huge label.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from serrate.data.cells import MISSING_NUMBERS, Notation, number_of
from serrate.data.columns import as_numbers

_TOTAL = r"(grand |sub)?totals?|totale|sum|summe|gesamt(summe|ergebnis)?"
_EDGE_BYTES = 1 << 14


def may_have_margins(data: bytearray) -> bool:
    """A quick test of the first and last lines, which spares most blocks `find_margins`."""
    if re.match(rb"[^\w\r\n]*[\r\n]", data):
        return True
    last = data[-_EDGE_BYTES:].rstrip(b" \t\r\n,;|").splitlines()[-1:]
    return any(re.match(rf"\W*({_TOTAL})\b".encode(), line, re.IGNORECASE) for line in last)


def find_margins(
    columns: Sequence[pa.Array], notation: Notation, below_header: bool
) -> Iterator[tuple[int, str]]:
    """The position of each such row in a block without blank rows, and what it holds."""
    if (rows := len(columns[0])) < 3:
        return
    first, second, last = ([(c[at].as_py() or "").strip() for c in columns] for at in (0, 1, -1))
    signs = set(first)
    if (
        below_header
        and not re.search(r"[\w?]", "".join(signs))
        and (len(signs) > 1 or not signs <= MISSING_NUMBERS)
        and any(sign and re.search(r"\d", cell) for sign, cell in zip(first, second, strict=True))
    ):
        yield 0, "units"
    if re.fullmatch(rf"({_TOTAL}):?", next(filter(None, last), ""), re.IGNORECASE) and any(
        _ends_in_sum(column, notation) for column in columns
    ):
        yield rows - 1, "totals"


def _ends_in_sum(column: pa.Array, notation: Notation) -> bool:
    """At least the sum, since the block may not be the file's first."""
    with suppress(ValueError):
        above, last = as_numbers(column[:-1], notation), number_of(column[-1].as_py(), notation)
        return bool(last > np.fmax.reduce(above) and last >= 0.999 * np.nansum(above) > 0)
    return False
