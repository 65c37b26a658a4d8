from pathlib import Path
from typing import Annotated

import typer

from serrate.cli.options import Run, TrustCode


def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The folder to create.", metavar="DIR")],
    format: Annotated[
        str | None, typer.Option(help="A graph to write beside the weights: onnx, pt2 or aoti.")
    ] = None,
    bits: Annotated[
        int | None, typer.Option(help="Bits for each value of a table: 32, 16, 8, 4 or 2.")
    ] = None,
    since: Annotated[
        list[Path] | None,
        typer.Option(
            help="Write only what has changed since this run or export. Repeat the option for"
            " each delta that has been applied to it.",
            metavar="BASE",
        ),
    ] = None,
    without_users: Annotated[
        list[str] | None,
        typer.Option(help="Remove these users from a recommender's histories.", metavar="FILE"),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Build no approximate index of a large catalogue.")
    ] = False,
    trust_code: TrustCode = False,
    device: Annotated[
        str, typer.Option(help="With cuda, also check that the export scores alike on the GPU.")
    ] = "cpu",
) -> None:
    """Write a folder that scores as RUN does, with no need of the run or its data."""
    from rich.filesize import decimal

    from serrate.serving.exporting import export_model

    default = format == "safetensors"
    model = export_model(
        run,
        out,
        None if default else format,
        bits,
        since or (),
        trust_code,
        without_users,
        device,
        exact,
    )
    size = decimal(sum(file.stat().st_size for file in out.iterdir()))
    print(f"Wrote {'a delta to model' if since else 'model'} {model.fingerprint}: {out} ({size})")
