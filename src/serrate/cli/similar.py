from typing import TYPE_CHECKING, Annotated

from typer import Option

from serrate.cli.options import Device, Items, Run, TrustCode, Verify, with_reading
from serrate.cli.recommend import Exclude, K, MaxPer, Only, Out, Where, list_options

if TYPE_CHECKING:
    from serrate.data.settings import Reading


@with_reading
def similar(
    run: Run,
    out: Out,
    k: K = 10,
    asked: Annotated[
        list[str] | None, Option("--for", help="The items to answer; else all.", metavar="FILE")
    ] = None,
    only: Only = None,
    exclude: Exclude = None,
    where: Where = None,
    max_per: MaxPer = None,
    items: Items = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
    device: Device = "cpu",
    *,
    reading: "Reading",
) -> None:
    """Write each item's most similar items."""
    options = list_options(k, where, max_per, reading, trust_code, verify)

    from serrate.workflow import listing

    files = {"asked": asked, "only": only, "exclude": exclude, "items": items}
    count = listing.similar(run, out, device=device, **files, **options)
    print(f"Wrote lists for {count:,} items to {out}.")
