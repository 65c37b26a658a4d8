"""Tables for people to read."""

import io
import sys
from collections.abc import Container, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right: Container[int] = ()
) -> str:
    """Plain text in columns two spaces apart. Those numbered in `right` are aligned to the right.

    Nothing is cut, wrapped or read as markup. A cell that holds a control character is quoted,
    and a header of empty cells is left out.
    """
    table = Table(box=None, pad_edge=False, show_header=any(header))
    for number, heading in enumerate(header):
        table.add_column(_literal(heading), justify="right" if number in right else "left")
    for row in rows:
        table.add_row(*map(_literal, row))
    text = io.StringIO()
    Console(file=text, width=sys.maxsize, height=1, color_system=None, force_jupyter=False).print(
        table
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _literal(cell: str) -> Text:
    return Text(cell if cell.isprintable() else repr(cell))
