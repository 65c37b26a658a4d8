"""Starting the ranks: as local workers that fail together, or under torchrun."""

import math
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous
from torch.multiprocessing.spawn import start_processes

from serrate.distributed import ranks
from serrate.distributed.ranks import RankFailed
from serrate.distributed.rendezvous import choose_gloo_interface, fresh_part_of
from serrate.errors import SerrateError
from serrate.kernels.devices import device_named

T = TypeVar("T")

TIMEOUT = timedelta(minutes=5)  # How long a step waits for a rank that is alive but silent.
MOST_WORKERS = 128
_GRACE_SECONDS = 5.0  # After a failure, how long the other workers have to end by themselves.


@contextmanager
def process_group(device: str = "auto") -> Iterator[torch.device]:
    """Join torchrun's group, if torchrun started this process, and yield this rank's device.

    Unlike `init_process_group`, it also joins after a restart by `torchrun --max-restarts`.
    """
    if ranks.world_size() > 1:
        yield _own_device(device)
    elif not _under_torchrun():  # This may only wait for workers, so it leaves card 0 untouched.
        chosen = device_named(device)
        if chosen.type == "cuda":
            chosen = torch.device("cuda", chosen.index or 0)
            if chosen.index != torch.cuda.current_device():
                torch.cuda.set_device(chosen)
        yield chosen
    else:
        store, rank, world = next(rendezvous("env://", timeout=TIMEOUT))
        store.set_timeout(TIMEOUT)
        with _joined(device, fresh_part_of(store, rank, world), rank, world) as chosen:
            yield chosen


def run_ranks(
    function: Callable[..., T], workers: int, *arguments: Any, device: str = "auto"
) -> T | None:
    """`run_workers`; but under torchrun, call `function` here, and return None except on rank 0."""
    if not _under_torchrun():
        return run_workers(function, workers, *arguments, device=device)
    with process_group(device):
        result = function(*arguments)
        return result if ranks.rank() == 0 else None


