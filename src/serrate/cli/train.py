import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from serrate.cli.options import Device, Files, with_data, with_options

if TYPE_CHECKING:
    from serrate.data.settings import DataSettings


def train_or_tune(
    files: Files,
    out: Annotated[Path, Option(help="A new folder for the run.")],
    valid: Annotated[
        list[str] | None, Option(help="Validation data. Without it, some rows are held out.")
    ] = None,
    test: Annotated[list[str] | None, Option(help="Data to measure the final model on.")] = None,
    recipe: Annotated[Path | None, Option(help="A TOML file of settings; flags win.")] = None,
    model: Annotated[
        str | None,
        Option(
            help="dcnv2, deepfm, din, dlrm, finalmlp, mmoe; with no label hstu, sasrec,"
            " two_tower; or file.py:Class."
        ),
    ] = None,
    epochs: Annotated[int | None, Option(min=1, help="The most passes over the data.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Rows a step, over all workers.")] = None,
    seed: Annotated[int | None, Option(min=0, help="For weights, order and held-out rows.")] = None,
    workers: Annotated[int, Option(min=1, help="Processes to shard the tables over.")] = 1,
    device: Device = "auto",
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    start_from: Annotated[
        Path | None, Option("--from", help="A finished run to continue on the new data.")
    ] = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Let --from run the model class that its run holds.")
    ] = False,
    *,
    data: "DataSettings",
    search: dict[str, Any] | None,
) -> None:
    """Train a ranker on raw files or, with --user and --item and no --label, a recommender."""
    from serrate.recipe import read_recipe

    flags = {
        "data": data.model_dump(exclude_unset=True),
        "model": {"name": model},
        "training": {"epochs": epochs, "batch_size": batch_size, "seed": seed},
    }
    settings = read_recipe(recipe, flags).given()

    from serrate import workflow
    from serrate.workflow.scoring import format_results

    results = (workflow.train if search is None else workflow.tune)(
        files,
        out,
        valid=valid or None,
        test=test or None,
        recipe=settings,
        workers=workers,
        device=device,
        resume=resume,
        start_from=start_from,
        trust_code=trust_code,
        **search or {},
    )
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every rank gets here.
        if sets := {name: results[name] for name in results if name in ("valid", "test")}:
            print(f"\n{format_results(sets)}")
        print(f"\nThe model is in {out}, and its report is {out / 'report.html'}.")


train = with_data(with_options("search", {}, lambda: None, train_or_tune))
