"""Requests that arrive while others are being scored are scored together."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

from serrate.data.values.doubts import hearing
from serrate.objectives.routes import Record
from serrate.objectives.unknown import Tally, tallying

Results = Any  # a list or an array, with an entry for each row


class Job(Protocol):
    """What answers a request. Only requests with equal jobs share a batch."""

    def answer(self, rows: Sequence[Record], shared: Record | None) -> Results: ...

    def record(self, rows: Sequence[Record], shared: Record | None, tally: Tally) -> None:
        """Called once for each row that is answered, however often it was tried."""


class _Request(NamedTuple):
    job: Job
    rows: Sequence[Record]
    shared: Record | None
    answer: "asyncio.Future[Results]"
    doubts: list[str]


class Batcher:
    """Scores on one thread, in order of arrival. No request is held back to wait for company."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "serrate-scoring")
        self._draining: asyncio.Task[None] | None = None

    async def score(
        self, job: Job, rows: Sequence[Record], shared: Record | None, doubts: list[str]
    ) -> Results:
        """Any doubts about these rows are added to `doubts`."""
        request = _Request(job, rows, shared, asyncio.get_running_loop().create_future(), doubts)
        self._waiting.append(request)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await request.answer

    def close(self) -> None:
        self._thread.shutdown()

    async def _drain(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            results = await asyncio.wrap_future(self._thread.submit(self._results, batch))
            for request, result in zip(batch, results, strict=True):
                if request.answer.cancelled():
                    continue
                if isinstance(result, Exception):
                    request.answer.set_exception(result)
                else:
                    request.answer.set_result(result)

    def _next_batch(self) -> list[_Request]:
        batch = [self._waiting.popleft()]
        rows = len(batch[0].rows)
        while self._waiting and self._waiting[0].shared is None and batch[0].shared is None:
            rows += len(self._waiting[0].rows)
            if rows > self._max_rows or self._waiting[0].job != batch[0].job:
                break
            batch.append(self._waiting.popleft())
        return batch

    def _results(self, batch: Sequence[_Request]) -> list[Results | Exception]:
        job, shared = batch[0].job, batch[0].shared
        rows = [row for each in batch for row in each.rows]
        try:
            with hearing() as doubts, tallying() as tally:
                scores = job.answer(rows, shared)
        except Exception as error:
            return [error] if len(batch) == 1 else self._halved(batch)
        if doubts and len(batch) > 1:
            return self._halved(batch)
        job.record(rows, shared, tally)
        batch[0].doubts.extend(doubts)
        bounds = accumulate((len(each.rows) for each in batch), initial=0)
        return [scores[start:end] for start, end in pairwise(bounds)]

    def _halved(self, batch: Sequence[_Request]) -> list[Results | Exception]:
        """Until the culprit is alone, where its error counts rows as its sender does."""
        middle = len(batch) // 2
        return self._results(batch[:middle]) + self._results(batch[middle:])
