"""`serrate bench tables`: lookups and table steps beside FBGEMM, TorchRec and plain torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from serrate.bench.choices import split_names
from serrate.cli.options import with_lazy_data
from serrate.errors import SerrateError

if TYPE_CHECKING:
    from serrate.testing.workload import PerTable

_SUITES = (
    "Any of standard, many, varied, quantized, mlperf, memory and growth, as A,B. The default is"
    " standard, or mlperf on a GPU."
)
_EACH = "Your own shape: one number for all tables, or A,B,... for each."


@with_lazy_data
def bench_tables(
    data: Any,
    against: Annotated[str, Option(help="The peers, as A,B.")] = "fbgemm,torchrec,torch",
    suite: Annotated[str | None, Option(help=_SUITES)] = None,
    case: Annotated[list[int] | None, Option(help="Only this case, from 1. May repeat.")] = None,
    optimizer: Annotated[str, Option(help="RowWiseAdagrad, Adagrad or SGD.")] = "RowWiseAdagrad",
    rounds: Annotated[int, Option(min=1, max=100, help="Turns of six calls each.")] = 5,
    device: Annotated[str, Option(help="cpu or cuda; auto takes the GPU if any.")] = "auto",
    out: Annotated[Path | None, Option(help="Write each suite's JSON and plot here.")] = None,
    tables: Annotated[int | None, Option(help="Your own shape: how many tables.")] = None,
    rows: Annotated[str | None, Option(help=_EACH)] = None,
    width: Annotated[str | None, Option(help=_EACH)] = None,
    bag: Annotated[str | None, Option(help=f"Ids a bag. {_EACH}")] = None,
    batch: Annotated[int | None, Option(min=1, help="Your own shape: bags a table.")] = None,
    alpha: Annotated[float | None, Option(help="Zipf's exponent; uniform at 1 or less.")] = None,
    sigma: Annotated[float | None, Option(help="The deviation of bag lengths.")] = None,
    poisson: Annotated[bool | None, Option("--poisson", help="Poisson bag lengths.")] = None,
    reuse: Annotated[float | None, Option(help="The share of ids from the last request.")] = None,
    weighted: Annotated[bool | None, Option("--weighted", help="Give each id a weight.")] = None,
    lookup: Annotated[int | None, Option(help="Time a lookup alone, at 32/16/8/4/2 bits.")] = None,
    ids: Annotated[list[Path] | None, Option(help="Replay this file's ids. May repeat.")] = None,
) -> None:
    """Time lookups and table steps beside FBGEMM, TorchRec and plain torch.

    Runs a suite, a shape of your own, or the ids of your own file. The flags from --label on say
    how to read that file.
    """
    from serrate.bench.tables.suites import Options, run
    from serrate.distributed.launch import process_group

    shape = {
        "tables": tables, "rows": _sizes(rows), "width": _sizes(width), "bag": _sizes(bag),
        "batch": batch, "alpha": alpha, "sigma": sigma, "poisson": poisson, "reuse": reuse,
        "weighted": weighted,
    }  # fmt: skip
    given = {name: value for name, value in shape.items() if value is not None}
    peers, suites = split_names(against), split_names(suite)
    options = Options(peers, optimizer, rounds, suites, case or [], given, lookup, ids or [])
    with process_group(device) as chosen:
        for report in run(options, data, chosen):
            report.publish(out)


def _sizes(text: str | None) -> "PerTable | None":
    try:
        sizes = None if text is None else tuple(map(int, text.split(",")))
    except ValueError:
        raise SerrateError(f"{text!r} is not a size. Give whole numbers, as 64 or 16,64.") from None
    return sizes[0] if sizes and len(sizes) == 1 else sizes
