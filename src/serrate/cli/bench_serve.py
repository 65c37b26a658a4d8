from pathlib import Path
from typing import Annotated

from typer import Option

from serrate.bench.choices import check_choices, split_names
from serrate.errors import SerrateError


def bench_serve(
    suite: Annotated[
        str, Option(help="scores, row or start, of a ranker; or lists, of a recommender.")
    ] = "scores",
    items: Annotated[str, Option(help="For lists: the catalogues' sizes.")] = "100000,1000000",
    requests: Annotated[
        int, Option(min=1, help="For lists: how many to time, of each kind.")
    ] = 200,
    formats: Annotated[
        str, Option(help="The formats to time. The server gets the first that can be made.")
    ] = "onnx,aoti,pt2,safetensors",
    rounds: Annotated[int, Option(min=0, help="Turns of each contender; 0 times none.")] = 7,
    clients: Annotated[int, Option(min=1, max=512, help="Connections to the server.")] = 32,
    seconds: Annotated[float, Option(min=0, max=3600, help="Of load; 0 starts no server.")] = 60,
    work: Annotated[
        Path | None, Option(help="Keep the exports here, and use those it holds.", metavar="DIR")
    ] = None,
    out: Annotated[Path | None, Option(help="Write JSON and plots here.", metavar="DIR")] = None,
) -> None:
    """Time each export format beside plain torch, then put a server on loopback under load.

    With --suite lists, time a recommender among many items instead.
    """
    from tempfile import TemporaryDirectory

    from serrate.bench.serve.formats import Models, race_formats
    from serrate.bench.serve.lists import time_lists
    from serrate.bench.serve.load import load_server
    from serrate.bench.serve.one_row import race_one_row
    from serrate.bench.serve.starting import race_starts
    from serrate.bench.train.dlrm import SHAPES
    from serrate.export.formats import FORMATS

    names = split_names(formats) or [formats]
    check_choices("--formats", names, ["safetensors", *FORMATS])
    check_choices("--suite", [suite], ["scores", "row", "start", "lists"])
    sizes = [int(size) if size.isdecimal() else 0 for size in split_names(items)]
    if min(sizes, default=0) < 1000:
        raise SerrateError(f"--items is {items!r}. Give numbers of 1000 or more, as A,B.")
    with TemporaryDirectory() as temporary:
        if suite == "lists":
            time_lists(work or Path(temporary), sizes, requests).publish(out)
            return
        if suite == "row":
            race_one_row(work or Path(temporary), max(rounds, 1)).publish(out)
            return
        models = Models(work or Path(temporary))
        if suite == "start":
            race_starts(models, max(rounds, 1)).publish(out)
            return
        if rounds:
            race_formats(models, names, rounds).publish(out)
        if seconds:
            folder = next(iter(models.exports(SHAPES[0], names).values()), None)
            if folder is None:
                raise SerrateError(" ".join(models.left_out.values()))
            load_server(folder, models.records, clients, seconds).publish(out)
