"""Load on a real `serrate serve` process, over loopback, from clients that never pause."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from serrate.bench.report import Report
from serrate.bench.timing import Timing
from serrate.errors import SerrateError
from serrate.serving import Predictor

_HOST = "127.0.0.1"
_RECORDS = 1000
_SAMPLES = 6  # of the server's memory, the first once it is warm
_PATIENCE = 30  # seconds, for one answer


@dataclass
class Tally:
    seconds: list[float] = field(default_factory=list)  # of each right answer
    errors: int = 0


def load_server(
    folder: Path, records: Sequence[Mapping[str, Any]], clients: int, seconds: float
) -> Report:
    """Each request is one raw record, and an answer counts only if its score is the right one."""
    records = records[:_RECORDS]
    predictor = Predictor.load(folder, trust_code=True)
    requests = list(zip(map(_request, records), predictor.predict(records).tolist(), strict=True))
    line = [sys.executable, "-m", "serrate", "serve", str(folder), "--port", "0", "--trust-code"]
    line += ["--max-queue", str(clients)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (server.stdout and (announcement := server.stdout.readline())):
                raise SerrateError("the server did not start. Its own message says why.")
            port = int(announcement.rpartition(":")[2])
            tally, metrics = asyncio.run(_load(port, requests, clients, seconds))
        finally:
            server.terminate()
    report = Report("serve-load", "One raw record a request, over HTTP", plotted="p99 ms")
    figures: dict[str, float] = {"requests": len(tally.seconds), "errors": tally.errors}
    if tally.seconds:
        timing, last = Timing(tally.seconds), metrics[-1]
        figures["a second"] = len(tally.seconds) / seconds
        figures |= {f"p{percent} ms": timing.percentile(percent) * 1e3 for percent in (50, 99)}
        figures["rows a batch"] = last["serrate_batch_rows_sum"] / last["serrate_batch_rows_count"]
    report.add(f"{clients} clients, {seconds:g} s", predictor.format, figures=figures)
    if memory := [sample.get("process_resident_memory_bytes") for sample in metrics]:
        sizes = ", ".join(f"{size / 1e6:.1f}" for size in memory if size) or "unknown"
        report.note(f"The server's memory every {seconds / _SAMPLES:g} s, in MB: {sizes}.")
    report.note("The clients share the server's cores.")
    return report


async def _load(
    port: int, requests: Sequence[tuple[bytes, float]], clients: int, seconds: float
) -> tuple[Tally, list[dict[str, float]]]:
    await asyncio.to_thread(_metrics, port)  # It answers once the server has started.
    tally, end, metrics = Tally(), time.perf_counter() + seconds, []
    starts = (number * len(requests) // clients for number in range(clients))
    calls = asyncio.gather(*(_client(port, requests, start, end, tally) for start in starts))
    for _ in range(_SAMPLES):
        await asyncio.sleep(seconds / _SAMPLES)
        metrics.append(await asyncio.to_thread(_metrics, port))
    await calls
    return tally, metrics


async def _client(
    port: int, requests: Sequence[tuple[bytes, float]], turn: int, end: float, tally: Tally
) -> None:
    """Speaks HTTP itself, since a client library would take more of the cores than the server."""
    reader, writer = await asyncio.open_connection(_HOST, port)
    with closing(writer):
        while (start := time.perf_counter()) < end:
            request, expected = requests[(turn := turn + 1) % len(requests)]
            writer.write(request)
            try:
                async with asyncio.timeout(_PATIENCE):
                    head = await reader.readuntil(b"\r\n\r\n")
                    length = re.findall(rb"content-length: (\d+)", head)[0]
                    answer = json.loads(await reader.readexactly(int(length)))
            except (OSError, EOFError):
                tally.errors += 1
                return
            if "scores" in answer and abs(answer["scores"][0] - expected) < 1e-5:
                tally.seconds.append(time.perf_counter() - start)
            else:
                tally.errors += 1


def _request(record: Mapping[str, Any]) -> bytes:
    body = json.dumps({"rows": [record]})
    head = f"POST /predict HTTP/1.1\r\nHost: {_HOST}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def _metrics(port: int) -> dict[str, float]:
    with closing(HTTPConnection(_HOST, port, timeout=_PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {name: float(value) for name, value in re.findall(r"^(\w+) (\S+)$", text, re.MULTILINE)}
