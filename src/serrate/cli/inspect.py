"""`serrate inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serrate.cli.options import with_data

if TYPE_CHECKING:
    from serrate.data.settings import DataSettings


@with_data
def inspect(
    files: Annotated[list[Path], typer.Argument(help="Files, folders or globs.")],
    out: Annotated[Path | None, typer.Option(help="Write a recipe to edit to this file.")] = None,
    *,
    data: "DataSettings",
) -> None:
    """Show how data is read: its dialect, each column's role and counts, and the memory needed."""
    from serrate.data.inspection import inspect_data

    print(inspect_data(files, data, out))
