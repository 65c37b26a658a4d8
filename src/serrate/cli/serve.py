from pathlib import Path
from typing import Annotated, Any

import typer

from serrate.cli.options import Device, History, Items, Ranker, TrustCode, Users, Verify
from serrate.errors import SerrateError


def serve(
    run: Annotated[
        Path,
        typer.Argument(
            help="A run, an export, or a folder of exports named 1, 2, 3, ...",
            metavar="RUN_OR_VERSIONS",
        ),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    workers: Annotated[int, typer.Option(min=1, max=1024, help="Processes that answer.")] = 1,
    deltas: Annotated[
        Path | None,
        typer.Option(help="Apply the deltas that appear in this folder.", metavar="DIR"),
    ] = None,
    max_body: Annotated[int, typer.Option(min=1, help="Bytes in one request.")] = 8 << 20,
    max_rows: Annotated[int, typer.Option(min=1, help="Rows in one request.")] = 10_000,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests in hand at once.")] = 256,
    ranker: Ranker = None,
    users: Users = None,
    items: Items = None,
    history: History = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
    device: Device = "cpu",
) -> None:
    """Answer over HTTP: POST /predict for a ranker, /recommend and /similar for a recommender."""
    import logging
    from functools import partial
    from importlib.util import find_spec

    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise SerrateError("the server needs an extra: pip install 'serrate[serve]'.")

    from serrate.serving.http import server
    from serrate.serving.recommender import Recommender
    from serrate.serving.served import ServedModel

    logging.basicConfig(format="%(message)s")
    logging.getLogger("serrate").setLevel(logging.INFO)
    given: dict[str, Any] = {"users": users, "items": items, "history": history}
    opener = partial(Recommender.load, ranker=ranker) if ranker else ServedModel.load
    load = partial(opener, **given, trust_code=trust_code, verify=verify, device=device)
    limits = server.Limits(max_body, max_rows, max_queue)
    server.serve_folder(run, load, host, port, limits, deltas, workers)
