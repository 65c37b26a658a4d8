import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    out: Annotated[
        Path | None, Option(help="A new folder in which to keep the data, run and export.")
    ] = None,
) -> None:
    """Make up a click log, then train, score and export."""
    from serrate.workflow.demo import run_demo

    if out:
        run_demo(out)
        print(f"\nSee {out / 'run' / 'report.html'}, or try: serrate serve {out / 'export'}")
    else:
        with tempfile.TemporaryDirectory(prefix="serrate-demo-") as folder:
            run_demo(Path(folder))
        print("\nThese files are now deleted. To keep them: serrate demo --out DIR")
