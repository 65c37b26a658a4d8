import asyncio
from types import SimpleNamespace

import numpy as np

from serrate.serving.http.batching import Batcher


def score_all(requests, max_rows=100):
    """Each request's scores or error, and the batches that were scored."""
    batches = []

    def score(rows, shared):
        return np.array([1 / row for row in rows]) * (shared or 1)

    def record(rows, shared, tally):
        batches.append(list(rows))

    async def send():
        batcher, job = Batcher(max_rows), SimpleNamespace(answer=score, record=record)
        calls = [batcher.score(job, rows, *(shared or [None]), []) for rows, *shared in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    answers = asyncio.run(send())
    return [a.tolist() if isinstance(a, np.ndarray) else type(a) for a in answers], batches


def test_waiting_requests_are_scored_together_up_to_the_limit():
    answers, batches = score_all([([1, 2],), ([],), ([4],), ([5, 10],)], max_rows=4)
    assert answers == [[1, 0.5], [], [0.25], [0.2, 0.1]]
    assert batches == [[1, 2, 4], [5, 10]]


def test_a_bad_request_fails_alone():
    answers, _ = score_all([([1],), ([2, 0],), ([4],), ([5],), (["x"],)])
    assert answers == [[1], ZeroDivisionError, [0.25], [0.2], TypeError]


def test_shared_fields_never_reach_another_request():
    answers, _ = score_all([([1],), ([1], 7), ([1],), ([1], 9), ([1], 3)])
    assert answers == [[1], [7], [1], [9], [3]]
