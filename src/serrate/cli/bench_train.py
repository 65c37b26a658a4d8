"""`serrate bench train`: whole training steps, and whole runs, beside the peers."""

from pathlib import Path
from typing import Annotated

from typer import Option

from serrate.bench.choices import check_choices, split_names
from serrate.errors import SerrateError

_SUITE = (
    "step: a whole DLRM step. quality: from files to a test AUC. trainer: the Trainer against a"
    " bare loop. sharded: a step over several ranks. layers: MLPs. busy: two trainings at once."
    " daily: a week's last run against one on all its days. The default is step, or quality with"
    " --data, or sharded with --workers."
)


def bench_train(
    suite: Annotated[str | None, Option(help=_SUITE)] = None,
    against: Annotated[str, Option(help="The peers, as A,B.")] = "torchrec,torch",
    rounds: Annotated[int, Option(min=1, max=100, help="Timed turns for each contender.")] = 5,
    workers: Annotated[int | None, Option(min=1, help="sharded: how many local ranks.")] = None,
    data: Annotated[Path | None, Option(help="quality: a folder of train, valid and test.")] = None,
    label: Annotated[str, Option(help="quality: the column to predict.")] = "label",
    target: Annotated[float, Option(min=0.5, max=1, help="quality: the AUC to reach.")] = 0.9,
    recipe: Annotated[Path | None, Option(help="quality: Serrate's recipe.")] = None,
    rows: Annotated[int, Option(min=1000, help="daily: events a day.")] = 100_000,
    out: Annotated[Path | None, Option(help="Write the JSON and the plot here.")] = None,
) -> None:
    """Time training beside TorchRec and plain torch."""
    suite = suite or ("quality" if data else "sharded" if workers else "step")
    peers = split_names(against)
    suites = "step", "quality", "trainer", "sharded", "layers", "busy", "daily"
    check_choices("--suite", [suite], suites)
    check_choices("--against", peers, ["torchrec", "torch"])
    if (workers and suite != "sharded") or ((data or recipe) and suite != "quality"):
        raise SerrateError("--workers goes with --suite sharded, --data and --recipe with quality.")
    if suite == "step":
        from serrate.bench.train.dlrm import SHAPES
        from serrate.bench.train.step import race_steps

        report = race_steps(SHAPES, peers, rounds)
    elif suite == "quality":
        from serrate.bench.train.quality import race_to_quality

        report = race_to_quality(data or Path(), label, target, recipe, "torch" in peers)
    elif suite == "trainer":
        from serrate.bench.train.trainer import race_trainer

        report = race_trainer(rounds)
    elif suite == "layers":
        from serrate.bench.train import layers

        report = layers.race_layers(layers.SHAPES, rounds)
    elif suite == "busy":
        from serrate.bench.train.busy import race_together

        report = race_together(rounds)
    elif suite == "daily":
        from serrate.bench.train.daily import race_week

        report = race_week(rows)
    else:
        from serrate.bench.train.sharded import race_sharded

        report = race_sharded(workers or 2, peers, rounds)
    report.publish(out)
