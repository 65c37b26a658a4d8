"""The HTTP server: the routes of the model's objective, health, its schema and its metrics."""

import asyncio
import gc
import json
import logging
import multiprocessing
import signal
import socket
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from serrate.data.values.chunks import RecordError
from serrate.data.values.doubts import doubt
from serrate.errors import SerrateError
from serrate.objectives import OBJECTIVES
from serrate.objectives.routes import Record, Refusal, Route, Runner
from serrate.objectives.unknown import Tally
from serrate.serving.http.batching import Batcher
from serrate.serving.http.openapi import document_of
from serrate.serving.http.versions import Load, OneVersion, Version, open_versions
from serrate.serving.http.watching import DeltaWatcher
from serrate.serving.http.workers import Announce, run_workers
from serrate.serving.served import ServedModel

if TYPE_CHECKING:
    from serrate.serving.http.metrics import Metrics

BODY_SECONDS = 30  # A client that stalls must not keep its place in the queue, nor delay a stop.
WATCH_SECONDS = 0.25

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    rows: int  # in one request, and in one batch
    queue: int  # requests in hand: being read, waiting or being scored


class _Job(NamedTuple):
    """A request keeps the runner that it began with, so one model makes the whole answer."""

    route: Route
    runner: Runner
    version: str
    metrics: "Metrics"

    def answer(self, rows: Sequence[Record], shared: Record | None) -> Any:
        return self.route.answer(self.runner, rows, shared)

    def record(self, rows: Sequence[Record], shared: Record | None, tally: Tally) -> None:
        absent = self.runner.encoder.parser.count_absent(rows, shared)
        self.metrics.scored(self.version, len(rows), absent, tally)


class Service:
    """Answers each route with the current version."""

    def __init__(self, versions: OneVersion, limits: Limits) -> None:
        from serrate.serving.http.metrics import Metrics  # only now, for `METRICS_FOLDER`

        self.versions, self.limits, self.metrics = versions, limits, Metrics()
        self.batchers = defaultdict[str, Batcher](partial(Batcher, limits.rows))
        self.in_hand = 0

    def endpoint(self, name: str) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return await self._respond(name, request)

        return respond

    async def _respond(self, name: str, request: Request) -> Response:
        start, (model, _, number) = time.perf_counter(), self.versions.current
        runner, named = model.runner, {} if number is None else {"version": number}
        routes = {route.name: route for route in model.objective.routes}
        self._hold(1)
        try:
            if name not in routes:
                raise Refusal(404, f"this model has no /{name}. Use /{' or /'.join(routes)}.")
            job = _Job(routes[name], runner, _label(number), self.metrics)
            status, body = 200, await self._answer(job, request)
        except Refusal as refusal:
            status, body = refusal.status, refusal.body
        except Exception:
            _log.exception("A request failed")
            status, body = 500, {"error": "the model failed. The server's log has the cause."}
        finally:
            self._hold(-1)
        self.metrics.answered(status, time.perf_counter() - start)
        headers = {"Retry-After": "1"} if status == 503 else None
        body = body | {"model": body.get("model", runner.fingerprint), **named}
        return Response(json.dumps(body), status, headers, "application/json")

    def _hold(self, requests: int) -> None:
        self.in_hand += requests
        self.metrics.in_hand.set(self.in_hand)

    async def _answer(self, job: _Job, request: Request) -> dict[str, Any]:
        if self.in_hand > self.limits.queue:
            raise Refusal(503, f"{self.limits.queue} requests are in hand already. Try again.")
        route, body = job.route, await self._read(request)
        try:
            asked = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the body is not JSON: {error}.") from error
        doubts: list[str] = []
        try:
            rows, shared = route.parse(asked, self.limits.rows)
            results = await self.batchers[route.name].score(job, rows, shared, doubts)
        except RecordError as error:
            raise Refusal(422, str(error), row=error.row, field=error.column) from error
        for text in doubts:
            doubt(text)  # The log has each once.
        return route.reply(results) | ({"warnings": doubts} if doubts else {})

    async def _read(self, request: Request) -> bytearray:
        body, limit = bytearray(), self.limits.body_bytes
        too_large = f"the body is over the limit of {limit} bytes. Send fewer rows."
        if int(request.headers.get("content-length", 0)) > limit:
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise Refusal(413, too_large)
        except (TimeoutError, ClientDisconnect) as error:
            raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} seconds.") from error
        return body


