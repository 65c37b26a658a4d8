"""`serrate bench data`"""

from pathlib import Path
from typing import Annotated

from typer import Option


def bench_data(
    rows: Annotated[int, Option(min=10_000, help="In the log; each takes 250 bytes.")] = 2_000_000,
    vocabulary: Annotated[int, Option(min=2, help="The most ids in a column.")] = 200_000,
    scale: Annotated[int, Option(min=1, help="Also read a log this many times as long.")] = 1,
    rounds: Annotated[int, Option(min=1, max=100, help="Timed turns for each contender.")] = 3,
    work: Annotated[
        Path | None, Option(help="Keep the logs here, and use those it holds.", metavar="DIR")
    ] = None,
    out: Annotated[Path | None, Option(help="Write JSON and plots here.", metavar="DIR")] = None,
) -> None:
    """Time the reading of a generated log beside pandas, and the loader beside a DLRM step."""
    from tempfile import TemporaryDirectory

    from serrate.bench.data.reading import Logs, race_loader, race_readers

    if work:
        work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as temporary:
        logs = Logs(work or Path(temporary), vocabulary, cache=Path(temporary, "cache"))
        race_readers(logs, rows, rounds, scale).publish(out)
        race_loader(logs, scale * rows, rounds).publish(out)
