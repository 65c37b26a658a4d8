from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from serrate.cli.options import Device, Items, Ranker, Run, TrustCode, Users, Verify, with_reading
from serrate.errors import SerrateError

if TYPE_CHECKING:
    from serrate.data.settings import Reading

Out = Annotated[Path, Option(help="Where the lists go: .csv, .tsv or .parquet.")]
K = Annotated[int, Option("-k", "--k", help="Items in each list.")]
Only = Annotated[list[str] | None, Option(help="List only this file's items.", metavar="FILE")]
Exclude = Annotated[list[str] | None, Option(help="Never list this file's items.", metavar="FILE")]
Where = Annotated[
    list[str] | None, Option(help="List only items with this value.", metavar="COLUMN=VALUE")
]
MaxPer = Annotated[
    list[str] | None, Option(help="At most N items for each value of a column.", metavar="COLUMN=N")
]


@with_reading
def recommend(
    run: Run,
    out: Out,
    events: Annotated[
        list[str] | None,
        Argument(help="Histories to use in place of the stored ones.", metavar="[EVENTS]..."),
    ] = None,
    k: K = 10,
    asked: Annotated[
        list[str] | None,
        Option("--for", help="The users to answer, perhaps with times; else all.", metavar="FILE"),
    ] = None,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Also list items that the user has had.")
    ] = False,
    ranker: Ranker = None,
    candidates: Annotated[
        int | None, Option(help="How many items the ranker rescores for each user; else 100.")
    ] = None,
    only: Only = None,
    exclude: Exclude = None,
    where: Where = None,
    max_per: MaxPer = None,
    users: Users = None,
    items: Items = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
    device: Device = "cpu",
    *,
    reading: "Reading",
) -> None:
    """Write each user's best items."""
    options = list_options(k, where, max_per, reading, trust_code, verify)
    options |= {"ranker": ranker, "candidates": candidates}

    from serrate.workflow import listing

    options |= {"asked": asked, "only": only, "exclude": exclude, "users": users, "items": items}
    count = listing.recommend(
        run,
        out,
        history=events or None,
        include_seen=include_seen,
        device=device,
        **options,
    )
    print(f"Wrote lists for {count:,} users to {out}.")


def list_options(
    k: int,
    where: list[str] | None,
    max_per: list[str] | None,
    reading: "Reading",
    trust_code: bool,
    verify: bool,
) -> dict[str, Any]:
    """A column that `--where` names twice may have either value."""
    values: dict[str, list[str]] = {}
    for column, value in _pairs("--where", where):
        values.setdefault(column, []).append(value)
    caps = {name: int(n) if n.isdecimal() else n for name, n in _pairs("--max-per", max_per)}
    loading = {"reading": reading.model_dump(), "trust_code": trust_code, "verify": verify}
    return {"k": k, "where": values, "max_per": caps, **loading}


def _pairs(flag: str, texts: list[str] | None) -> list[list[str]]:
    for text in texts or ():
        if "=" not in text:
            raise SerrateError(f"{flag} {text!r} has no '='. Write the column, '=' and the value.")
    return [text.split("=", 1) for text in texts or ()]
