import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[
        Path | None, Option(help="A new folder in which to keep the data, run and export.")
    ] = None,
    only: Annotated[
        str | None, Option(help="Only one part: lists, of a recommender; or scores, of a ranker.")
    ] = None,
) -> None:
    """On made-up logs: train a ranker and score, then train a recommender and serve a list."""
    from serrate.workflow.demo import run_demo

    if out:
        run_demo(out, only)
        run, export = ("run", "export") if only == "scores" else ("recommender", "model")
        print(f"\nSee {out / run / 'report.html'}, or try: serrate serve {out / export}")
    else:
        with tempfile.TemporaryDirectory(prefix="serrate-demo-") as folder:
            run_demo(Path(folder), only)
        print("\nThese files are now deleted. To keep them: serrate demo --out DIR")
