from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from serrate.cli.options import with_reading

if TYPE_CHECKING:
    from serrate.data.settings import Reading


@with_reading
def predict(
    run: Annotated[Path, Argument(help="A run, or an export of one.")],
    files: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or globs.")],
    out: Annotated[Path, Option(help="Where the scores go: .csv, .tsv or .parquet.")],
    keep: Annotated[
        list[str] | None, Option(help="Columns to copy beside the scores, as A,B.")
    ] = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the model class or graph that the folder holds.")
    ] = False,
    *,
    reading: "Reading",
) -> None:
    """Score each row of raw files, in their order."""
    from serrate.workflow import scoring

    kept = [name.strip() for name in ",".join(keep or ()).split(",") if name.strip()]
    rows = scoring.predict(
        run, files, out, keep=kept, reading=reading.model_dump(), trust_code=trust_code
    )
    print(f"Wrote {rows:,} scores to {out}.")
