import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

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

WORSE = 3  # the exit status


@with_reading
def evaluate(
    run: Run,
    files: Files,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    intervals: Annotated[
        bool, Option("--intervals", help="Put intervals and slices in the output, or the JSON.")
    ] = False,
    by: Annotated[
        str | None, Option(help="Also measure each slice of this column.", metavar="COLUMN")
    ] = None,
    against: Annotated[
        Path | None,
        Option(help="Exit with 3 if RUN is worse than this model beyond chance.", metavar="OLD"),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(help="What --against watches, as A,B. By default auc, log_loss, rmse or ndcg@10."),
    ] = None,
    margin: Annotated[
        float, Option(help="The share of an old metric that --against lets RUN be worse by.")
    ] = 1e-4,
    user: Annotated[
        str | None, Option(help="Resample by this column, not the model's user.", metavar="COLUMN")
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
    """Measure a model on labelled files, or a recommender on later events."""
    from serrate.workflow import scoring
    from serrate.workflow.comparing import DETAILS, format_details

    # Programs read the plain output, so it gains nothing unless a flag or a terminal asks.
    detailed = intervals or by or against or user or (sys.stdout.isatty() and not as_json)
    results = scoring.evaluate(
        run,
        files,
        intervals=True,
        by=by,
        against=against,
        metrics=column_names(metric or []),
        margin=margin,
        user=user,
        users=users,
        items=items,
        history=history,
        reading=reading.model_dump(),
        trust_code=trust_code,
        verify=verify,
        device=device,
    )
    details = format_details(results) if "intervals" in results else ""
    if detailed and details:
        print(json.dumps(results) if as_json else details)
    else:
        plain = {name: value for name, value in results.items() if name not in DETAILS}
        print(details, end="\n\n" * bool(details), file=sys.stderr)
        print(json.dumps(plain) if as_json else scoring.format_results({"": plain}))
    if results.get("worse"):
        raise Exit(WORSE)
