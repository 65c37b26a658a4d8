from pathlib import Path
from typing import Annotated

import typer

from serrate.cli.options import History, Items, Run, TrustCode, Users, Verify
from serrate.errors import SerrateError


def serve(
    run: Run,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    deltas: Annotated[
        Path | None,
        typer.Option(help="Apply the deltas that appear in this folder.", metavar="DIR"),
    ] = None,
    max_body: Annotated[int, typer.Option(min=1, help="Bytes in one request.")] = 8 << 20,
    max_rows: Annotated[int, typer.Option(min=1, help="Rows in one request.")] = 10_000,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests in hand at once.")] = 256,
    users: Users = None,
    items: Items = None,
    history: History = None,
    trust_code: TrustCode = False,
    verify: Verify = True,
) -> None:
    """Answer over HTTP: POST /predict for a ranker, /recommend and /similar for a recommender."""
    import logging
    from importlib.util import find_spec

    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise SerrateError("the server needs an extra: pip install 'serrate[serve]'.")

    from serrate.serving.http import server
    from serrate.serving.served import ServedModel

    logging.basicConfig(format="%(message)s")
    logging.getLogger("serrate").setLevel(logging.INFO)
    model = ServedModel.load(
        run, users=users, items=items, history=history, trust_code=trust_code, verify=verify
    )
    server.serve(model, host, port, server.Limits(max_body, max_rows, max_queue), deltas)
