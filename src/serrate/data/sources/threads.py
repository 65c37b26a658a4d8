"""Jobs on several cores, with their results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from serrate.cores import usable_cores

T = TypeVar("T")

_MOST_THREADS = 8  # More could not be fed by the one thread that reads and counts.


def in_order(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Run jobs a few ahead of the caller, who keeps one core, and takes a job rather than wait."""
    workers, jobs = min(max(usable_cores() - 1, 1), _MOST_THREADS), iter(jobs)
    queue: deque[tuple[Callable[[], T], Future[T]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while True:
            queue += ((job, pool.submit(job)) for job in islice(jobs, workers + 2 - len(queue)))
            if not queue:
                return
            for at, (job, future) in reversed(list(enumerate(queue))):
                if not queue[0][1].done() and future.cancel():
                    queue[at] = job, _run(job)
            yield queue.popleft()[1].result()


def _run(job: Callable[[], T]) -> Future[T]:
    """An error waits its turn, so that the first bad row is the one named."""
    future: Future[T] = Future()
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
    return future
