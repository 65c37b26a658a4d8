"""`serrate bench data`"""

from pathlib import Path
from typing import Annotated

from typer import Option


def bench_data(
    suite: Annotated[str, Option(help="log, or events with side tables and histories.")] = "log",
    rows: Annotated[int, Option(min=10_000, help="In the log; 250 bytes each.")] = 2_000_000,
    vocabulary: Annotated[int, Option(min=2, help="The most ids in a column.")] = 200_000,
    scale: Annotated[int, Option(min=1, help="Also read a log this many times as long.")] = 1,
    rounds: Annotated[int, Option(min=1, max=100, help="Timed turns for each contender.")] = 3,
    work: Annotated[
        Path | None, Option(help="Keep the logs here, and use those it holds.", metavar="DIR")
    ] = None,
    out: Annotated[Path | None, Option(help="Write JSON and plots here.", metavar="DIR")] = None,
) -> None:
    """Time the reading of a generated log beside pandas, and the loader beside a training step."""
    from tempfile import TemporaryDirectory

    from serrate.bench.choices import check_choices
    from serrate.bench.data.reading import (
        SUITES,
        Logs,
        race_event_loader,
        race_loader,
        race_readers,
    )

    check_choices("--suite", [suite], list(SUITES))
    if work:
        work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as temporary:
        logs = Logs(work or Path(temporary), vocabulary, Path(temporary, "cache"), suite)
        race_readers(logs, rows, rounds, scale).publish(out)
        loading = race_event_loader if suite == "events" else race_loader
        loading(logs, scale * rows, rounds).publish(out)
