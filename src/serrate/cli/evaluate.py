import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from serrate.cli.options import with_reading

if TYPE_CHECKING:
    from serrate.data.settings import Reading


@with_reading
def evaluate(
    run: Annotated[Path, Argument(help="A run, or an export of one.")],
    files: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or globs.")],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the model class or graph that the folder holds.")
    ] = False,
    *,
    reading: "Reading",
) -> None:
    """Measure a model on labelled files."""
    from serrate.workflow import scoring

    results = scoring.evaluate(run, files, reading=reading.model_dump(), trust_code=trust_code)
    print(json.dumps(results) if as_json else scoring.format_results({"": results}))
