import json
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
def explain(
    run: Run,
    files: Files,
    out: Annotated[
        Path | None, Option(help="Write every row's explanation: .csv, .tsv or .parquet.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(help="Columns to copy beside a ranker's, as A,B.")
    ] = None,
    label: Annotated[str | None, Option(help="Which of several labels to explain.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    users: Users = None,
    items: Items = None,
    history: History = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
    device: Device = "cpu",
    *,
    reading: "Reading",
) -> None:
    """Show which columns matter, and what raised or lowered each row's score."""
    from serrate.workflow import explaining

    found = explaining.explain(
        run,
        files,
        out,
        keep=column_names(keep or []),
        label=label,
        users=users,
        items=items,
        history=history,
        reading=reading.model_dump(),
        trust_code=trust_code,
        verify=verify,
        device=device,
    )
    print(json.dumps(found) if as_json else explaining.format_explanation(found))
    if out and not as_json:
        print(f"\nWrote {found['rows']:,} explanations to {out}.")
