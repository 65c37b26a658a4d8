from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from serrate.cli.options import (
    Device,
    Files,
    History,
    Items,
    Run,
    TrustCode,
    Users,
    Verify,
    column_names,
    with_reading,
)

if TYPE_CHECKING:
    from serrate.data.settings import Reading


@with_reading
def predict(
    run: Run,
    files: Files,
    out: Annotated[Path, Option(help="Where the scores go: .csv, .tsv or .parquet.")],
    keep: Annotated[
        list[str] | None, Option(help="Columns to copy beside the scores, as A,B.")
    ] = None,
    users: Users = None,
    items: Items = None,
    history: History = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
    device: Device = "cpu",
    *,
    reading: "Reading",
) -> None:
    """Score each row of raw files, in their order."""
    from serrate.workflow import predicting

    kept = column_names(keep or [])
    rows = predicting.predict(
        run,
        files,
        out,
        keep=kept,
        users=users,
        items=items,
        history=history,
        reading=reading.model_dump(),
        trust_code=trust_code,
        verify=verify,
        device=device,
    )
    print(f"Wrote {rows:,} scores to {out}.")
