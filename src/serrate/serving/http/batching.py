"""Requests that arrive while others are being scored are scored together."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from serrate.data.values.doubts import hearing
from serrate.objectives.routes import Record

Results = Any  # a list or an array, with an entry for each row
Score = Callable[[Sequence[Record], Record | None], Results]


class _Request(NamedTuple):
    rows: Sequence[Record]
    shared: Record | None
    answer: "asyncio.Future[Results]"
    doubts: list[str]


class Batcher:
    """Scores on one thread, in order of arrival. No request is held back to wait for company."""

    def __init__(self, score: Score, max_rows: int) -> None:
        self._score, self._max_rows = score, max_rows
        self._waiting: deque[_Request] = deque()
        self._thread = ThreadPoolExecutor(1, "serrate-scoring")
        self._draining: asyncio.Task[None] | None = None

    async def score(
        self, rows: Sequence[Record], shared: Record | None = None, doubts: list[str] | None = None
    ) -> Results:
        """Any doubts about these rows are added to `doubts`."""
        answer = asyncio.get_running_loop().create_future()
        request = _Request(rows, shared, answer, [] if doubts is None else doubts)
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
            if rows > self._max_rows:
                break
            batch.append(self._waiting.popleft())
        return batch

    def _results(self, batch: Sequence[_Request]) -> list[Results | Exception]:
        try:
            with hearing() as doubts:
                scores = self._score([row for each in batch for row in each.rows], batch[0].shared)
        except Exception as error:
            return [error] if len(batch) == 1 else self._halved(batch)
        if doubts and len(batch) > 1:
            return self._halved(batch)
        batch[0].doubts.extend(doubts)
        bounds = accumulate((len(each.rows) for each in batch), initial=0)
        return [scores[start:end] for start, end in pairwise(bounds)]

    def _halved(self, batch: Sequence[_Request]) -> list[Results | Exception]:
        """Until the culprit is alone, where its error counts rows as its sender does."""
        middle = len(batch) // 2
        return self._results(batch[:middle]) + self._results(batch[middle:])