def build_app(
    model: ServedModel | OneVersion, limits: Limits, deltas: DeltaWatcher | None = None
) -> FastAPI:
    versions = model if isinstance(model, OneVersion) else OneVersion(Version(model, deltas))
    service = Service(versions, limits)

    async def watch() -> None:
        while True:
            service.metrics.refused.set(len(versions.refused))
            await asyncio.sleep(WATCH_SECONDS)
            try:
                await asyncio.to_thread(_in_a_hurry, versions.catch_up)
            except OSError as error:  # The folder may be back at the next look.
                _log.warning("Cannot look for a new model: %s", error)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watching = asyncio.create_task(watch())
        yield
        watching.cancel()
        for batcher in service.batchers.values():
            batcher.close()

    # FastAPI's own schema would be the first model's, and its pages load another site's scripts.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    for objective in (*OBJECTIVES, versions.current.model.objective):  # The next may be of any.
        for route in objective.routes:
            app.add_route(f"/{route.name}", service.endpoint(route.name), ["POST"])

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse(versions.health())

    @app.get("/openapi.json")
    async def openapi() -> JSONResponse:
        return JSONResponse(document_of(versions.current.model, limits.rows))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = service.metrics.text(_label(versions.current.number))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return app


def serve(
    model: ServedModel, host: str, port: int, limits: Limits, deltas: Path | None = None
) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in hand and return."""
    _serve(lambda: OneVersion(Version.ready(model, deltas)), host, port, limits, 1)


def serve_folder(
    folder: Path,
    load: Load,
    host: str,
    port: int,
    limits: Limits,
    deltas: Path | None,
    workers: int,
) -> None:
    """As `serve`, for a run, an export or a folder of versions, which each worker will `load`."""
    _serve(partial(open_versions, folder, load, deltas), host, port, limits, workers)


def _serve(
    open: Callable[[], OneVersion], host: str, port: int, limits: Limits, workers: int
) -> None:
    gc.freeze()  # What is imported stays shared among workers, and a collection is quick.
    with _listen(host, port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

        def announce(model: str) -> None:
            print(f"Serving {model} at {url}", flush=True)

        work = partial(_work, open, listener, limits)
        if workers == 1:
            work(announce)
        else:
            run_workers(workers, work, announce)


def _work(
    open: Callable[[], OneVersion], listener: socket.socket, limits: Limits, announce: Announce
) -> None:
    versions, parent = open(), multiprocessing.parent_process()

    async def stop_if_orphaned() -> None:
        server.should_exit |= parent is not None and not parent.is_alive()

    config = uvicorn.Config(
        build_app(versions, limits),
        access_log=False,
        log_level="warning",
        timeout_graceful_shutdown=2 * BODY_SECONDS,
        callback_notify=stop_if_orphaned,
        timeout_notify=0,
    )
    server = uvicorn.Server(config)
    # Uvicorn raises the signal again once it has stopped, which would look like a failure.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, server.handle_exit)
    announce(str(versions.current))
    server.run([listener])


def _in_a_hurry(work: Callable[[], None]) -> None:
    """Loading lets go of Python's lock thousands of times, and would wait 5 ms for it each time."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        work()
    finally:
        sys.setswitchinterval(usual)


def _label(number: int | None) -> str:
    return "" if number is None else str(number)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise SerrateError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Choose another --port or"
            " --host."
        ) from error
    # Connections inherit it. Without it, a body waits 40 ms for its headers' acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
