"""The HTTP server: the routes of the model's objective, health, its schema and its metrics."""

import asyncio
import json
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from serrate.data.values.chunks import RecordError
from serrate.data.values.doubts import doubt
from serrate.errors import SerrateError
from serrate.objectives.routes import Record, Refusal, Route
from serrate.serving.http.batching import Batcher
from serrate.serving.http.openapi import operation_of
from serrate.serving.http.watching import DeltaWatcher
from serrate.serving.served import ServedModel

BODY_SECONDS = 30  # A client that stalls must not keep its place in the queue, nor delay a stop.
WATCH_SECONDS = 0.5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    rows: int  # in one request, and in one batch
    queue: int  # requests in hand: being read, waiting or being scored


class Service:
    """The routes, and the figures that `GET /metrics` gives of them."""

    def __init__(self, model: ServedModel, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self.batchers = {
            route: Batcher(partial(self._run, route), limits.rows)
            for route in model.objective.routes
        }
        self.in_hand = 0
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "serrate", "registry": self.registry}
        self._answered = prometheus.Counter("requests", "Requests answered.", ["status"], **ours)
        self._seconds = prometheus.Histogram(
            "request_seconds", "Time to answer.", buckets=[2**n / 4000 for n in range(16)], **ours
        )
        self._batches = prometheus.Histogram(
            "batch_rows", "Rows scored at once.", buckets=[2**n for n in range(15)], **ours
        )
        self._absent = prometheus.Counter(
            "absent_fields", "Rows scored without a field that may be absent.", ["field"], **ours
        )
        queue = prometheus.Gauge("queue_requests", "Requests in hand.", **ours)
        queue.set_function(lambda: self.in_hand)

    def endpoint(self, route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return await self._respond(route, request)

        return respond

    async def _respond(self, route: Route, request: Request) -> Response:
        start = time.perf_counter()
        self.in_hand += 1
        try:
            status, body = 200, await self._answer(route, request)
        except Refusal as refusal:
            status, body = refusal.status, refusal.body
        except Exception:
            _log.exception("A request failed")
            status, body = 500, {"error": "the model failed. The server's log has the cause."}
        finally:
            self.in_hand -= 1
        self._answered.labels(status).inc()
        self._seconds.observe(time.perf_counter() - start)
        headers = {"Retry-After": "1"} if status == 503 else None
        return Response(json.dumps(body), status, headers, "application/json")

    async def _answer(self, route: Route, request: Request) -> dict[str, Any]:
        if self.in_hand > self.limits.queue:
            raise Refusal(503, f"{self.limits.queue} requests are in hand already. Try again.")
        body = await self._read(request)
        try:
            asked = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the body is not JSON: {error}.") from error
        doubts: list[str] = []
        try:
            results = await self.batchers[route].score(
                *route.parse(asked, self.limits.rows), doubts
            )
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

    def _run(self, route: Route, rows: Sequence[Record], shared: Record | None) -> Any:
        results = route.answer(self.model.runner, rows, shared)
        self._batches.observe(len(rows))
        for name, count in self.model.encoder.parser.count_absent(rows, shared).items():
            self._absent.labels(name).inc(count)
        return results


def build_app(model: ServedModel, limits: Limits, deltas: DeltaWatcher | None = None) -> FastAPI:
    service = Service(model, limits)

    async def watch() -> None:
        while deltas is not None:
            await asyncio.sleep(WATCH_SECONDS)
            await asyncio.to_thread(deltas.catch_up)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watching = asyncio.create_task(watch())
        yield
        watching.cancel()
        for batcher in service.batchers.values():
            batcher.close()

    # FastAPI's documentation pages are left out: they load their scripts from another site.
    app = FastAPI(
        title="Serrate",
        version=version("serrate"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    for route in model.objective.routes:
        operation = operation_of(route, model.encoder, limits.rows)
        app.post(f"/{route.name}", name=route.name, openapi_extra=operation)(
            service.endpoint(route)
        )

    @app.get("/health")
    async def health() -> JSONResponse:
        status = "conflict" if deltas and deltas.conflict else "ok"
        state = {"status": status, "model": model.fingerprint, "format": model.format}
        counts = (
            {"deltas_applied": deltas.applied, "deltas_refused": deltas.refused} if deltas else {}
        )
        return JSONResponse({**state, **counts})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        text = prometheus.generate_latest(service.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


def serve(
    model: ServedModel, host: str, port: int, limits: Limits, deltas: Path | None = None
) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in hand and return."""
    watcher = None if deltas is None else DeltaWatcher(model, deltas)
    if watcher is not None:
        watcher.catch_up()
    for route in model.objective.routes:
        route.warm_up(model.runner)
    with _listen(host, port) as listener:
        config = uvicorn.Config(
            build_app(model, limits, watcher),
            access_log=False,
            log_level="warning",
            timeout_graceful_shutdown=2 * BODY_SECONDS,
        )
        server = uvicorn.Server(config)
        # Uvicorn raises the signal again once it has stopped, which would look like a failure.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, server.handle_exit)
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        print(f"Serving model {model.fingerprint} ({model.format}) at {url}", flush=True)
        server.run([listener])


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
