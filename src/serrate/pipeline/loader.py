"""Reading batches and copying them to the device, on a thread."""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import torch
from torch.profiler import record_function

from serrate.kernels.cpu.team import work_alone
from serrate.sparse.pytrees import clone, pin_memory, record_stream, to_device
from serrate.torch_private import is_profiling

DEPTH = 2  # How many batches may lie ready.
_IN_MEMORY: tuple[type, ...] = type(iter([])), type(iter(()))
AS_IT_IS = nullcontext()


def stage(name: str) -> AbstractContextManager[Any]:
    """A label for torch.profiler. It would cost a small step 0.5% even with no profiler on."""
    return record_function(f"serrate::{name}") if is_profiling() else AS_IT_IS


class SideStream:
    """A CUDA stream beside the one that computes. On other devices, work simply runs in line."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def use(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else AS_IT_IS

    def mark(self) -> torch.Event | None:
        return self.stream.record_event() if self.stream else None

    def catch_up(self) -> None:
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))

    def receive(self, tensors: object, mark: torch.Event | None) -> None:
        """Make tensors that some stream had queued by `mark` safe to use on the current one."""
        if self.stream and mark:
            current = torch.cuda.current_stream(self.stream.device)
            current.wait_event(mark)
            record_stream(tensors, current)


class Loaded(NamedTuple):
    batch: Any = None
    copied: torch.Event | None = None
    error: BaseException | None = None  # StopIteration after the last batch


class Loader:
    """Keeps batches ready. It can be paused and resumed without losing any."""

    def __init__(self, batches: Iterable[Any], device: torch.device) -> None:
        self.batches, self._device, self._side = iter(batches), device, SideStream(device)
        listed = type(self.batches) in _IN_MEMORY
        self._in_line = listed and device.type == "cpu"  # A thread would have nothing to do.
        self._may_refill = not (listed or getattr(batches, "fresh", False))
        self._orders, self._loaded = SimpleQueue[bool](), SimpleQueue[Loaded]()
        self._unused, self._end = deque[Loaded](), Loaded()
        self._thread: Thread | None = None
        for _ in range(DEPTH):
            self._orders.put(True)

    def resume(self) -> None:
        self._side.catch_up()  # Batches may already be on the device.
        if not self._in_line:
            self._thread = Thread(None, self._read, "serrate-loader", [self._thread], daemon=True)
            self._thread.start()

    def pause(self, unused: list[Loaded]) -> None:
        """Take back batches, and wait for those being read, unless their source is stuck."""
        self._unused.extendleft(reversed(unused))
        if self._thread:
            self._orders.put(False)
            self._thread.join(5)

    def take(self) -> Loaded:
        if self._unused or self._in_line:
            return self._unused.popleft() if self._unused else self._load()
        self._orders.put(True)
        return self._loaded.get()

    def _read(self, earlier: Thread | None) -> None:
        if earlier:
            earlier.join()
        if self._side.stream:  # A new thread starts on card 0, and would open a context there.
            torch.cuda.set_device(self._side.stream.device)
        work_alone()
        while self._orders.get():
            with stage("load"), self._side.use():
                self._loaded.put(self._load())

    def _load(self) -> Loaded:
        if self._end.error:
            return self._end
        try:
            batch, on_gpu = next(self.batches), self._side.stream is not None
            batch = to_device(pin_memory(batch) if on_gpu else batch, self._device, on_gpu)
            loaded = Loaded(clone(batch) if self._may_refill else batch, self._side.mark())
            if self._may_refill and loaded.copied:
                loaded.copied.synchronize()  # Until then, the device reads the source's memory.
            return loaded
        except BaseException as error:
            self._end = Loaded(error=error)
            return self._end
