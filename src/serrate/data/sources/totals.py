"""The rows that a spreadsheet's table has around its data: units above it, and totals below.

Their cells may all be readable, so that they would be scored, or learnt as a huge label.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from serrate.data.values.cells import MISSING_NUMBERS, Notation, number_of
from serrate.data.values.columns import as_numbers

_TOTAL = r"(grand |sub)?totals?|totale|sum|summe|gesamt(summe|ergebnis)?"
_EDGE_BYTES = 1 << 14


def may_have_units_or_totals(data: bytearray) -> bool:
    """A quick test of the first and last lines, which spares most blocks the full one."""
    if re.match(rb"[^\w\r\n]*[\r\n]", data):
        return True
    last = data[-_EDGE_BYTES:].rstrip(b" \t\r\n,;|").splitlines()[-1:]
    return any(re.match(rf"\W*({_TOTAL})\b".encode(), line, re.IGNORECASE) for line in last)


def find_units_and_totals(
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
    at = next((at for at, cell in enumerate(last) if cell), 0)
    if (
        rows > 3  # 1, 2, 3 ends in a sum by chance.
        and re.fullmatch(rf"({_TOTAL}):?", last[at], re.IGNORECASE)
        and columns[at][-1].as_py() not in columns[at][:-1].to_pylist()  # Else it is a category.
        and any(_ends_in_sum(column, notation, below_header) for column in columns)
    ):
        yield rows - 1, "totals"


def _ends_in_sum(column: pa.Array, notation: Notation, from_top: bool) -> bool:
    """The sum but for rounding, or at least that if the column began in an earlier block."""
    with suppress(ValueError):
        above, last = as_numbers(column[:-1], notation), number_of(column[-1].as_py(), notation)
        total = np.nansum(above)
        most = 1.01 * total if from_top else np.inf
        return bool(last > np.fmax.reduce(above) and most >= last >= 0.999 * total > 0)
    return False