def run_workers(
    function: Callable[..., T], workers: int, *arguments: Any, device: str = "auto"
) -> T:
    """Call `function(*arguments)` in new processes that form one group; return rank 0's result.

    `function` must be importable. If a worker raises or dies, the others are stopped and the
    cause is raised here. SIGTERM or SIGINT is passed on, a second one kills the workers, and no
    worker outlives this process.
    """
    if not 1 <= workers <= MOST_WORKERS:
        raise SerrateError(
            f"cannot start {workers} workers: use 1 to {MOST_WORKERS}, or torchrun on more hosts."
        )
    device = str(device_named(device, workers))
    threads = max(1, torch.get_num_threads() // workers)
    with tempfile.TemporaryDirectory(prefix="serrate-") as folder, ExitStack() as pipes:
        ours, theirs = zip(*(map(pipes.enter_context, Pipe()) for _ in range(workers)), strict=True)
        setup = theirs, os.path.join(folder, "store"), device, threads, function, arguments
        # torch's own join would blame the first to exit, which may only have lost its peer.
        processes = start_processes(_work, setup, workers, join=False).processes
        for pipe in theirs:
            pipe.close()
        with _passing_signals(processes):
            try:
                result: T = _await_workers(ours, processes)
                return result
            finally:
                deadline = time.monotonic() + _GRACE_SECONDS
                for process in processes:
                    process.join(max(0, deadline - time.monotonic()))
                    process.kill()
                    process.join()


def _under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def _own_device(device: str) -> torch.device:
    """This rank's device, made the current one, so that nothing opens a context on another."""
    chosen = device_named(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if chosen.type == "cuda":
        if chosen.index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(chosen)
    return chosen


@contextmanager
def _joined(device: str, store: Any, rank: int, world: int) -> Iterator[torch.device]:
    chosen = _own_device(device)
    store.set(f"serrate/device/{rank}", chosen.type)
    if (first := store.get("serrate/device/0").decode()) != chosen.type:
        raise SerrateError(
            f"rank 0 runs on {first}, and rank {rank} on {chosen.type}. Give both --device cuda to"
            " see which host lacks what, or --device cpu."
        )
    choose_gloo_interface(store, rank, world)
    backend = "nccl" if chosen.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT, store=store, rank=rank, world_size=world)
    try:
        yield chosen
    except RuntimeError as error:
        # Gloo reports a lost peer as a plain RuntimeError that names its own source file.
        if not (isinstance(error, dist.DistError) or re.search(r"gloo/transport", str(error))):
            raise
        raise RankFailed(
            f"rank {dist.get_rank()} lost touch with another rank, which died or stalled."
            f" Look for the cause in that rank's output. ({str(error).splitlines()[0]})"
        ) from error
    # Not after an error: this waits for collectives that the other ranks may never join.
    dist.destroy_process_group()


def _work(
    rank: int,
    pipes: Sequence[Connection],
    store: str,
    device: str,
    threads: int,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    parent, workers = pipes[rank], len(pipes)
    for pipe in {*pipes} - {parent}:
        pipe.close()  # The parent sees a worker's death as the end of its pipe.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(workers), LOCAL_WORLD_SIZE=str(workers))
    if hasattr(os, "setsid"):
        os.setsid()  # The parent passes Ctrl-C on, so the terminal must not deliver it as well.
    if os.name == "posix":
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    threading.Thread(target=_die_with_parent, args=[parent], daemon=True).start()
    torch.set_num_threads(threads)
    try:
        meeting = dist.FileStore(store, workers)  # type: ignore[attr-defined]
        with _joined(device, meeting, rank, workers):
            result = function(*arguments)
        parent.send((result if rank == 0 else None, None))
    except BaseException as error:
        if not isinstance(error, SerrateError | OSError | SystemExit | KeyboardInterrupt):
            error = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
        elif isinstance(error, SerrateError) and not isinstance(error, RankFailed):
            error = SerrateError(str(error))  # A subclass may not be rebuilt from its message.
        sys.stdout.flush()
        parent.send((None, error))
        os._exit(1)  # At once, so that ranks waiting for this one notice.


def _die_with_parent(parent: Connection) -> None:
    parent.poll(None)  # It sends nothing, so this returns when it closes the pipe or dies.
    os._exit(1)


def _await_workers(pipes: Sequence[Connection], processes: Sequence[BaseProcess]) -> Any:
    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    pending = list(pipes)
    while pending and (ready := wait(pending, _GRACE_SECONDS if errors else None)):
        for rank in [rank for rank, pipe in enumerate(pipes) if pipe in ready]:
            pending.remove(pipes[rank])
            try:
                results[rank], error = pipes[rank].recv()
            except EOFError:
                processes[rank].join()
                error = SerrateError(_describe_exit(rank, processes[rank].exitcode or 0))
            if error is not None:
                errors.append(error)
    if errors:
        for pipe in pending:
            processes[pipes.index(pipe)].kill()
        # A rank that only lost its peer may report before the peer does.
        raise min(errors, key=lambda error: isinstance(error, RankFailed))
    return results[0]


def _describe_exit(rank: int, code: int) -> str:
    if code >= 0:
        return f"rank {rank} exited with status {code}, so the other ranks were stopped."
    hint = " It may have run out of memory." if code == -9 else ""  # SIGKILL, where there is one
    return f"rank {rank} was killed by signal {-code}, so the other ranks were stopped.{hint}"


def _describe_stuck(pids: Mapping[int, int]) -> str:
    """A rank that the system has stopped keeps all the others waiting, so it alone is named."""
    stopped = [
        rank
        for rank, pid in pids.items()
        if hasattr(os, "waitid") and os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    ]
    state = "was suspended" if stopped else "had not ended"
    return ", ".join(f"rank {rank} {state}" for rank in stopped or pids)


@contextmanager
def _passing_signals(processes: Sequence[BaseProcess]) -> Iterator[None]:
    received: dict[int, float] = {}

    def pass_on(number: int, _: object) -> None:
        alive = {rank: p.pid for rank, p in enumerate(processes) if p.pid and p.is_alive()}
        # One request may come twice at once: to this process, and to its group.
        if alive and received and time.monotonic() - received.get(number, -math.inf) > 1:
            cause = _describe_stuck(alive)
            for process in processes:
                process.kill()
            raise SerrateError(f"a second signal ended the workers: {cause}.")
        received.setdefault(number, time.monotonic())
        for pid in alive.values():
            os.kill(pid, number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
