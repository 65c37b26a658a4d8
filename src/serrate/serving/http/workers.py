"""Processes that answer on one socket, and the parent that replaces any that dies."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from serrate.errors import SerrateError
from serrate.serving.pinning import remove_unused_copies, share_among_workers

Announce = Callable[[str], None]
Work = Callable[[Announce], None]  # It announces once it is ready, and returns on SIGTERM.

METRICS_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # Its client reads this when it is imported.
_PAUSE = 1.0  # seconds before a worker is replaced, lest one that cannot start take a whole core
_log = logging.getLogger(__name__)


def run_workers(count: int, work: Work, announce: Announce) -> None:
    """Announce once all are ready. On SIGINT or SIGTERM, wait until all have finished."""
    # A fork shares the memory of what is imported. The parent has run no model, and has no threads.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    workers: dict[BaseProcess, Connection] = {}
    threads = max(torch.get_num_threads() // count, 1)

    def start() -> None:
        news, sender = context.Pipe(duplex=False)
        with sender:
            (worker := context.Process(target=_work, args=(work, sender, threads))).start()
        workers[worker] = news

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="serrate-metrics-") as folder, suppress(KeyboardInterrupt):
        os.environ[METRICS_FOLDER] = folder
        try:
            for _ in range(count):
                start()
            announce(max(map(_wait_until_ready, workers.values())))
            while True:
                ended = wait([worker.sentinel for worker in workers])
                for worker in [worker for worker in workers if worker.sentinel in ended]:
                    worker.join()
                    _log.warning(
                        "A worker ended with status %s. Starting another.", worker.exitcode
                    )
                    workers.pop(worker).close()
                    Path(folder, f"gauge_livesum_{worker.pid}.db").unlink(missing_ok=True)
                    time.sleep(_PAUSE)
                    start()
        finally:
            _stop(list(workers))
            remove_unused_copies()


def _work(work: Work, news: Connection, threads: int) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # Until it serves, it has nothing to finish.
        signal.signal(stop, signal.SIG_DFL)
    torch.set_num_threads(threads)
    share_among_workers()
    try:
        work(news.send)
    except (SerrateError, OSError) as error:
        news.send(SerrateError(str(error)))
        sys.exit(1)


def _wait_until_ready(news: Connection) -> str:
    try:
        told = news.recv()
    except EOFError:
        told = SerrateError("a worker ended as it loaded the model. Try fewer --workers.")
    if isinstance(told, SerrateError):
        raise told
    return str(told)


def _stop(workers: list[BaseProcess]) -> None:
    """A second signal ends them at once."""
    try:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
