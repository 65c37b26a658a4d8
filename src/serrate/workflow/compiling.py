"""Compiling kernels ahead of their use, by running the commands on a little made-up data."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.csv
import pyarrow.parquet

from serrate.serving.exporting import export_model
from serrate.serving.served import ServedModel
from serrate.workflow.click_log import generate_clicks
from serrate.workflow.listing import recommend
from serrate.workflow.predicting import predict
from serrate.workflow.shop_log import generate_shop
from serrate.workflow.training import train

_WIDTHS = 16, 32  # of a ranker's tables, by default. A lookup is compiled for its width and bits.


def compile_ahead(models: Sequence[Path], trust_code: bool) -> Iterator[str]:
    """What serves these models; with none, what trains and serves the default ones.

    Yields the name of each part as it begins.
    """
    with TemporaryDirectory() as temporary:
        parts = {str(model): partial(_warm_up, model, trust_code) for model in models} or {
            **{
                f"a ranker of width {n}": partial(_rank, Path(temporary, str(n)), n)
                for n in _WIDTHS
            },
            "a recommender": partial(_recommend, Path(temporary)),
        }
        for name, part in parts.items():
            yield name
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                part()


def _warm_up(folder: Path, trust_code: bool = False) -> None:
    model = ServedModel.load(folder, trust_code=trust_code)
    for route in model.objective.routes:
        route.warm_up(model.runner)


def _rank(folder: Path, width: int) -> None:
    folder.mkdir()
    log, text, table = generate_clicks(20_000)[0], folder / "log.csv", folder / "log.parquet"
    pyarrow.csv.write_csv(log.drop_columns(["device", "tags"]), text)
    pyarrow.parquet.write_table(log, table)
    recipe = {"model": {"width": width}, "training": {"epochs": 1}}
    for file in (text, table):
        train(file, run := folder / file.suffix[1:], label="clicked", recipe=recipe)
        predict(run, file, folder / "scores.csv")
        _warm_up(run)
    export_model(run, folder / "small", bits=8)
    _warm_up(folder / "small")


def _recommend(folder: Path) -> None:
    (events, items), run = generate_shop(), folder / "run"
    roles: dict[str, Any] = {"user": "user_id", "item": "item_id", "time": "time"}
    train(events, run, **roles, items=items, recipe={"training": {"epochs": 1}})
    recommend(run, folder / "top.csv")
    _warm_up(run)
