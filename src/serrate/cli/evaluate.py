import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from serrate.cli.options import Files, History, Items, Run, TrustCode, Users, Verify, with_reading

if TYPE_CHECKING:
    from serrate.data.settings import Reading


@with_reading
def evaluate(
    run: Run,
    files: Files,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    users: Users = None,
    items: Items = None,
    history: History = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
    *,
    reading: "Reading",
) -> None:
    """Measure a model on labelled files, or a recommender on later events."""
    from serrate.workflow import scoring

    results = scoring.evaluate(
        run,
        files,
        users=users,
        items=items,
        history=history,
        reading=reading.model_dump(),
        trust_code=trust_code,
        verify=verify,
    )
    print(json.dumps(results) if as_json else scoring.format_results({"": results}))
